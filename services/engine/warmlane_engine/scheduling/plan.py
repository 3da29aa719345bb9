"""The data that the scheduler and the backend exchange."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from warmlane_engine.cache.origins import Origin
from warmlane_engine.scheduling.prompt_lookup import Lookup
from warmlane_engine.scheduling.timeline import Timeline


class Purpose(Enum):
    """The values name the lanes of our own work, and cannot be a tenant's name."""

    LIVE = ""
    WARM_UP = "(warm-up)"
    SHADOW = "(shadow)"


@dataclass(eq=False)
class Sequence:
    """A prompt and its answer so far. It wants a step whenever `computed < len(tokens)`."""

    tokens: list[int]
    tenant: str = ""
    purpose: Purpose = Purpose.LIVE
    live_lane: str = ""  # If it is not the one named after its tenant.
    uncached: bool = False
    origin: Origin | None = None
    max_tokens: int = 0  # It ends at this length, so a draft beyond it would be wasted.
    input_ends: list[int] = field(default_factory=list)  # If its tokens are inputs to embed.
    lookup: Lookup = field(default_factory=Lookup)
    computed: int = 0
    cached_tokens: int = 0
    paid: int = 0  # It has had these leading tokens. Computing them again is not billed.
    thread_seconds: float = 0
    engine_seconds: float = 0  # Its part of the steps' time, billed or not.
    timeline: Timeline | None = None  # Kept only if it is traced.
    slot: int | None = None  # llama.cpp's sequence id, while it holds KV cells.
    last_step: int = 0  # The number of the last step that it was part of.
    overdue: bool = False  # Its prompt has waited for max_waiting_tokens steps.

    @property
    def lane(self) -> str:
        return self.purpose.value or self.live_lane or self.tenant

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def next_chunk(self, count: int) -> "Chunk":
        assert self.slot is not None
        tokens = self.tokens[self.computed : self.computed + count]
        return Chunk(self, self.slot, self.computed, tokens, logits=int(count == self.pending))


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, which a draft may follow."""

    sequence: Sequence
    slot: int
    start: int
    tokens: list[int]
    logits: int  # So many of its last tokens yield logits: the sequence's last, and the draft.
    shared_cells: int = 0  # With the first chunk of its call, as far as is known.

    @property
    def draft(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.logits + 1 :]


Call = list[Chunk]
"""What one `llama_decode` computes."""


class Drop(NamedTuple):
    """A slot lets go of its cells from `start` on."""

    slot: int
    start: int


class Copy(NamedTuple):
    """An empty slot comes to share the first `length` cells of `source`."""

    source: int
    slot: int
    length: int


Edit = Drop | Copy


@dataclass
class Plan:
    """One step: first make these edits in order, then these calls."""

    edits: list[Edit] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)  # To make room for it.

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for call in self.calls for chunk in call]
