"""A request's tokens in an engine, and how far they have been computed."""

import itertools
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from warmlane_engine.data.origins import Origin
from warmlane_engine.data.plan import Adapter, Chunk
from warmlane_engine.data.timeline import Timeline

# In one step. Each needs a row of logits, which is up to 1 MiB, and drafts use as many.
MOST_SCORED_TOKENS = 32


class Purpose(Enum):
    """The values name the lanes of our own work, and cannot be a tenant's name."""

    LIVE = ""
    WARM_UP = "(warm-up)"
    SHADOW = "(shadow)"


OWN_LANES = Purpose.WARM_UP.value, Purpose.SHADOW.value


class CacheKey(NamedTuple):
    """Two sequences can share cached cells only if their keys are equal in every field."""

    tenant: str
    adapter: str = ""  # Its digest.


@dataclass(eq=False)
class Sequence:
    """A prompt and its answer so far. It wants a step whenever `computed < len(tokens)`."""

    tokens: list[int]
    tenant: str = ""
    id: int = field(default_factory=itertools.count().__next__)
    purpose: Purpose = Purpose.LIVE
    link: int = 0  # The id of the link that submitted it.
    live_lane: str = ""  # Empty for the lane that is named after its tenant.
    resumed: bool = False  # It comes from an engine that was lost.
    uncached: bool = False
    adapter: Adapter | None = None
    origin: Origin | None = None
    max_tokens: int = 0  # It ends at this length, so a draft beyond it would be wasted.
    input_ends: list[int] = field(default_factory=list)  # If its tokens are inputs to embed.
    # Only for a cache of checkpoints: where other prompts are likely to part from this one, and
    # the positions ahead at which the cache wants a chunk to end. Both are in order.
    branch_points: list[int] = field(default_factory=list)
    stops: list[int] = field(default_factory=list)
    unscored: range = range(0)  # Positions in its prompt whose logits its logprobs still need.
    computed: int = 0
    cached_tokens: int = 0
    paid: int = 0  # The highest that `computed` has been. Recomputing up to here is not billed.
    thread_seconds: float = 0
    engine_seconds: float = 0  # Its part of the steps' time, billed or not.
    sampling_seconds: float = 0  # What one of its tokens has lately cost to sample or score.
    timeline: Timeline | None = None
    slot: int | None = None  # llama.cpp's sequence id, while it holds KV cells.
    last_step: int = 0  # The number of the last step that it was part of.
    overdue: bool = False  # Its prompt has waited for max_waiting_tokens steps.

    @property
    def lane(self) -> str:
        return self.purpose.value or self.live_lane or self.tenant

    @property
    def background(self) -> bool:
        """Whether it is a warm-up, a shadow or a request that was lowered to batch priority."""
        return self.lane != self.tenant

    @property
    def cache_key(self) -> CacheKey:
        return CacheKey(self.tenant, self.adapter.digest if self.adapter else "")

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def skippable(self) -> int:
        """The most tokens that may come from a cache. The next one's logits are needed."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    @property
    def readable(self) -> int:
        """The most tokens that its next chunk may have."""
        most = self.stops[0] - self.computed if self.stops else self.pending
        if not self.unscored:
            return most
        # After a preemption, what it has scored already is read again in chunks of its own.
        return min(most, self.unscored.start - self.computed or MOST_SCORED_TOKENS)

    def scored_tokens(self, count: int) -> int:
        """How many of its next `count` tokens must be scored."""
        return min(count, len(self.unscored)) if self.computed in self.unscored else 0

    def next_chunk(self, count: int) -> Chunk:
        assert self.slot is not None
        tokens = self.tokens[self.computed : self.computed + count]
        logits, scored = int(count == self.pending), self.scored_tokens(count)
        return Chunk(
            self.id, self.slot, self.computed, tokens, logits, scored=scored, adapter=self.adapter
        )
