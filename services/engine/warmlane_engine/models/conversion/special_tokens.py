"""A model's BOS and end tokens and its chat templates, which are spread over several files."""

import re

from gguf import GGUFWriter, Keys
from pydantic import BaseModel

from warmlane_common.errors import quote
from warmlane_engine.models.choice import NAMED_TEMPLATES
from warmlane_engine.models.conversion.checkpoint import Checkpoint

IMAGE_TOKEN = "<image_soft_token>"
_DEFAULT = "default"


class _Token(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerSettings(BaseModel):
    tokenizer_class: str | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    add_bos_token: bool | None = None
    added_tokens_decoder: dict[int, _Token] = {}
    chat_template: str | list[_NamedTemplate] | None = None


class _ModelSettings(BaseModel):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


class SpecialTokens:
    def __init__(self, checkpoint: Checkpoint, ids: dict[str, int], first_id: int) -> None:
        """`first_id` is what tokenizer.json puts first when it encodes a plain word."""
        settings = checkpoint.read("tokenizer_config.json", _TokenizerSettings, optional=True)
        older = checkpoint.read("special_tokens_map.json", _TokenizerSettings, optional=True)
        config = checkpoint.read("config.json", _ModelSettings)
        generation = checkpoint.read("generation_config.json", _ModelSettings, optional=True)
        for token_id, token in settings.added_tokens_decoder.items():
            if ids.get(token.content) != token_id and token.content != IMAGE_TOKEN:
                raise checkpoint.refusal(f"its tokenizer files disagree on {quote(token.content)}")

        known = set(ids.values())
        stops = config.eos_token_id if generation.eos_token_id is None else generation.eos_token_id
        ends = [ids.get(_text(settings.eos_token or older.eos_token))]
        ends += stops if isinstance(stops, list) else [stops]
        self.end_ids = [i for i in dict.fromkeys(ends) if i is not None and i in known]
        if not self.end_ids:
            raise checkpoint.refusal("it names no token that ends a text")

        bos = ids.get(_text(settings.bos_token or older.bos_token), config.bos_token_id)
        # Left unset, llama.cpp would take an ordinary token for BOS.
        self._bos_id = bos if bos is not None and bos in known else self.end_ids[0]
        adds_bos = first_id == self._bos_id
        # Llama's tokenizer class alone lets this setting override tokenizer.json.
        if settings.add_bos_token is not None and "Llama" in (settings.tokenizer_class or ""):
            adds_bos = settings.add_bos_token
        self.leading_ids = [self._bos_id] if adds_bos else []
        self._templates = _chat_templates(checkpoint, settings)

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_bos_token_id(self._bos_id)
        writer.add_add_bos_token(bool(self.leading_ids))
        writer.add_add_eos_token(False)
        # GGUF has room for three. llama.cpp knows many more by their text.
        slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token_id in zip(slots, self.end_ids, strict=False):
            add(token_id)
        # One at a time, because the library lists several in an order that changes between runs.
        names = []
        for name, template in self._templates.items():
            if name == _DEFAULT:
                writer.add_chat_template(template)
            else:
                writer.add_string(Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name), template)
                names.append(name)
        if names:
            writer.add_array(Keys.Tokenizer.CHAT_TEMPLATES, names)


def _text(token: str | _Token | None) -> str:
    return token.content if isinstance(token, _Token) else token or ""


def _chat_templates(checkpoint: Checkpoint, settings: _TokenizerSettings) -> dict[str, str]:
    """By name. A template in a file of its own replaces the one of that name in the JSON files."""
    separate = checkpoint.read("chat_template.json", _TokenizerSettings, optional=True)
    listed = settings.chat_template or separate.chat_template or []
    if isinstance(listed, str):
        listed = [_NamedTemplate(name=_DEFAULT, template=listed)]
    templates = {named.name: named.template for named in listed}
    for path in sorted(checkpoint.folder.glob(NAMED_TEMPLATES)):
        templates[path.stem] = checkpoint.text(path.relative_to(checkpoint.folder).as_posix())
    if checkpoint.has("chat_template.jinja"):
        templates[_DEFAULT] = checkpoint.text("chat_template.jinja")
    return {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if text}
