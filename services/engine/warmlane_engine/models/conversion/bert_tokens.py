"""A BERT's tokenizer, written into the GGUF file twice.

llama.cpp's WordPiece gives wrong ids for some text, such as Korean. Our engine therefore runs a
copy of tokenizer.json, and the usual GGUF keys are written for other servers.
"""

import base64
from typing import Any

from gguf import GGUFWriter, TokenType
from pydantic import BaseModel

from warmlane_common.errors import quote
from warmlane_engine.backend.model import TOKENIZER_KEY
from warmlane_engine.models.conversion.checkpoint import Checkpoint
from warmlane_engine.models.conversion.tokens import Vocabulary


class _Normalizer(BaseModel):
    type: str = ""
    lowercase: bool = False
    strip_accents: bool | None = None
    precompiled_charsmap: str | None = None
    normalizers: list["_Normalizer"] = []


class _Model(BaseModel):
    type: str = "WordPiece"
    vocab: dict[str, Any] | list[tuple[str, float]]
    unk_token: str = ""
    unk_id: int | None = None
    continuing_subword_prefix: str | None = None


class _TokenizerFile(BaseModel):
    model: _Model
    normalizer: _Normalizer | None = None


class BertTokens(Vocabulary):
    def __init__(self, checkpoint: Checkpoint, vocabulary_size: int, lowercases: bool) -> None:
        """`lowercases` says that the model's inputs are lowercased before they are tokenized."""
        super().__init__(checkpoint, vocabulary_size)
        file = checkpoint.read("tokenizer.json", _TokenizerFile)
        self._model, self._normalizer = file.model, file.normalizer or _Normalizer()
        self._frame = self._encode("", framed=True)
        unknown_id = self._ids.get(self._model.unk_token, self._model.unk_id)
        if self._model.type not in ("WordPiece", "Unigram"):
            kind = quote(self._model.type)
            raise checkpoint.refusal(f"its tokenizer is a {kind}, not a WordPiece or a Unigram")
        if len(self._frame) != 2 or unknown_id is None:
            raise checkpoint.refusal("its tokenizer lacks an opening, closing or unknown token")
        if lowercases and not self._normalizer.lowercase:
            raise checkpoint.refusal("it sets do_lower_case for a tokenizer that keeps case")
        self._unknown_id = unknown_id

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_string(TOKENIZER_KEY, self._json)
        if isinstance(self._model.vocab, dict):
            self._describe_word_pieces(writer)
        else:
            self._describe_unigrams(writer, [score for _, score in self._model.vocab])
        writer.add_token_types(self._types)
        opening_id, closing_id = self._frame
        writer.add_bos_token_id(opening_id)
        writer.add_eos_token_id(closing_id)
        writer.add_sep_token_id(closing_id)
        writer.add_unk_token_id(self._unknown_id)
        writer.add_add_bos_token(True)
        writer.add_add_eos_token(True)

    def _describe_word_pieces(self, writer: GGUFWriter) -> None:
        prefix, normalizer = self._model.continuing_subword_prefix or "##", self._normalizer

        def marked(text: str, kind: TokenType) -> str:
            """llama.cpp marks the pieces that begin a word, where BERT marks the other ones."""
            if kind != TokenType.NORMAL:
                return text
            continues = text.startswith(prefix) and text != prefix
            return text.removeprefix(prefix) if continues else f"\u2581{text}"

        writer.add_tokenizer_model("bert")
        writer.add_token_list(list(map(marked, self._texts, self._types)))
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", normalizer.lowercase)
        if normalizer.strip_accents is not None:
            writer.add_bool("tokenizer.ggml.normalizer.strip_accents", normalizer.strip_accents)

    def _describe_unigrams(self, writer: GGUFWriter, scores: list[float]) -> None:
        writer.add_tokenizer_model("t5")
        writer.add_token_list(self._texts)
        writer.add_token_scores(scores + [0.0] * (len(self._texts) - len(scores)))
        writer.add_add_space_prefix(True)
        writer.add_remove_extra_whitespaces(True)
        steps = [self._normalizer, *self._normalizer.normalizers]
        if table := next(filter(None, (step.precompiled_charsmap for step in steps)), None):
            writer.add_precompiled_charsmap(base64.b64decode(table))


class PairTokens(BertTokens):
    """A cross-encoder's. Each token has a second row, for when it stands in the document."""

    def __init__(self, checkpoint: Checkpoint, vocabulary_size: int) -> None:
        super().__init__(checkpoint, vocabulary_size, lowercases=False)
        first, second = self._encode("a", framed=True), self._encode("b", framed=True)[1:]
        pair = self._tokenizer.encode(("a", "b"), padding=None, truncation=None)
        types = [0] * len(first) + [1] * len(second)
        if (list(pair.ids), list(pair.type_ids)) != (first + second, types):
            raise checkpoint.refusal("its tokenizer does not join two texts as BERT's does")
        self._texts += [f"<|B{row}|>" for row in range(vocabulary_size)]
        self._types += [TokenType.UNUSED] * vocabulary_size

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_add_sep_token(False)  # The query's closing token is the only separator.
