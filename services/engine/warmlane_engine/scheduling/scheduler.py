"""Continuous batching, with no prefill phase and no decode phase, shared fairly among tenants."""

from warmlane_engine.cache.cache import PrefixCache
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.costs import CostModel
from warmlane_engine.scheduling.fair_queue import Load, Turns
from warmlane_engine.scheduling.kv_admission import Residency
from warmlane_engine.scheduling.lanes import Lane
from warmlane_engine.scheduling.plan import Call, Plan, Purpose, Sequence
from warmlane_engine.scheduling.speculation import speculate
from warmlane_engine.scheduling.step_builder import Filling

_TYPICAL_STEP_TOKENS = 32
_RETRY_SECONDS = 0.1  # For a shadow, which waits for idle cores or for the cache to cool.


class Scheduler(Turns):
    def __init__(self, limits: Limits, costs: CostModel, threads: int) -> None:
        super().__init__(threads)
        self._limits = limits
        self._costs = costs
        self.cache = PrefixCache(limits, costs, lambda tenant: self._lanes[tenant].share.weight)
        self._residency = Residency(limits, self.cache)

    @property
    def free_cells(self) -> int:
        return self._residency.free_cells

    def remove(self, sequence: Sequence) -> None:
        lane = self._lanes[sequence.lane]
        if sequence.slot is None:
            lane.waiting.remove(sequence)
        else:
            self._residency.release(lane, sequence)

    def forget(self, tenant: str) -> None:
        self.cache.forget(tenant)

    def plan(self, now: float, cores_idle: bool = True) -> Plan:
        busy = self._busy_lanes()
        if cores_idle and not busy:
            busy = [self._shadows]
        else:
            self._residency.clear(self._shadows)
        self._residency.arrange(busy, now)
        ready = [lane for lane in busy if lane.running and lane.capped_until <= now]
        if not ready:
            return Plan(self.cache.take_edits(), [], self._residency.take_preempted())
        self._line_up(ready)
        calls = self._fill(ready, alone=len(busy) == 1)
        chunks = [chunk for call in calls for chunk in call]
        ours = any(chunk.sequence.purpose is not Purpose.LIVE for chunk in chunks)
        self.cache.make_room(sum(len(chunk.tokens) for chunk in chunks), now, spare_hot=ours)
        return Plan(self.cache.take_edits(), calls, self._residency.take_preempted())

    def commit(self, plan: Plan, call_seconds: list[float], now: float) -> None:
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

    def _fill(self, ready: list[Lane], alone: bool) -> list[Call]:
        filling = Filling(ready, self._costs, self._limits, self.threads, alone)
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
