"""Continuous batching, with no prefill phase and no decode phase, shared fairly among tenants."""

from collections.abc import Callable

from warmlane.internal.v1.engine_pb2 import Load
from warmlane_engine.cache.cache import PrefixCache
from warmlane_engine.cache.eviction import Policy
from warmlane_engine.data.plan import Pass, Plan, Result
from warmlane_engine.data.sequence import Purpose, Sequence
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.costs import CostModel
from warmlane_engine.scheduling.fair_queue import FairQueue
from warmlane_engine.scheduling.kv_admission import KvAdmission
from warmlane_engine.scheduling.lanes import Lane
from warmlane_engine.scheduling.speculation import Drafter, speculate
from warmlane_engine.scheduling.step_builder import StepBuilder

_TYPICAL_STEP_TOKENS = 32
_RETRY_SECONDS = 0.1  # For a shadow, which waits for idle cores or for the cache to cool.


class Scheduler(FairQueue):
    """Commit each plan before you make the next, and remove no sequence in between."""

    def __init__(
        self,
        limits: Limits,
        costs: CostModel,
        threads: int,
        new_cache: Callable[[Limits, Policy], PrefixCache],
        drafter: Drafter,
    ) -> None:
        super().__init__(threads)
        self._limits = limits
        self._costs = costs
        self._drafter = drafter
        self._step = 0
        self.cache = new_cache(limits, Policy(costs.tile_seconds, self._weight))
        self._admission = KvAdmission(limits, self.cache)

    @property
    def free_cells(self) -> int:
        return self._admission.free_cells

    def forget(self, tenant: str) -> None:
        """Drops what is cached for a tenant. Its open sequences go on, and leave nothing."""
        for sequence in self.sequences.values():
            sequence.uncached |= sequence.tenant == tenant
        self.cache.forget(tenant)
        self._drafter.forget(tenant)

    def plan(self, now: float, cores_idle: bool = True) -> Plan:
        busy = self._busy_lanes()
        if cores_idle and not busy:
            busy = [self._shadows]
        else:
            self._admission.preempt_all(self._shadows)
        self._admission.arrange(busy, now)
        ready = [lane for lane in busy if lane.can_step and lane.capped_until <= now]
        if not ready:
            return Plan(self.cache.take_edits(), [], self._admission.take_preempted_ids())
        self._line_up(ready)
        passes = self._build(ready, alone=len(busy) == 1)
        chunks = [chunk for chunks in passes for chunk in chunks]
        ours = any(self.sequences[c.sequence_id].purpose is not Purpose.LIVE for c in chunks)
        self.cache.make_room(sum(len(chunk.tokens) for chunk in chunks), now, spare_hot=ours)
        preempted_ids = self._admission.take_preempted_ids()
        return Plan(self.cache.take_edits(), passes, preempted_ids, self._drafter.take_seconds())

    def commit(self, plan: Plan, result: Result, now: float) -> None:
        self._step += 1
        for chunks, seconds in zip(plan.passes, result.pass_seconds, strict=True):
            charged = seconds + result.other_seconds / len(plan.passes)
            self._charge(chunks, charged, step_start=now - sum(result.pass_seconds), now=now)
            self._costs.learn(chunks, seconds)
        for sequence_id, seconds in plan.drafting_seconds.items():
            self._charge_own(self.sequences[sequence_id], seconds, now)
        scored = {chunk.sequence_id: chunk.scored for chunk in plan.chunks if chunk.scored}
        for sequence_id, seconds in result.sampling_seconds.items():
            rows = len(result.tokens.get(sequence_id, ())) + scored.get(sequence_id, 0)
            self._charge_sampling(self.sequences[sequence_id], seconds, rows, now)
        for sequence_id, count in scored.items():
            self.sequences[sequence_id].unscored = self.sequences[sequence_id].unscored[count:]
        for sequence_id, sampled in result.tokens.items():
            self.sequences[sequence_id].tokens += sampled
        for chunk in plan.chunks:
            sequence = self.sequences[chunk.sequence_id]
            sampled = result.tokens.get(sequence.id, [])
            sequence.computed += len(chunk.tokens)
            if drafted := len(chunk.draft):
                accepted = len(sampled[:-1])
                sequence.computed -= drafted - accepted
                self._drafter.learn(sequence, drafted, accepted)
            sequence.paid = max(sequence.paid, sequence.computed)
            sequence.last_step = self._step
            self.cache.extend(sequence, chunk.start, len(chunk.tokens), now)

    def wake_at(self, now: float) -> float | None:
        times = [lane.capped_until for lane in self.lanes.values() if lane.can_step]
        if self._shadows.waiting:
            times.append(now + _RETRY_SECONDS)
        return min(times, default=None)

    def load(self) -> Load:
        lanes, costs = self._busy_lanes(), self._costs
        running = [sequence for lane in lanes for sequence in lane.running]
        depth = sum(sequence.computed for sequence in running) // max(1, len(running))
        step_seconds = costs.seconds.forward_pass + costs.chunk_seconds(depth, _TYPICAL_STEP_TOKENS)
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

    def _release(self, lane: Lane, sequence: Sequence) -> None:
        self._drafter.release(sequence)
        if sequence.slot is None:
            lane.waiting.remove(sequence)
        else:
            self._admission.release(lane, sequence)

    def _weight(self, tenant: str) -> float:
        return self.lanes[tenant].share.weight if tenant in self.lanes else 1

    def _build(self, ready: list[Lane], alone: bool) -> list[Pass]:
        step = StepBuilder(ready, self._costs, self._limits, self.threads, alone)
        step.fill()
        reads_prompts = step.tiles or any(len(chunk.tokens) > 1 for chunk in step.chunks)
        # llama.cpp splits a recurrent model's pass where its chunks differ in length. Beside other
        # sequences, a draft would cost a pass of its own.
        rollback_tokens = self._limits.rollback_tokens
        if reads_prompts or (rollback_tokens is not None and len(step.chunks) != 1):
            return self._costs.split_into_passes(step.chunks) + step.tiles
        # A lane that has prompts to read has a better use for its time than drafts.
        able = {s.id: s for lane in ready if not lane.prompts for s in lane.running}
        seconds, cells = step.longest_seconds, self.free_cells
        if rollback_tokens is not None:
            cells = min(cells, rollback_tokens)
        return [speculate(step.chunks, able, self._drafter, self._costs, seconds, cells)]

    def _charge_sampling(self, sequence: Sequence, seconds: float, tokens: int, now: float) -> None:
        self._charge_own(sequence, seconds, now)
        sequence.sampling_seconds += (seconds / max(1, tokens) - sequence.sampling_seconds) / 2

    def _charge_own(self, sequence: Sequence, seconds: float, now: float) -> None:
        """Even if one thread did the work, the others could do nothing else, so all are billed."""
        self.lanes[sequence.lane].charge(seconds, self.threads, now - seconds, now)
        sequence.engine_seconds += seconds
        sequence.thread_seconds += seconds * self.threads

    def _charge(self, chunks: Pass, seconds: float, step_start: float, now: float) -> None:
        """Splits a pass's time by the cost model. Recomputed tokens use turns, but are free."""
        costs = [self._costs.chunk_seconds(c.start, len(c.tokens), c.scored) for c in chunks]
        scale = seconds / sum(costs)
        for (sequence_id, _, start, tokens, *_), cost in zip(chunks, costs, strict=True):
            sequence = self.sequences[sequence_id]
            self.lanes[sequence.lane].charge(cost * scale, self.threads, step_start, now)
            sequence.engine_seconds += cost * scale
            new_part = max(0, start + len(tokens) - max(start, sequence.paid)) / len(tokens)
            sequence.thread_seconds += new_part * cost * scale * self.threads
