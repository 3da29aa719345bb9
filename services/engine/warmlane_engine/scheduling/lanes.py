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
    seconds: float = 0  # Of engine time, so far.
    _pause_seconds: float = 0  # That its cap has imposed, the pause up to `capped_until` included.

    @property
    def decodes(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.pending == 1]

    @property
    def prompts(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.pending > 1]

    def capped_seconds(self, now: float) -> float:
        """How long its cap has kept it out of steps, so far."""
        return self._pause_seconds - self._pause_left(now)

    def charge(self, seconds: float, threads: int, step_start: float, now: float) -> None:
        self.seconds += seconds
        self.turn += seconds / self.share.weight
        if cap := self.share.max_threads:
            since = max(self.capped_until, step_start - _CATCH_UP_SECONDS)
            self._pause_until(since + seconds * threads / cap, now)

    def reshare(self, share: Share, now: float) -> None:
        """A pause that the old cap imposed is as long as the new one would have made it."""
        old, new = self.share.max_threads, share.max_threads
        if left := self._pause_left(now):
            self._pause_until(now + (left * old / new if old and new else 0), now)
        self.share = share

    def _pause_until(self, until: float, now: float) -> None:
        self._pause_seconds += max(0, until - now) - self._pause_left(now)
        self.capped_until = until

    def _pause_left(self, now: float) -> float:
        return max(0, self.capped_until - now)
