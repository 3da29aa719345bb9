"""Which sequences hold a slot and KV cells. Both are shared by weight, as compute is."""

from enum import IntEnum

from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.cache import PrefixCache
from warmlane_engine.scheduling.lanes import Lane
from warmlane_engine.scheduling.plan import Purpose, Sequence

# Without room for the others to grow, a newcomer would be preempted at once.
_GROWTH_CELLS = 16


class _Claim(IntEnum):
    """A lane whose next sequence does not fit holds back every lane with a weaker claim."""

    OVERTAKEN = 0  # Shut out, while a whole engine's worth of others' sequences got in.
    SHUT_OUT = 1
    WITHIN_SHARE = 2
    BORROWING = 3


class Residency:
    def __init__(self, limits: Limits, cache: PrefixCache) -> None:
        self._limits = limits
        self._cache = cache
        self._running: dict[Sequence, Lane] = {}  # Oldest first.

    @property
    def free_cells(self) -> int:
        """Running sequences reserve cells for their pending tokens. Cached ones count as free."""
        reserved = sum(sequence.pending for sequence in self._running)
        return self._limits.max_batch_total_tokens - self._cache.pinned_cells - reserved

    def arrange(self, lanes: list[Lane], now: float) -> None:
        for sequence in self._running:
            if sequence.pending > 1:
                self._cache.catch_up(sequence, now)
        while self.free_cells < 0:
            self._preempt(self._giving_cells(lanes))
        self._admit(lanes, now)

    def clear(self, lane: Lane) -> None:
        while lane.running:
            self._preempt(lane)

    def release(self, lane: Lane, sequence: Sequence) -> None:
        lane.running.remove(sequence)
        del self._running[sequence]
        self._cache.close(sequence)

    def _admit(self, lanes: list[Lane], now: float) -> None:
        asking = [lane for lane in lanes if self._asks(lane, now)]
        while asking:
            claims = {lane: self._claim(lane, lanes) for lane in asking}
            lane = min(asking, key=lambda lane: (claims[lane], self._hold(lane), -lane.overtaken))
            newcomer = lane.waiting[0]
            if self._within_share(lane, lanes):
                while not self._fits(newcomer) and (victim := self._most_over_share(lanes, lane)):
                    self._preempt(victim)
            if self._fits(newcomer):
                self._seat(lane, lanes, now)
                asking = [other for other in asking if self._asks(other, now)]
            elif claims[lane] is _Claim.OVERTAKEN:
                return
            else:
                asking = [o for o in asking if o is not lane and claims[o] <= claims[lane]]

    def _seat(self, lane: Lane, lanes: list[Lane], now: float) -> None:
        sequence = lane.waiting.popleft()
        self._cache.open(sequence, now)
        lane.running.append(sequence)
        self._running[sequence] = lane
        for other in lanes:
            other.overtaken = 0 if other.running else other.overtaken + 1

    def _asks(self, lane: Lane, now: float) -> bool:
        """A prompt takes its cells only when it is next in line, or may be read in this step."""
        if not lane.waiting:
            return False
        if lane.waiting[0].purpose is not Purpose.LIVE:
            return not lane.running and self._cache.has_cold_room(lane.waiting[0], now)
        line = [sequence.pending for sequence in lane.prompts if not sequence.overdue]
        return len(line) < 2 or sum(line) < self._limits.max_batch_prefill_tokens

    def _fits(self, sequence: Sequence) -> bool:
        if len(self._running) == self._limits.max_sequences:
            return False
        growth_cells = _GROWTH_CELLS * len(self._running)
        return self._cache.cells_to_pin(sequence) + growth_cells <= self.free_cells

    def _claim(self, lane: Lane, lanes: list[Lane]) -> _Claim:
        if not lane.running:
            overtaken = lane.overtaken >= self._limits.max_sequences
            return _Claim.OVERTAKEN if overtaken else _Claim.SHUT_OUT
        return _Claim.WITHIN_SHARE if self._within_share(lane, lanes) else _Claim.BORROWING

    def _within_share(self, lane: Lane, lanes: list[Lane]) -> bool:
        """Whether it would be, with its next sequence. One slot is within anyone's share."""
        hold = self._hold(lane, len(lane.waiting[0].tokens), 1 if lane.running else 0)
        return hold <= _fair_hold(lanes)

    def _most_over_share(self, lanes: list[Lane], asking: Lane) -> Lane | None:
        others = [lane for lane in lanes if lane is not asking and _can_give_way(lane)]
        victim = max(others, key=self._hold, default=None)
        return victim if victim and self._hold(victim) > _fair_hold(lanes) else None

    def _giving_cells(self, lanes: list[Lane]) -> Lane:
        return max(
            filter(_can_give_way, lanes),
            key=lambda lane: _cells(lane) / lane.share.weight,
            default=next(reversed(self._running.values())),
        )

    def _hold(self, lane: Lane, more_cells: int = 0, more_slots: int = 0) -> float:
        """Its fraction of the cells or of the slots, whichever is larger, per unit of weight."""
        cells = (_cells(lane) + more_cells) / self._limits.max_batch_total_tokens
        slots = (len(lane.running) + more_slots) / self._limits.max_sequences
        return max(cells, slots) / lane.share.weight

    def _preempt(self, lane: Lane) -> None:
        youngest = lane.running[-1]
        self.release(lane, youngest)
        lane.waiting.appendleft(youngest)
        youngest.preempted = True


def _can_give_way(lane: Lane) -> bool:
    """A tenant's only sequence does so once. Otherwise a large one might never finish."""
    return len(lane.running) > 1 or any(not sequence.preempted for sequence in lane.running)


def _cells(lane: Lane) -> int:
    return sum(len(sequence.tokens) for sequence in lane.running)


def _fair_hold(lanes: list[Lane]) -> float:
    return 1 / sum(lane.share.weight for lane in lanes)
