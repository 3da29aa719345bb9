"""Keeps the engine's totals, and the timeline of each sequence that has one."""

from dataclasses import dataclass

from warmlane_engine.scheduling.fair_queue import Turns
from warmlane_engine.scheduling.plan import Chunk, Plan, Purpose, Sequence
from warmlane_engine.scheduling.timeline import Mark, Phase, Stage, Timeline

# A sequence that is preempted without end must not flood its trace. Its last phase takes the rest.
MOST_PAUSES = 16


@dataclass
class Totals:
    """The fields of the link's message of that name."""

    steps: int = 0
    step_seconds: float = 0
    step_sequences: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    preemptions: int = 0


class Recorder:
    def __init__(self, scheduler: Turns) -> None:
        self.totals = Totals()
        self._scheduler = scheduler
        self._step_began = self._step_ended = 0.0
        self._seconds_before_step: dict[str, float] = {}  # Of the lanes that were in it.

    def added(self, sequence: Sequence, submitted: float) -> None:
        """It has waited for the rest of the last step, which goes to the lanes that had it."""
        if not (timeline := sequence.timeline):
            return
        mark = self._mark(sequence, submitted)
        if self._step_ended > max(submitted, self._step_began):
            part = min(1, (self._step_ended - submitted) / (self._step_ended - self._step_began))
            for name, before in self._seconds_before_step.items():
                mark.lane_seconds[name] -= part * (mark.lane_seconds[name] - before)
        timeline.phases.append(Phase(Stage.QUEUE, mark))

    def planned(self, plan: Plan, began: float, now: float) -> None:
        lanes, self._seconds_before_step = self._scheduler.lanes, {}
        for sequence in plan.preempted:
            self.totals.preemptions += sequence.purpose is Purpose.LIVE
            if timeline := sequence.timeline:
                timeline.preemptions += 1
                if not _waits(timeline) and timeline.preemptions <= MOST_PAUSES:
                    self._enter(sequence, Stage.PREEMPTED, began)
        for sequence, _, start, *_ in plan.chunks:
            self._seconds_before_step[sequence.lane] = lanes[sequence.lane].seconds
            if sequence.timeline and _waits(sequence.timeline):
                if not sequence.input_ends:
                    self._enter(sequence, Stage.CACHE_LOOKUP, began, tokens=start)
                self._enter(sequence, Stage.PREFILL, now)

    def committed(self, plan: Plan, began: float, now: float) -> None:
        chunks, self._step_began, self._step_ended = plan.chunks, began, now
        if live := sum(chunk.sequence.purpose is Purpose.LIVE for chunk in chunks):
            self.totals.steps += 1
            self.totals.step_seconds += now - began
            self.totals.step_sequences += live
        for chunk in chunks:
            if timeline := chunk.sequence.timeline:
                self._count_step(timeline, chunk, len(chunks), now)

    def ended(self, sequence: Sequence, prompt_tokens: int, now: float) -> None:
        """`prompt_tokens` are those that it got as far as reading."""
        if sequence.purpose is Purpose.LIVE:
            self.totals.prompt_tokens += prompt_tokens
            self.totals.cached_prompt_tokens += min(sequence.cached_tokens, prompt_tokens)
        if timeline := sequence.timeline:
            timeline.end, timeline.threads = self._mark(sequence, now), self._scheduler.threads

    def _count_step(self, timeline: Timeline, chunk: Chunk, batch: int, now: float) -> None:
        phase = timeline.phases[-1]
        phase.steps += 1
        phase.step_sequences += batch
        phase.tokens += chunk.sequence.computed - chunk.start
        pause_seconds = now - max(timeline.stepped_at, phase.start.at)
        phase.longest_pause_seconds = max(phase.longest_pause_seconds, pause_seconds)
        timeline.stepped_at = now
        sequence = chunk.sequence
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
