"""A tenant's sequences in one engine, and the account of what they have used."""

from collections import deque
from dataclasses import dataclass, field

from warmlane_engine.scheduling.plan import Sequence

# A capped lane that just missed a step may make up for this much lost time.
_CATCH_UP_SECONDS = 0.25


@dataclass(frozen=True)
class Share:
    weight: float = 1
    max_threads: float | None = None
    inter_token_seconds: float = 0.1
    yields_to_bursts: bool = False


@dataclass(eq=False)
class Lane:
    share: Share = field(default_factory=Share)
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)  # Those with a slot, oldest first.
    turn: float = 0  # Seconds of engine time per unit of weight. The lowest goes first.
    capped_until: float = 0
    full_steps: int = 0  # Steps in a row that had no room for one of its prompts.

    @property
    def decodes(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.pending == 1]

    @property
    def prompts(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.pending > 1]

    def charge(self, seconds: float, threads: int, step_start: float) -> None:
        self.turn += seconds / self.share.weight
        if cap := self.share.max_threads:
            since = max(self.capped_until, step_start - _CATCH_UP_SECONDS)
            self.capped_until = since + seconds * threads / cap

    def reshare(self, share: Share, now: float) -> None:
        """A pause that the old cap imposed is as long as the new one would have made it."""
        old, new = self.share.max_threads, share.max_threads
        if self.capped_until > now:
            self.capped_until = now + ((self.capped_until - now) * old / new if old and new else 0)
        self.share = share
