"""Keeps the engine's totals, and the timeline of each sequence that has one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from warmlane.internal.v1.engine_pb2 import Totals
from warmlane_engine.data.plan import Chunk, Plan
from warmlane_engine.data.sequence import Purpose, Sequence
from warmlane_engine.data.timeline import Mark, Phase, Stage, Timeline
from warmlane_engine.scheduling.fair_queue import FairQueue

# Preemptions beyond this many add no phases, so that they cannot flood a trace.
MOST_PAUSES = 16

Boundary = Callable[[Sequence], AbstractContextManager[object]]


class Recorder:
    def __init__(self, scheduler: FairQueue, boundary: Boundary = nullcontext) -> None:
        """All work on a sequence's timeline is done inside `boundary`."""
        self._boundary = boundary
        self.totals = Totals()
        self._scheduler = scheduler
        self._step_began = self._step_ended = 0.0
        self._seconds_before_step: dict[str, float] = {}  # Of the lanes that were in it.

    def added(self, sequence: Sequence, submitted: float) -> None:
        if sequence.timeline:
            with self._boundary(sequence):
                self._enqueue(sequence, sequence.timeline, submitted)

    def planned(self, plan: Plan, began: float, now: float) -> None:
        lanes, sequences = self._scheduler.lanes, self._scheduler.sequences
        self._seconds_before_step = {}
        for sequence in (sequences[sequence_id] for sequence_id in plan.preempted_ids):
            self.totals.preemptions += sequence.purpose is Purpose.LIVE
            if timeline := sequence.timeline:
                timeline.preemptions += 1
                if not _waits(timeline) and timeline.preemptions <= MOST_PAUSES:
                    with self._boundary(sequence):
                        self._enter(sequence, Stage.PREEMPTED, began)
        for chunk in plan.chunks:
            sequence = sequences[chunk.sequence_id]
            self._seconds_before_step[sequence.lane] = lanes[sequence.lane].seconds
            if sequence.timeline and _waits(sequence.timeline):
                with self._boundary(sequence):
                    if not chunk.input_lengths:
                        self._enter(sequence, Stage.CACHE_LOOKUP, began, tokens=chunk.start)
                    self._enter(sequence, Stage.PREFILL, now)

    def committed(self, plan: Plan, began: float, now: float) -> None:
        """Where steps overlap, each is counted from the end of the one before."""
        self._step_began, self._step_ended = max(began, self._step_ended), now
        sequences = self._scheduler.sequences
        stepped = [(s, chunk) for chunk in plan.chunks if (s := sequences.get(chunk.sequence_id))]
        if live := sum(sequence.purpose is Purpose.LIVE for sequence, _ in stepped):
            self.totals.steps += 1
            self.totals.step_seconds += now - self._step_began
            self.totals.step_sequences += live
        for sequence, chunk in stepped:
            if sequence.timeline:
                with self._boundary(sequence):
                    self._count_step(sequence, sequence.timeline, chunk, len(stepped))

    def ended(self, sequence: Sequence, prompt_tokens: int, now: float) -> None:
        """`prompt_tokens` counts only those that were read."""
        if sequence.purpose is Purpose.LIVE:
            self.totals.prompt_tokens += prompt_tokens
            self.totals.cached_prompt_tokens += min(sequence.cached_tokens, prompt_tokens)
        if timeline := sequence.timeline:
            with self._boundary(sequence):
                timeline.end, timeline.threads = self._mark(sequence, now), self._scheduler.threads

    def _enqueue(self, sequence: Sequence, timeline: Timeline, submitted: float) -> None:
        """Its wait for the last step to end is put down to the lanes that were in that step."""
        mark = self._mark(sequence, submitted)
        if self._step_ended > max(submitted, self._step_began):
            part = min(1, (self._step_ended - submitted) / (self._step_ended - self._step_began))
            for name, before in self._seconds_before_step.items():
                if name in mark.lane_seconds:  # A lane may have gone since.
                    mark.lane_seconds[name] -= part * (mark.lane_seconds[name] - before)
        timeline.phases.append(Phase(Stage.QUEUE, mark))

    def _count_step(self, sequence: Sequence, timeline: Timeline, chunk: Chunk, batch: int) -> None:
        phase, now = timeline.phases[-1], self._step_ended
        phase.steps += 1
        phase.step_sequences += batch
        phase.tokens += sequence.computed - chunk.start
        pause_seconds = now - max(timeline.stepped_at, phase.start.at)
        phase.longest_pause_seconds = max(phase.longest_pause_seconds, pause_seconds)
        timeline.stepped_at = now
        goes_on = len(sequence.tokens) != sequence.max_tokens
        if chunk.logits and phase.stage is Stage.PREFILL and goes_on:
            self._enter(sequence, Stage.DECODE, now)

    def _enter(self, sequence: Sequence, stage: Stage, now: float, tokens: int = 0) -> None:
        assert sequence.timeline
        sequence.timeline.phases.append(Phase(stage, self._mark(sequence, now), tokens))

    def _mark(self, sequence: Sequence, now: float) -> Mark:
        lanes = self._scheduler.lanes
        return Mark(
            at=now,
            lane_seconds={name: lane.seconds for name, lane in lanes.items()},
            own_seconds=sequence.engine_seconds,
            capped_seconds=lanes[sequence.lane].capped_seconds(now),
        )


def _waits(timeline: Timeline) -> bool:
    return timeline.phases[-1].stage in (Stage.QUEUE, Stage.PREEMPTED)
