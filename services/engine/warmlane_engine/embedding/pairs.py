"""Joins a query and a document into the one input that a reranker reads.

Neither text can hold a control token, so neither can pass for the other or end the input early.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import structlog

from warmlane_common.errors import UserError
from warmlane_engine.backend.input_tokenizers import InputTokenizer, NativeTokenizer
from warmlane_engine.backend.model import RERANK_TEMPLATE_KEY, SECOND_TEXT_KEY, Model
from warmlane_engine.input.tokenizer import Tokenizer

log = structlog.get_logger()


class Pairing(NamedTuple):
    """A query's input is `up_to_end(document)`, which may be cut, and then `closing_ids`."""

    up_to_end: Callable[[str], list[int]]
    closing_ids: list[int]


class SeparatedPairs:
    """A cross-encoder's: [CLS] query [SEP] document [SEP]."""

    def __init__(self, model: Model, tokenizer: InputTokenizer) -> None:
        self._tokenizer = tokenizer
        self._frame = tokenizer.encode("")
        if len(self._frame) != 2:
            raise UserError(
                f"{model.path} is a reranker with neither a {RERANK_TEMPLATE_KEY} nor an opening "
                "and a closing token, so it has no way to join a query and a document."
            )
        self._offset = offset = int(model.metadata(SECOND_TEXT_KEY) or 0)
        if not 0 <= offset <= model.vocabulary_size - tokenizer.size:
            raise UserError(f"{model.path} has a {SECOND_TEXT_KEY} that does not fit its weights.")
        self._separators = 2 if _doubles_separator(model) else 1
        if not offset and int(model.metadata("tokenizer.ggml.token_type_count") or 0) > 1:
            log.warning(
                "reranker is inexact",
                cause=f"{model.path} cannot mark a document as the second text, so its scores are "
                "not the model's. Pull the model's original repository instead.",
            )

    def pairing(self, query: str) -> Pairing:
        opening_id, closing_id = self._frame
        first = [opening_id, *self._encode(query), *[closing_id] * self._separators]

        def up_to_end(document: str) -> list[int]:
            return first + [self._offset + i for i in self._encode(document)]

        return Pairing(up_to_end, [self._offset + closing_id])

    def _encode(self, text: str) -> list[int]:
        # A Unigram lists its control tokens among its pieces, so it can still find them in text.
        return [i for i in self._tokenizer.encode(text, special=False) if i not in self._frame]


class TemplatedPairs:
    """A decoder's: a prompt with {query} and {document} in it, as Qwen3-Reranker has."""

    def __init__(self, model: Model, tokenizer: InputTokenizer, template: str) -> None:
        parts = re.split("({query}|{document})", template)
        if parts[1::2] != ["{query}", "{document}"]:
            raise UserError(
                f"{model.path} has a {RERANK_TEMPLATE_KEY} without one {{query}} and then one "
                "{document}."
            )
        vocabulary = (
            tokenizer.vocabulary if isinstance(tokenizer, NativeTokenizer) else model.vocabulary()
        )
        self._tokenizer = Tokenizer(vocabulary, markup=template)
        self._before, self._between, after = parts[::2]
        self._closing_ids = self._tokenizer.encode_markup(after)

    def pairing(self, query: str) -> Pairing:
        tokenizer = self._tokenizer
        first = self._before + tokenizer.escape(query) + self._between

        def up_to_end(document: str) -> list[int]:
            # As one text, since a document's first token takes in the space before it.
            text = first + tokenizer.escape(document)
            return tokenizer.encode_rendered(text, tokenizer.reading())

        return Pairing(up_to_end, self._closing_ids)


Pairs = SeparatedPairs | TemplatedPairs


def pairs_for(model: Model, tokenizer: InputTokenizer) -> Pairs:
    if template := model.metadata(RERANK_TEMPLATE_KEY):
        return TemplatedPairs(model, tokenizer, template)
    return SeparatedPairs(model, tokenizer)


def _doubles_separator(model: Model) -> bool:
    """The RoBERTa family does. Older files of XLM-RoBERTa, whose tokenizer is "t5", omit that."""
    kind, stated = (model.metadata(f"tokenizer.ggml.{key}") for key in ("model", "add_sep_token"))
    return kind != "bert" and (stated == "true" if stated else kind == "t5")
