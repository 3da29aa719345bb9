"""The spans of one sequence. All but the first are made once it has left the step loop."""

import time

from opentelemetry.trace import SpanKind

from warmlane.internal.v1.engine_pb2 import Progress, Submission, Waits
from warmlane_common.errors import Reason
from warmlane_common.telemetry import tracing
from warmlane_engine.data.sequence import OWN_LANES, Purpose, Sequence
from warmlane_engine.data.timeline import Mark, Phase, Stage, Timeline, seconds_by_lane
from warmlane_engine.errors import refusal_for

_PURPOSES = {Purpose.LIVE: "live", Purpose.WARM_UP: "warm-up", Purpose.SHADOW: "shadow"}


class SequenceTrace:
    def __init__(self, submission: Submission, model: str, purpose: Purpose = Purpose.LIVE) -> None:
        self._began = time.monotonic()
        self._prepared = 0.0
        self._sequence: Sequence | None = None
        self._epoch_ns = tracing.epoch_ns(0)
        self.span = tracing.tracer.start_span(
            "sequence",
            tracing.extract(submission.trace_context),
            SpanKind.SERVER,
            {
                "gen_ai.response.model": model,
                "warmlane.tenant": submission.tenant,
                "warmlane.purpose": _PURPOSES[purpose],
            },
            start_time=self._ns(self._began),
        )

    def follow(self, sequence: Sequence) -> None:
        """Starts the sequence's timeline. The step loop must not have the sequence yet."""
        self._sequence, self._prepared = sequence, time.monotonic()
        sequence.timeline = Timeline()

    def end(self, last: Progress) -> Progress:
        """Returns `last` with its waits, or as a refusal if the spans cannot be made."""
        try:
            if self._sequence and (timeline := self._sequence.timeline) and timeline.end:
                start = timeline.phases[0].start
                last.waits.CopyFrom(_waits(start, timeline.end, self._sequence.lane))
            if self.span.is_recording():
                self._export(last)
        except Exception as error:
            last.refused.CopyFrom(refusal_for(error))
        return last

    def _export(self, last: Progress) -> None:
        ended = time.monotonic()
        self._add("tokenize", self._began, self._prepared or ended, {})
        if self._sequence and (timeline := self._sequence.timeline) and timeline.end:
            ends = [*(phase.start for phase in timeline.phases[1:]), timeline.end]
            for phase, end in zip(timeline.phases, ends, strict=True):
                facts = _describe(phase, end, self._sequence.lane)
                self._add(phase.stage.value, phase.start.at, end.at, facts)
            self.span.set_attributes(
                {
                    "warmlane.preemptions": timeline.preemptions,
                    "warmlane.engine.threads": timeline.threads,
                    **tracing.usage(last.usage),
                }
            )
        if last.HasField("refused"):
            reason = last.refused.reason
            tracing.fail(self.span, reason, our_fault=reason == Reason.INTERNAL_ERROR)
        elif not last.finished:
            cause = Reason.DEADLINE_PASSED.value if last.timed_out else tracing.CANCELLED
            tracing.fail(self.span, cause, our_fault=False)
        self.span.end(self._ns(ended))

    def _add(self, name: str, start: float, end: float, facts: tracing.Attributes) -> None:
        tracing.child(self.span, name, facts, start_ns=self._ns(start)).end(self._ns(end))

    def _ns(self, monotonic_seconds: float) -> int:
        return self._epoch_ns + round(monotonic_seconds * 1e9)


def _waits(start: Mark, end: Mark, lane: str) -> Waits:
    others = seconds_by_lane(start, end)
    seconds = {
        "same_tenant": others.pop(lane, 0) - (end.own_seconds - start.own_seconds),
        "warming": sum(others.pop(name, 0) for name in OWN_LANES),
        "other_tenants": others.total(),
        "capped": end.capped_seconds - start.capped_seconds,
    }
    return Waits(
        seconds={name: shown for name, s in seconds.items() if (shown := round(s, 4)) > 0},
        busiest_other_tenant=others.most_common(1)[0][0] if others else "",
    )


def _describe(phase: Phase, end: Mark, lane: str) -> tracing.Attributes:
    if phase.stage is Stage.CACHE_LOOKUP:
        return {"warmlane.cached_tokens": phase.tokens}
    waits = _waits(phase.start, end, lane)
    seconds = {"own": round(end.own_seconds - phase.start.own_seconds, 4), **waits.seconds}
    facts: dict[str, str | float] = {
        f"warmlane.seconds.{n}": s for n, s in seconds.items() if s > 0
    }
    if waits.busiest_other_tenant:
        facts["warmlane.busiest_other_tenant"] = waits.busiest_other_tenant
    if phase.steps:
        facts["warmlane.tokens"] = phase.tokens
        facts["warmlane.steps"] = phase.steps
        facts["warmlane.mean_batch_sequences"] = round(phase.step_sequences / phase.steps, 1)
        facts["warmlane.longest_pause_seconds"] = round(phase.longest_pause_seconds, 4)
    return facts
