"""Rerankers on BERT's layers, such as the cross-encoders trained on MS MARCO.

BERT adds one embedding to the tokens of its first text, and another to those of its second.
llama.cpp adds the first to all. So the vocabulary is written twice, with the difference between
the two added to the second copy, and the engine takes a document's tokens from that copy.
"""

import dataclasses
from typing import Any

import numpy as np
from gguf import GGUFWriter, PoolingType
from numpy.typing import NDArray
from pydantic import BaseModel

from warmlane_engine.backend.model import INPUT_TOKENS_KEY, SECOND_TEXT_KEY
from warmlane_engine.models.conversion.architecture import Weight
from warmlane_engine.models.conversion.bert import Bert, with_bias
from warmlane_engine.models.conversion.bert_tokens import PairTokens
from warmlane_engine.models.conversion.checkpoint import Checkpoint, values
from warmlane_engine.models.conversion.sentence_transformer import input_tokens


class _Labels(BaseModel):
    id2label: dict[str, Any] = {}
    num_labels: int = 2


class CrossEncoder(Bert):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        labels = checkpoint.read("config.json", _Labels)
        if (count := len(labels.id2label) or labels.num_labels) != 1:
            raise checkpoint.refusal(f"it is a classifier with {count} labels; a reranker has one")
        if self._config.type_vocab_size < 2:
            raise checkpoint.refusal("it has no token type for a second text")
        self._input_tokens = input_tokens(checkpoint, self._config.max_position_embeddings)

    def tokens(self) -> PairTokens:
        return PairTokens(self._checkpoint, self.vocabulary_size)

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_pooling_type(PoolingType.RANK)
        writer.add_uint32(INPUT_TOKENS_KEY, self._input_tokens)
        writer.add_uint32(SECOND_TEXT_KEY, self.vocabulary_size)

    def weights(self) -> list[Weight]:
        hidden = self._config.hidden_size
        # llama.cpp's head is a matrix, tanh and a matrix: BERT's pooler and then its classifier.
        words, *others = super().weights() + with_bias("pooler.dense", "cls", (hidden, hidden))
        shape = (2 * self.vocabulary_size, hidden)
        words = dataclasses.replace(
            words, shape=shape, doubled=True, rearrange=self._for_both_texts
        )
        body = [dataclasses.replace(w, source=f"bert.{w.source}") for w in (words, *others)]
        return body + with_bias("classifier", "cls.output", (1, hidden))

    def is_redundant(self, source: str) -> bool:
        return False

    def _for_both_texts(self, words: NDArray[Any]) -> NDArray[Any]:
        tensor = self._checkpoint.tensors()["bert.embeddings.token_type_embeddings.weight"]
        first, second, *_ = np.concatenate(list(values(tensor))).reshape(tensor.shape)
        return np.concatenate([words, words + (second - first)], dtype=words.dtype)
