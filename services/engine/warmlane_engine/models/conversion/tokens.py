"""A checkpoint's tokenizer and chat template, restated as GGUF metadata."""

import re
from typing import Any, NamedTuple

import tokenizers
from gguf import GGUFWriter, TokenType
from pydantic import BaseModel, NonNegativeInt

from warmlane_common.errors import quote
from warmlane_engine.models.conversion.checkpoint import Checkpoint
from warmlane_engine.models.conversion.special_tokens import IMAGE_TOKEN, SpecialTokens

# llama.cpp cannot read a tokenizer's own rules for splitting text. It has a fixed set, by name.
_SPLITTERS = (
    *("smollm", "dbrx", "gpt-2", "qwen2", "gpt-4o"),
    *("deepseek-llm", "deepseek-coder", "deepseek-v3", "falcon", "bloom", "viking", "seed-coder"),
)
# These skip the merges for a word that is already in the vocabulary.
_WHOLE_WORD_SPLITTERS = ("llama-bpe", "tekken")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Some checkpoints do not mark these as special. llama.cpp would then match them in a user's text.
_TURN_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>|<(start|end)_of_turn>|\[/?INST\]")
# A control token has no text in an answer, and servers find reasoning and calls by these.
_ANSWER_MARKER = re.compile(
    "think|thought|reason|tool|call|function|action|python|channel|message|constrain", re.IGNORECASE
)
_NFC_NORMALIZERS = ({"type": "NFC"}, {"type": "Sequence", "normalizers": [{"type": "NFC"}]})


class Dialect(NamedTuple):
    """A pre-tokenizer setting of llama.cpp. `token_check` finds the right one by trial."""

    splitter: str
    space_prefix: bool = False


class _Model(BaseModel):
    type: str = "BPE"
    vocab: dict[str, NonNegativeInt] | list[Any]
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False
    ignore_merges: bool = False


class _TokenizerFile(BaseModel):
    model: _Model
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None


class Vocabulary:
    """A checkpoint's tokenizer, with the text and the GGUF type of each row of its embedding."""

    def __init__(self, checkpoint: Checkpoint, size: int, byte_fallback: bool = False) -> None:
        self._json = checkpoint.text("tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(self._json).compile()
        except Exception as error:  # The library raises nothing narrower.
            raise checkpoint.damage("tokenizer.json", f"is invalid: {quote(str(error))}") from error
        self._ids = self._tokenizer.get_vocab()
        added = self._tokenizer.added_tokens
        # Gemma 3's text-only models share a tokenizer with the others, and have no row for this.
        if self._ids.get(IMAGE_TOKEN, 0) >= size:
            del self._ids[IMAGE_TOKEN]
        if (last := max(self._ids.values())) >= size:
            raise checkpoint.refusal(f"its tokenizer has {last + 1:,} ids and its weights {size:,}")
        by_id = {token_id: text for text, token_id in self._ids.items()}
        # Embeddings are often padded to a round number of rows, and every row needs its own name.
        self._texts = [by_id.get(row) or f"<|padding row {row}|>" for row in range(size)]

        def type_of(token_id: int, text: str) -> TokenType:
            if text not in self._ids:
                return TokenType.UNUSED
            if byte_fallback and _BYTE_TOKEN.fullmatch(text):
                return TokenType.BYTE
            if token_id not in added:
                return TokenType.NORMAL
            if added[token_id].special or _is_turn_marker(text):
                return TokenType.CONTROL
            # Gemma's runs of spaces. llama.cpp would print a user-defined one as it is spelled.
            if byte_fallback and not text.strip("\u2581"):
                return TokenType.NORMAL
            return TokenType.USER_DEFINED

        self._types = [type_of(token_id, text) for token_id, text in enumerate(self._texts)]

    def _encode(self, text: str, *, framed: bool) -> list[int]:
        """`framed` adds the special tokens that the tokenizer puts around a text."""
        encode = self._tokenizer.encode
        return list(encode(text, add_special_tokens=framed, padding=None, truncation=None).ids)


class BpeTokens(Vocabulary):
    def __init__(self, checkpoint: Checkpoint, vocabulary_size: int) -> None:
        file = checkpoint.read("tokenizer.json", _TokenizerFile)
        self._model = model = file.model
        if model.type != "BPE" or not model.merges:
            raise checkpoint.refusal("its tokenizer is not a BPE with merges")
        super().__init__(checkpoint, vocabulary_size, model.byte_fallback)
        self._merges = [m if isinstance(m, str) else " ".join(m) for m in model.merges]
        self._pre_tokenizer = file.pre_tokenizer or {}
        # Without every byte, some text makes llama.cpp throw, which ends the process.
        if model.byte_fallback and any(f"<0x{b:02X}>" not in self._ids for b in range(256)):
            raise checkpoint.refusal("its tokenizer lacks some byte tokens")
        self.added = [
            text
            for text, kind in zip(self._texts, self._types, strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
        self.composes = file.normalizer in _NFC_NORMALIZERS
        self.special = SpecialTokens(checkpoint, self._ids, self._encode("a", framed=True)[0])

    def encode(self, text: str) -> list[int]:
        """The ids that the model was trained to see for `text`."""
        return self.special.leading_ids + self._encode(text, framed=False)

    def decode(self, token_id: int) -> str:
        return self._tokenizer.decode([token_id])

    def dialects(self) -> list[Dialect]:
        """The candidates, likeliest first."""
        if self._model.byte_fallback:
            return [Dialect("default", space_prefix=True), Dialect("default")]
        names = [*_SPLITTERS, *_WHOLE_WORD_SPLITTERS]
        if self._model.ignore_merges:
            names = [*_WHOLE_WORD_SPLITTERS, *_SPLITTERS]
        elif self.composes:  # Qwen merges so few digits that another splitter passes the probes.
            names.sort(key=lambda name: name != "qwen2")
        return [Dialect(name) for name in names]

    def describe(self, writer: GGUFWriter, dialect: Dialect) -> None:
        writer.add_tokenizer_pre(dialect.splitter)
        writer.add_token_list(self._texts)
        writer.add_token_types(self._types)
        if self._model.byte_fallback:
            writer.add_tokenizer_model("llama")
            writer.add_token_scores(self._scores())
            writer.add_add_space_prefix(dialect.space_prefix)
            if not dialect.space_prefix and self._pre_tokenizer.get("type") == "Metaspace":
                scheme = str(self._pre_tokenizer.get("prepend_scheme", "always"))
                writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", scheme)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_token_merges(self._merges)
        if self.composes:
            writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
        self.special.describe(writer)

    def _scores(self) -> list[float]:
        """SentencePiece merges the best-scoring token first, so the score is minus the rank."""
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(self._merges):
            ranks.setdefault(merge.replace(" ", "", 1), rank)
        return [-float(ranks.get(text, len(self._merges))) for text in self._texts]


def _is_turn_marker(text: str) -> bool:
    return bool(_TURN_MARKER.fullmatch(text)) and not _ANSWER_MARKER.search(text)
