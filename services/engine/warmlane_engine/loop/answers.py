"""The answers that are open in the step loop, each inside an error boundary of its own."""

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol, cast

from warmlane.internal.v1.engine_pb2 import Progress, Refusal
from warmlane.v1.inference_pb2 import Usage
from warmlane_common.errors import RequestError
from warmlane_engine.data.plan import Output, Plan, Result, Rows
from warmlane_engine.data.sequence import Sequence
from warmlane_engine.errors import refusal_for
from warmlane_engine.loop.reports import Listener, Reports
from warmlane_engine.scheduling.fair_queue import FairQueue
from warmlane_engine.scheduling.recorder import Recorder


class Answer(Protocol):
    """What a sequence yields: text or vectors. It reads its sequence, and never changes it."""

    id: int  # Of its submission.
    sequence: Sequence

    def is_ready(self) -> bool:
        """Whether `consume` would return without waiting."""

    def consume(self, rows: Rows, draft: list[int]) -> list[int]:
        """Takes a step's logits or vectors, and returns the tokens to add to the sequence."""

    def progress(self) -> Progress:
        """What is new since the last time."""

    def cut_short(self) -> Progress:
        """What it has held back. The caller adds how it ended."""

    def usage(self) -> Usage: ...


class Scorer(Protocol):
    """An answer whose sequence has `unscored` positions is also this."""

    def score(self, rows: Rows) -> None:
        """Takes the logits of the first of those positions. It never has to wait."""


@dataclass
class Entry:
    answer: Answer
    listener: Listener
    submitted: float = field(default_factory=time.monotonic)
    log_context: contextvars.Context = field(default_factory=contextvars.copy_context)
    announced: bool = False  # Whether its router knows that a step has begun to read it.
    shown: bool = False  # Whether its router has had a token.
    refusal: Refusal | None = None  # Set by an exception. Its next report is then its last.


class OpenAnswers:
    def __init__(self, scheduler: FairQueue) -> None:
        self._scheduler = scheduler
        self._entries: dict[int, Entry] = {}  # By sequence id.
        self._held_rows: dict[int, Rows] = {}  # For the answers that were not ready for them.
        self._reports = Reports(time.monotonic)
        self._recorder = Recorder(scheduler, self._boundary)
        self.totals = self._recorder.totals

    def add(self, entry: Entry) -> None:
        sequence = entry.answer.sequence
        self._entries[sequence.id] = entry
        self._scheduler.add(sequence, time.monotonic())
        self._recorder.added(sequence, entry.submitted)

    def cancel(self, answer: Answer, timed_out: bool) -> None:
        if entry := self._entries.get(answer.sequence.id):
            self._report(entry, lambda: mark_stopped(answer.cut_short(), timed_out))

    def announce(self, plan: Plan, began: float) -> None:
        """Reports what a plan begins to read. If the engine then dies, routers know what ran."""
        self._recorder.planned(plan, began, now=time.monotonic())
        for chunk in plan.chunks:
            if not (entry := self._entries[chunk.sequence_id]).announced:
                entry.announced = True
                with self._boundary(entry.answer.sequence):
                    self._reports.add(entry.listener, entry.answer.progress(), urgent=True)
        self._reports.publish(next_step_seconds=0)

    def consume(self, plan: Plan, output: Output) -> Result:
        """Hands each answer its rows. One that raises or is not ready has no tokens yet."""
        held, self._held_rows = self._held_rows, {}
        # A sequence that has been preempted since will compute its row again.
        due: dict[int, tuple[Rows, list[int]]] = {
            key: (rows, [])
            for key, rows in held.items()
            if key in self._entries and not self._entries[key].answer.sequence.pending
        }
        tokens, seconds = {}, {}
        for chunk in plan.chunks:
            key = chunk.sequence_id
            if chunk.scored:
                seconds[key] = self._score(self._entries[key], output.rows[key][: chunk.scored])
            if chunk.logits:
                due[key] = output.rows[key][chunk.scored :], chunk.draft
        for key, (rows, draft) in due.items():
            if not (entry := self._entries.get(key)):
                continue
            if not entry.answer.is_ready():
                self._held_rows[key] = rows[:1].copy()
                continue
            start = time.monotonic()
            with self._boundary(entry.answer.sequence):
                tokens[key] = entry.answer.consume(rows, draft)
            seconds[key] = seconds.get(key, 0) + time.monotonic() - start
        return Result(tokens, output.pass_seconds, seconds)

    def publish(self, plan: Plan, result: Result, began: float) -> None:
        """Reports on the sequences of a plan that has been committed."""
        self._recorder.committed(plan, began, time.monotonic())
        for key in dict.fromkeys([*(c.sequence_id for c in plan.chunks), *result.sampling_seconds]):
            if entry := self._entries.get(key):
                self._report(entry, entry.answer.progress)
        self._reports.publish(next_step_seconds=sum(result.pass_seconds) if plan.passes else None)

    def flush(self) -> None:
        self._reports.publish(next_step_seconds=None)

    def _score(self, entry: Entry, rows: Rows) -> float:
        """Returns the seconds that it took."""
        start = time.monotonic()
        with self._boundary(entry.answer.sequence):
            cast(Scorer, entry.answer).score(rows)
        return time.monotonic() - start

    def _report(self, entry: Entry, news: Callable[[], Progress]) -> None:
        answer, sequence = entry.answer, entry.answer.sequence
        if not entry.refusal:
            with self._boundary(sequence):
                progress = news()
        if entry.refusal:
            progress = Progress(id=answer.id, usage=answer.usage(), refused=entry.refusal)
        if ends := progress.HasField("end"):
            self._recorder.ended(sequence, progress.usage.prompt_tokens, now := time.monotonic())
            self._scheduler.remove(sequence, now)
            del self._entries[sequence.id]
            if entry.refusal:  # The recorder may have raised just now.
                progress.refused.CopyFrom(entry.refusal)
        first_token = not entry.shown and bool(progress.tokens)
        entry.shown |= first_token
        self._reports.add(entry.listener, progress, urgent=ends or first_token)

    @contextlib.contextmanager
    def _boundary(self, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            entry = self._entries[sequence.id]
            entry.refusal = entry.log_context.run(refusal_for, error)
            if not isinstance(error, RequestError):
                sequence.timeline = None  # It may be half written.


def mark_stopped(progress: Progress, timed_out: bool) -> Progress:
    setattr(progress, "timed_out" if timed_out else "cancelled", True)
    return progress
