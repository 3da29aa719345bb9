"""What the converter needs to know about a family of models, and what all families share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray
from pydantic import BaseModel, Field

Count = Annotated[int, Field(gt=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0, lt=1e30)]


@dataclass(frozen=True)
class Weight:
    """One GGUF tensor, and where the checkpoint keeps its values."""

    source: str
    target: str
    shape: tuple[int, ...]
    rearrange: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    float32: bool = False  # For a matrix. Vectors always are.
    stacked: bool = False  # Each index of the first dimension has a source, numbered at its `{}`.
    half: int | None = None  # Which half of the source's rows this is, if it is not all of them.
    doubled: bool = False  # `rearrange` returns twice the source's rows.

    @property
    def sources(self) -> list[str]:
        if self.stacked:
            return [self.source.format(index) for index in range(self.shape[0])]
        return [self.source]

    @property
    def source_shape(self) -> tuple[int, ...]:
        if self.half is not None:
            *outer, rows, columns = self.shape
            return (*outer, 2 * rows, columns)
        if self.doubled:
            return (self.shape[0] // 2, *self.shape[1:])
        return self.shape[1:] if self.stacked else self.shape


class Sizes(BaseModel):
    """The keys that every config.json has. Defaults in subclasses are those of transformers."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: int = Field(gt=0, le=512)  # llama.cpp aborts on more.
    num_attention_heads: Count

    def describe(self, writer: GGUFWriter, context_tokens: int) -> None:
        writer.add_block_count(self.num_hidden_layers)
        writer.add_context_length(context_tokens)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_head_count(self.num_attention_heads)


class Architecture(Protocol):
    gguf_name: str
    vocabulary_size: int
    computed_tensors: dict[str, NDArray[np.float32]]  # By GGUF name. They come from config.json.

    def describe(self, writer: GGUFWriter) -> None:
        """Adds the hyperparameters."""

    def weights(self) -> list[Weight]:
        """Every tensor that the checkpoint must have."""

    def is_redundant(self, source: str) -> bool:
        """Whether a tensor that `weights` does not name can be dropped without harm."""
