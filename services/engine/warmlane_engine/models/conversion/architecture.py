"""What a family of models must tell the converter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray
from pydantic import Field

Count = Annotated[int, Field(gt=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0, lt=1e30)]


@dataclass(frozen=True)
class Weight:
    """One tensor, under its names in the checkpoint and in GGUF."""

    source: str
    target: str
    shape: tuple[int, ...]
    rearrange: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    added: bool = False  # A table whose rows are added to activations, as a bias is.


class Architecture(Protocol):
    gguf_name: str
    vocabulary_size: int

    def describe(self, writer: GGUFWriter) -> None:
        """Adds the hyperparameters."""

    def weights(self) -> list[Weight]:
        """Every tensor that the checkpoint must have."""

    def is_redundant(self, source: str) -> bool:
        """Whether a tensor that `weights` does not name can be dropped without harm."""

    def computed_tensors(self) -> dict[str, NDArray[np.float32]]:
        """Tensors that GGUF wants and that follow from the configuration."""
