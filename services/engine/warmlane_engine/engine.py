"""The step loop. One thread runs it, and other threads reach it through its inbox."""

import queue
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from warmlane.internal.v1.engine_pb2 import Progress
from warmlane_engine.answer import Answer
from warmlane_engine.sampling import Logits
from warmlane_engine.scheduling.plan import Plan, Sequence
from warmlane_engine.scheduling.scheduler import Scheduler

Listener = Callable[[list[Progress]], None]
"""Receives one step's news of the answers that were submitted with it."""

# Each report wakes three processes on the cores that run the model, so quick steps share one.
# A first or last token never waits.
_REPORT_SECONDS = 0.03


class Backend(Protocol):
    def run(self, plan: Plan) -> dict[Sequence, Logits]: ...


class Engine:
    def __init__(self, scheduler: Scheduler, backend: Backend) -> None:
        self._scheduler = scheduler
        self._backend = backend
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._answers: dict[Sequence, tuple[Answer, Listener]] = {}
        self._news: defaultdict[Listener, list[Progress]] = defaultdict(list)
        self._running = True
        self._publish_at = 0.0

    def submit(self, answer: Answer, listener: Listener) -> None:
        self._inbox.put(lambda: self._add(answer, listener))

    def cancel(self, answer: Answer, timed_out: bool = False) -> None:
        """Ends an answer before the next step, unless it has ended already."""
        self._inbox.put(lambda: self._cancel(answer, timed_out))

    def stop(self) -> None:
        self._inbox.put(lambda: setattr(self, "_running", False))

    def run(self) -> None:
        while self._running:
            self._read_inbox()
            self._step()

    def _step(self) -> None:
        plan = self._scheduler.plan()
        self._announce_starts(plan)
        start = time.monotonic()
        logits = self._backend.run(plan)
        self._commit(plan, logits)
        self._publish(next_step_seconds=time.monotonic() - start)

    def _read_inbox(self) -> None:
        if self._scheduler.idle:
            self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _announce_starts(self, plan: Plan) -> None:
        for chunk in plan.chunks:
            answer, listener = self._answers[chunk.sequence]
            if not answer.started:
                answer.started = True
                self._report(chunk.sequence, Progress(id=answer.id, usage=answer.usage()))
        self._publish(next_step_seconds=0)

    def _commit(self, plan: Plan, logits: dict[Sequence, Logits]) -> None:
        self._scheduler.commit(plan)
        for sequence, row in logits.items():
            answer, _ = self._answers[sequence]
            self._report(sequence, answer.advance(row))

    def _add(self, answer: Answer, listener: Listener) -> None:
        self._answers[answer.sequence] = answer, listener
        self._scheduler.add(answer.sequence)

    def _cancel(self, answer: Answer, timed_out: bool) -> None:
        if answer.sequence in self._answers:
            end = Progress(timed_out=True) if timed_out else Progress(cancelled=True)
            end.MergeFrom(Progress(id=answer.id, usage=answer.usage()))
            self._report(answer.sequence, end)

    def _report(self, sequence: Sequence, progress: Progress) -> None:
        _, listener = self._answers[sequence]
        self._news[listener].append(progress)
        if progress.usage.generated_tokens <= 1 or progress.HasField("end"):
            self._publish_at = 0
        if progress.HasField("end"):
            del self._answers[sequence]
            self._scheduler.remove(sequence)

    def _publish(self, next_step_seconds: float) -> None:
        now = time.monotonic()
        if not self._news or now + next_step_seconds < self._publish_at:
            return
        self._publish_at = now + _REPORT_SECONDS
        while self._news:
            listener, news = self._news.popitem()
            listener(news)
