"""Continuous batching, with no prefill phase and no decode phase, shared fairly among tenants."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.cache import PrefixCache
from warmlane_engine.scheduling.costs import CostModel
from warmlane_engine.scheduling.filling import Filling
from warmlane_engine.scheduling.lanes import Lane, Share
from warmlane_engine.scheduling.plan import Call, Plan, Purpose, Sequence
from warmlane_engine.scheduling.residency import Residency
from warmlane_engine.scheduling.speculation import speculate

_TYPICAL_STEP_TOKENS = 32
_RETRY_SECONDS = 0.1  # For a shadow, which waits for idle cores or for the cache to cool.


@dataclass(frozen=True)
class Load:
    """The fields of the link's message of that name."""

    threads: int
    running_sequences: int
    waiting_sequences: int
    max_sequences: int
    used_cells: int
    total_cells: int
    token_thread_seconds: float
    batch_sequences: int
    cached_cells: int


class Scheduler:
    def __init__(self, limits: Limits, costs: CostModel, threads: int) -> None:
        self.threads = threads
        self._limits = limits
        self._costs = costs
        self._lanes: defaultdict[str, Lane] = defaultdict(Lane)
        self._shadows = self._lanes[Purpose.SHADOW.value]
        self.cache = PrefixCache(limits, costs, lambda tenant: self._lanes[tenant].share.weight)
        self._residency = Residency(limits, self.cache)
        self._step = 0
        self._turn = 0.0  # The lowest turn among the lanes that could run in the last step.

    @property
    def busy(self) -> bool:
        """Whether it has any work but shadows."""
        return bool(self._busy_lanes())

    @property
    def lanes(self) -> Mapping[str, Lane]:
        return self._lanes

    @property
    def free_cells(self) -> int:
        return self._residency.free_cells

    def set_share(self, lane: str, share: Share, now: float) -> None:
        self._lanes[lane].reshare(share, now)

    def add(self, sequence: Sequence) -> None:
        if not self.busy:  # After a lull, nobody owes anybody.
            self._turn = max((lane.turn for lane in self._lanes.values()), default=0)
        self._lanes[sequence.lane].waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        lane = self._lanes[sequence.lane]
        if sequence.slot is None:
            lane.waiting.remove(sequence)
        else:
            self._residency.release(lane, sequence)

    def plan(self, now: float, cores_idle: bool = True) -> Plan:
        """A plan without calls means that nothing can run before `wake_at`."""
        busy = self._busy_lanes()
        if cores_idle and not busy:
            busy = [self._shadows]
        else:
            self._residency.clear(self._shadows)
        self._residency.arrange(busy, now)
        ready = [lane for lane in busy if lane.running and lane.capped_until <= now]
        if not ready:
            return Plan(self.cache.take_edits(), [], self._residency.take_preempted())
        for lane in ready:
            lane.turn = max(lane.turn, self._turn)  # Idle time earns no credit.
        self._turn = min(lane.turn for lane in ready)
        calls = self._fill(ready)
        chunks = [chunk for call in calls for chunk in call]
        ours = any(chunk.sequence.purpose is not Purpose.LIVE for chunk in chunks)
        self.cache.make_room(sum(len(chunk.tokens) for chunk in chunks), now, spare_hot=ours)
        return Plan(self.cache.take_edits(), calls, self._residency.take_preempted())

    def commit(self, plan: Plan, call_seconds: list[float], now: float) -> None:
        """Call it once the tokens that the step yielded have been added to their sequences."""
        self._step += 1
        for call, seconds in zip(plan.calls, call_seconds, strict=True):
            self._charge(call, seconds, step_start=now - sum(call_seconds), now=now)
            self._costs.learn(call, seconds)
        for chunk in plan.chunks:
            sequence = chunk.sequence
            count = len(chunk.tokens)
            if drafted := len(chunk.draft):
                count = sequence.pending - 1
                sequence.lookup.learn(drafted, accepted=count - 1)
            self.cache.extend(sequence, count, now)
            if count < len(chunk.tokens):
                self.cache.drop_draft(sequence)
            sequence.paid = max(sequence.paid, sequence.computed)
            sequence.last_step = self._step

    def wake_at(self, now: float) -> float | None:
        """When to plan again after a plan without calls, or None if there is no work."""
        times = [lane.capped_until for lane in self._lanes.values() if lane.running]
        if self._shadows.waiting:
            times.append(now + _RETRY_SECONDS)
        return min(times, default=None)

    def load(self) -> Load:
        lanes = self._busy_lanes()
        running = [sequence for lane in lanes for sequence in lane.running]
        depth = sum(sequence.computed for sequence in running) // max(1, len(running))
        step_seconds = self._costs.seconds.call + self._costs.chunk_seconds(
            depth, _TYPICAL_STEP_TOKENS
        )
        return Load(
            threads=self.threads,
            running_sequences=len(running),
            waiting_sequences=sum(len(lane.waiting) for lane in lanes),
            max_sequences=self._limits.max_sequences,
            used_cells=self._limits.max_batch_total_tokens - max(0, self.free_cells),
            cached_cells=self.cache.cells - self.cache.pinned_cells,
            total_cells=self._limits.max_batch_total_tokens,
            token_thread_seconds=self.threads * step_seconds / _TYPICAL_STEP_TOKENS,
            batch_sequences=sum(0 < sequence.last_step == self._step for sequence in running),
        )

    def _fill(self, ready: list[Lane]) -> list[Call]:
        filling = Filling(ready, self._costs, self._limits, self.threads)
        filling.fill()
        chunks = filling.chunks
        reads_prompts = filling.tiles or any(len(chunk.tokens) > 1 for chunk in chunks)
        if reads_prompts or not self._limits.partial_hits:
            return self._costs.split_into_calls(chunks) + filling.tiles
        # A lane that has prompts to read has a surer use for its time.
        drafters = {s for lane in ready if not lane.prompts for s in lane.running}
        return [speculate(chunks, drafters, self._costs, filling.longest_seconds, self.free_cells)]

    def _charge(self, call: Call, seconds: float, step_start: float, now: float) -> None:
        """Splits a call's time by the cost model. Work that we repeat takes turns, but is free."""
        costs = [self._costs.chunk_seconds(chunk.start, len(chunk.tokens)) for chunk in call]
        scale = seconds / sum(costs)
        for (sequence, _, start, tokens, *_), cost in zip(call, costs, strict=True):
            self._lanes[sequence.lane].charge(cost * scale, self.threads, step_start, now)
            sequence.engine_seconds += cost * scale
            new_part = max(0, start + len(tokens) - max(start, sequence.paid)) / len(tokens)
            sequence.thread_seconds += new_part * cost * scale * self.threads

    def _busy_lanes(self) -> list[Lane]:
        lanes = (lane for lane in self._lanes.values() if lane is not self._shadows)
        return [lane for lane in lanes if lane.running or lane.waiting]
