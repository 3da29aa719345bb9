"""The data that the scheduler and the backend exchange."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Sequence:
    """A prompt and its answer so far. It wants a step whenever `computed < len(tokens)`."""

    tokens: list[int]
    computed: int = 0
    slot: int | None = None  # llama.cpp's sequence id, while it holds KV cells.
    steps_left_out: int = 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. The last of a sequence's tokens yields logits."""

    sequence: Sequence
    slot: int
    start: int
    tokens: list[int]
    yields_logits: bool


@dataclass
class Plan:
    """One step: first empty these slots, then compute these chunks."""

    cleared_slots: list[int] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
