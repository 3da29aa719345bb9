"""Which sequences hold a slot and KV cells. Both are shared by weight, as compute is.

A tenant always gets its share. What it holds beyond that is borrowed, and can be taken back.
"""

from enum import IntEnum

from warmlane_engine.cache.cache import PrefixCache
from warmlane_engine.data.sequence import Purpose, Sequence
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.lanes import Lane

# Without room for the others to grow, a newcomer would be preempted at once.
_GROWTH_CELLS = 16


class _Claim(IntEnum):
    """A lane whose next sequence does not fit holds back every lane with a weaker claim."""

    WITHIN_SHARE = 0
    SHUT_OUT = 1  # Its next sequence exceeds its share, but it has none running.
    BORROWING = 2


class KvAdmission:
    def __init__(self, limits: Limits, cache: PrefixCache) -> None:
        self._limits = limits
        self._cache = cache
        self._running: dict[Sequence, None] = {}  # A set that keeps its order.
        self._preempted_ids: list[int] = []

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
            self._preempt(max(lanes, key=lambda lane: self._cells(lane) / lane.share.weight))
        self._admit(lanes, now)

    def preempt_all(self, lane: Lane) -> None:
        while lane.running:
            self._preempt(lane)

    def take_preempted_ids(self) -> list[int]:
        ids, self._preempted_ids = self._preempted_ids, []
        return ids

    def release(self, lane: Lane, sequence: Sequence) -> None:
        lane.running.remove(sequence)
        del self._running[sequence]
        self._cache.close(sequence)

    def _admit(self, lanes: list[Lane], now: float) -> None:
        asking = [lane for lane in lanes if self._wants_room(lane, now)]
        while asking:
            claims = {lane: self._claim(lane, lanes) for lane in asking}
            lane = min(asking, key=lambda lane: (claims[lane], self._usage(lane), lane.turn))
            newcomer = lane.waiting[0]
            if claims[lane] is _Claim.WITHIN_SHARE:
                while not self._fits(newcomer) and (victim := self._most_over_share(lanes)):
                    self._preempt(victim)
            if self._fits(newcomer):
                self._start(lane, now)
                asking = [other for other in asking if self._wants_room(other, now)]
            else:
                asking = [o for o in asking if o is not lane and claims[o] <= claims[lane]]

    def _start(self, lane: Lane, now: float) -> None:
        sequence = lane.waiting.popleft()
        self._cache.open(sequence, now)
        lane.running.append(sequence)
        self._running[sequence] = None

    def _wants_room(self, lane: Lane, now: float) -> bool:
        """A prompt takes its cells only when it is next in line, or may be read in this step."""
        if not lane.waiting:
            return False
        if lane.waiting[0].purpose is Purpose.SHADOW:
            return not lane.running and self._cache.has_cold_room(lane.waiting[0], now)
        line = [sequence.pending for sequence in lane.prompts if not sequence.overdue]
        return len(line) < 2 or sum(line) < self._limits.max_batch_prefill_tokens

    def _fits(self, sequence: Sequence) -> bool:
        if len(self._running) == self._limits.max_sequences:
            return False
        growth_cells = _GROWTH_CELLS * len(self._running)
        return self._cache.cells_to_pin(sequence) + growth_cells <= self.free_cells

    def _claim(self, lane: Lane, lanes: list[Lane]) -> _Claim:
        if self._usage(lane, lane.waiting[0]) <= _fair_usage(lanes):
            return _Claim.WITHIN_SHARE
        return _Claim.BORROWING if lane.running else _Claim.SHUT_OUT

    def _most_over_share(self, lanes: list[Lane]) -> Lane | None:
        victim = max(lanes, key=self._usage)
        return victim if self._usage(victim) > _fair_usage(lanes) else None

    def _usage(self, lane: Lane, *more: Sequence) -> float:
        """Its fraction of the cells or of the slots, whichever is larger, per unit of weight."""
        cells = self._cells(lane) + sum(map(self._cache.cells_to_pin, more))
        slots = len(lane.running) + len(more)
        slot_part = slots / self._limits.max_sequences if slots > 1 else 0  # The first is free.
        return max(cells / self._limits.max_batch_total_tokens, slot_part) / lane.share.weight

    def _cells(self, lane: Lane) -> int:
        reserved = sum(sequence.pending for sequence in lane.running)
        return self._cache.cells_held(lane.running) + reserved

    def _preempt(self, lane: Lane) -> None:
        youngest = lane.running[-1]
        self.release(lane, youngest)
        lane.waiting.appendleft(youngest)
        self._preempted_ids.append(youngest.id)


def _fair_usage(lanes: list[Lane]) -> float:
    return 1 / sum(lane.share.weight for lane in lanes)
