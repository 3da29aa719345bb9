"""One step's plan and result. They name sequences by id, and hold nothing that can change."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Rows = NDArray[np.float32]  # Logits, or an embedding model's vectors.


class Adapter(Protocol):
    """A LoRA adapter that the backend has loaded."""

    digest: str  # Of its files and its base's.
    address: int


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, which a draft may follow."""

    sequence_id: int
    slot: int
    start: int
    tokens: list[int]
    logits: int  # Trailing tokens that need logits: 0 in mid-prompt, else 1 + the draft's length.
    shared_cells: int = 0  # Cells that it is known to share with the first chunk of its pass.
    input_lengths: tuple[int, ...] = ()  # If its tokens are whole inputs to embed.
    scored: int = 0  # Tokens just before those of `logits`, whose logits score a prompt.
    adapter: Adapter | None = None

    @property
    def rows(self) -> int:
        return self.scored + self.logits

    @property
    def draft(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.logits + 1 :]


Pass = list[Chunk]  # One forward pass: what one `llama_decode` computes.


class Drop(NamedTuple):
    """Removes a slot's cells from position `start` on."""

    slot: int
    start: int


class Copy(NamedTuple):
    """Makes an empty slot share the first `length` cells of `source`."""

    source: int
    slot: int
    length: int


Edit = Drop | Copy


@dataclass(frozen=True)
class Plan:
    """The backend first makes the edits in order, and then runs the passes."""

    edits: list[Edit] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    preempted_ids: list[int] = field(default_factory=list)  # To make room for this step.
    drafting_seconds: Mapping[int, float] = field(default_factory=dict)  # By sequence id.

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for chunks in self.passes for chunk in chunks]


class Output(NamedTuple):
    """What the backend computed for a plan."""

    rows: dict[int, Rows]  # By sequence id.
    pass_seconds: list[float]


class Result(NamedTuple):
    """What the scheduler commits."""

    # Sampled, by sequence id. All but the last match its draft. A sequence that is not ready to
    # sample gets its token in a later result, and sits out the steps until then.
    tokens: dict[int, list[int]]
    pass_seconds: list[float]
    sampling_seconds: Mapping[int, float] = {}  # By sequence id, with its mask and all logprobs.
    other_seconds: float = 0  # Planning, cache edits and reports, which all chunks share.
