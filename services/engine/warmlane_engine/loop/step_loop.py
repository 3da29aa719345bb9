"""The step loop. One thread runs it, and other threads reach it through its inbox."""

import asyncio
import contextlib
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

from warmlane.internal.v1.engine_pb2 import Progress
from warmlane_engine.loop.core_lock import Neighbours
from warmlane_engine.loop.reports import Listener, Reports
from warmlane_engine.loop.thread_governor import Governor, RunQueue
from warmlane_engine.output.sampling import Logits
from warmlane_engine.scheduling.fair_queue import Turns
from warmlane_engine.scheduling.lanes import Share
from warmlane_engine.scheduling.plan import Plan, Sequence
from warmlane_engine.scheduling.recorder import Recorder

Result = TypeVar("Result")


class Answer(Protocol):
    """What a sequence yields: text, or an embedding model's vectors."""

    sequence: Sequence
    shown: bool

    def advance(self, rows: Logits, draft: list[int]) -> None: ...
    def progress(self) -> Progress: ...
    def cut_short(self, timed_out: bool) -> Progress: ...


class Backend(Protocol):
    def run(self, plan: Plan) -> tuple[dict[Sequence, Logits], list[float]]:
        """Returns the logits or vectors that the plan asks for, and each call's seconds."""

    def set_threads(self, threads: int) -> None: ...


class Engine:
    def __init__(self, scheduler: Turns, backend: Backend) -> None:
        self._scheduler = scheduler
        self._backend = backend
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._answers: dict[Sequence, tuple[Answer, Listener]] = {}
        self._reports = Reports(time.monotonic)
        self._recorder = Recorder(scheduler)
        self.totals = self._recorder.totals
        self._governor = Governor(scheduler.threads, scheduler.fewest_threads)
        self._run_queue = RunQueue()
        self.step_seconds = 0.0
        self.step_began: float | None = None
        self._neighbours = Neighbours()
        self._running = True
        self.load = scheduler.load()  # Replaced whole, so any thread may read it.

    def submit(self, answer: Answer, listener: Listener) -> None:
        submitted = time.monotonic()
        self._inbox.put(lambda: self._add(answer, listener, submitted))

    def cancel(self, answer: Answer, timed_out: bool = False) -> None:
        """Ends an answer before the next step, unless it has ended already."""
        self._inbox.put(lambda: self._cancel(answer, timed_out))

    def set_share(self, lane: str, share: Share) -> None:
        self._inbox.put(lambda: self._scheduler.set_share(lane, share, time.monotonic()))

    def set_threads(self, threads: int) -> None:
        governor = Governor(threads, self._scheduler.fewest_threads)
        self._inbox.put(lambda: setattr(self, "_governor", governor))

    def reclaim_threads(self) -> None:
        """Forgets how crowded the cores have been."""
        self._inbox.put(self._reclaim_threads)

    def share_cores(self, lock_path: str) -> None:
        self._inbox.put(lambda: self._neighbours.meet_at(lock_path))

    async def forget(self, tenant: str) -> None:
        await self.call(lambda: self._forget(tenant))

    async def call(self, job: Callable[[], Result]) -> Result:
        """Runs `job` between two steps."""
        future: Future[Result] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(run)
        return await asyncio.wrap_future(future)

    def stop(self) -> None:
        self._inbox.put(lambda: setattr(self, "_running", False))

    def run(self) -> None:
        while self._running:
            self.step_began = start = time.monotonic()
            computed, self.step_began = self._step(), None
            if computed:
                self._note_step(time.monotonic() - start)
            else:
                self._rest()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()

    def _step(self) -> bool:
        self._follow_governor()
        cores_idle = self._neighbours.all_idle(self._scheduler.busy)
        plan = self._scheduler.plan(began := time.monotonic(), cores_idle)
        self._recorder.planned(plan, began, now=time.monotonic())
        self._announce_starts(plan)
        logits, call_seconds = self._backend.run(plan)
        self._commit(plan, logits, call_seconds, began)
        self._reports.publish(next_step_seconds=sum(call_seconds) if plan.calls else None)
        return bool(plan.calls)

    def _follow_governor(self) -> None:
        if (threads := self._governor.threads) != self._scheduler.threads:
            self._backend.set_threads(threads)
            self._scheduler.threads = threads

    def _reclaim_threads(self) -> None:
        self._governor.start_over()
        self._run_queue = RunQueue()

    def _note_step(self, seconds: float) -> None:
        self.step_seconds += seconds
        if cores := self._run_queue.cores(seconds):
            self._governor.observe(cores, time.monotonic())
            self.load = self._scheduler.load()

    def _rest(self) -> None:
        self.load = self._scheduler.load()
        wake_at = self._scheduler.wake_at(now := time.monotonic())
        timeout = None if wake_at is None else min(max(0, wake_at - now), 60)
        with contextlib.suppress(queue.Empty):
            self._inbox.get(timeout=timeout)()

    def _announce_starts(self, plan: Plan) -> None:
        for chunk in plan.chunks:
            if not chunk.sequence.last_step:
                answer, _ = self._answers[chunk.sequence]
                self._report(answer, answer.progress(), urgent=True)
        self._reports.publish(next_step_seconds=0)

    def _commit(
        self, plan: Plan, logits: dict[Sequence, Logits], seconds: list[float], began: float
    ) -> None:
        answers = {self._answers[chunk.sequence][0]: chunk for chunk in plan.chunks}
        for answer, chunk in answers.items():
            if chunk.logits:
                answer.advance(logits[chunk.sequence], chunk.draft)
        self._scheduler.commit(plan, seconds, now := time.monotonic())
        self._recorder.committed(plan, began, now)
        for answer in answers:
            shown, progress = answer.shown, answer.progress()
            self._report(answer, progress, urgent=answer.shown and not shown)

    def _add(self, answer: Answer, listener: Listener, submitted: float) -> None:
        self._answers[answer.sequence] = answer, listener
        self._scheduler.add(answer.sequence)
        self._recorder.added(answer.sequence, submitted)

    def _cancel(self, answer: Answer, timed_out: bool) -> None:
        if answer.sequence in self._answers:
            self._report(answer, answer.cut_short(timed_out))

    def _forget(self, tenant: str) -> None:
        for sequence in self._answers:
            sequence.uncached |= sequence.tenant == tenant
        self._scheduler.forget(tenant)

    def _report(self, answer: Answer, progress: Progress, urgent: bool = False) -> None:
        _, listener = self._answers[answer.sequence]
        self._reports.add(listener, progress, urgent or progress.HasField("end"))
        if progress.HasField("end"):
            del self._answers[answer.sequence]
            self._recorder.ended(answer.sequence, progress.usage.prompt_tokens, time.monotonic())
            self._scheduler.remove(answer.sequence)
