"""A lane: one tenant's sequences of one priority, their share, and the time they have used."""

from collections import Counter, deque
from dataclasses import dataclass, field

from warmlane_engine.data.sequence import Sequence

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
    share: Share = field(default_factory=Share)  # The one in force, combined from `shares`.
    shares: dict[int, Share] = field(default_factory=dict)  # By link.
    links: Counter[int] = field(default_factory=Counter)  # How many sequences each link has here.
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)  # Those with a slot, oldest first.
    turn: float = 0  # Seconds of engine time per unit of weight. The lowest goes first.
    capped_until: float = 0
    full_steps: int = 0  # Steps in a row that had no room for one of its prompts.
    seconds: float = 0  # Of engine time, so far.
    _pause_seconds: float = 0  # All the pauses that its cap has imposed, the current one too.

    @property
    def decodes(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.pending == 1]

    @property
    def prompts(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.pending > 1]

    @property
    def can_step(self) -> bool:
        """A running sequence with nothing pending is waiting for its mask."""
        return any(sequence.pending for sequence in self.running)

    def enqueue(self, sequence: Sequence) -> None:
        """A resumed sequence goes to the front, behind only those that were resumed before it."""
        place = len(self.waiting)
        while sequence.resumed and place and not self.waiting[place - 1].resumed:
            place -= 1
        self.waiting.insert(place, sequence)
        self.links[sequence.link] += 1

    def capped_seconds(self, now: float) -> float:
        """How long its cap has kept it out of steps, so far."""
        return self._pause_seconds - self._pause_left(now)

    def charge(self, seconds: float, threads: int, step_start: float, now: float) -> None:
        self.seconds += seconds
        self.charge_turn_and_cap(seconds, threads, step_start, now)

    def charge_turn_and_cap(self, seconds: float, threads: int, start: float, now: float) -> None:
        self.turn += seconds / self.share.weight
        if cap := self.share.max_threads:
            since = max(self.capped_until, start - _CATCH_UP_SECONDS)
            self._pause_until(since + seconds * threads / cap, now)

    def combine_shares(self, now: float) -> None:
        """Applies the strictest terms among the links that have sequences here, or else all links.

        The rest of a pause is rescaled to what the new cap would have made it.
        """
        active = [self.shares[link] for link in self.links if link in self.shares]
        shares = active or list(self.shares.values()) or [Share()]
        share = Share(
            weight=min(s.weight for s in shares),
            max_threads=min((s.max_threads for s in shares if s.max_threads), default=None),
            inter_token_seconds=min(s.inter_token_seconds for s in shares),
            yields_to_bursts=all(s.yields_to_bursts for s in shares),
        )
        old, new = self.share.max_threads, share.max_threads
        if old != new and (left := self._pause_left(now)):
            self._pause_until(now + (left * old / new if old and new else 0), now)
        self.share = share

    def _pause_until(self, until: float, now: float) -> None:
        self._pause_seconds += max(0, until - now) - self._pause_left(now)
        self.capped_until = until

    def _pause_left(self, now: float) -> float:
        return max(0, self.capped_until - now)
