"""A sentence-transformer's input length, pooling and normalization."""

from gguf import GGUFWriter, PoolingType
from pydantic import BaseModel, ConfigDict, Field, RootModel

from warmlane_common.errors import quote
from warmlane_engine.backend.model import INPUT_TOKENS_KEY, NORMALIZE_KEY
from warmlane_engine.models.choice import MODULES, POOLING
from warmlane_engine.models.conversion.checkpoint import Checkpoint

_PIPELINE = ["Transformer", "Pooling", "Normalize"]
_POOLINGS = {
    **dict.fromkeys(["mean", "mean_tokens"], PoolingType.MEAN),
    **dict.fromkeys(["cls", "cls_token"], PoolingType.CLS),
    "lasttoken": PoolingType.LAST,
}


class _Module(BaseModel):
    type: str
    path: str


class _Pooling(BaseModel):
    """Older releases of the library write a flag for each mode, such as pooling_mode_cls_token."""

    model_config = ConfigDict(extra="allow")
    pooling_mode: str | list[str] = []

    def modes(self) -> list[str]:
        named = [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        flags = (key.partition("pooling_mode_") for key, on in self if on is True)
        return named or [mode for _, is_flag, mode in flags if is_flag]


class _InputSettings(BaseModel):
    max_seq_length: int | None = Field(None, gt=2)
    do_lower_case: bool = False


class _TokenizerSettings(BaseModel):
    model_max_length: float | None = Field(None, gt=2)  # 1e30 stands for no limit.


class _Prompts(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


class SentenceTransformer:
    def __init__(self, checkpoint: Checkpoint, context_tokens: int) -> None:
        self._normalizes = "Normalize" in _pipeline(checkpoint)
        modes = checkpoint.read(POOLING, _Pooling).modes()
        if len(modes) != 1 or modes[0] not in _POOLINGS:
            named = quote(" and ".join(modes) or "none")
            raise checkpoint.refusal(f"its pooling is {named}, not mean, CLS or last token")
        self._pooling = _POOLINGS[modes[0]]

        prompts = checkpoint.read("config_sentence_transformers.json", _Prompts, optional=True)
        if prompts.prompts.get(prompts.default_prompt_name or ""):
            raise checkpoint.refusal("it puts a default prompt before every input")
        inputs = checkpoint.read("sentence_bert_config.json", _InputSettings, optional=True)
        self._input_tokens = input_tokens(checkpoint, context_tokens)
        self.lowercases = inputs.do_lower_case

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_pooling_type(self._pooling)
        writer.add_bool(NORMALIZE_KEY, self._normalizes)
        writer.add_uint32(INPUT_TOKENS_KEY, self._input_tokens)


def input_tokens(checkpoint: Checkpoint, context_tokens: int) -> int:
    """Where the model's makers cut its inputs."""
    inputs = checkpoint.read("sentence_bert_config.json", _InputSettings, optional=True)
    tokenizer = checkpoint.read("tokenizer_config.json", _TokenizerSettings, optional=True)
    stated_tokens = inputs.max_seq_length or tokenizer.model_max_length or context_tokens
    return int(min(context_tokens, stated_tokens))


def _pipeline(checkpoint: Checkpoint) -> list[str]:
    if not checkpoint.has(MODULES):
        raise checkpoint.refusal(f"it is no sentence-transformer, since it has no {MODULES}")
    modules = checkpoint.read(MODULES, RootModel[list[_Module]]).root
    names = [module.type.rpartition(".")[2] for module in modules]
    for module, name in zip(modules, names, strict=True):
        if name not in _PIPELINE or not module.type.startswith("sentence_transformers."):
            raise checkpoint.refusal(f"it has a module of type {quote(module.type)}")
    if names not in (_PIPELINE, _PIPELINE[:2]):
        raise checkpoint.refusal("its modules are not Transformer, Pooling and perhaps Normalize")
    if modules[0].path or f"{modules[1].path}/config.json" != POOLING:
        raise checkpoint.refusal("its modules are not in their usual folders")
    return names
