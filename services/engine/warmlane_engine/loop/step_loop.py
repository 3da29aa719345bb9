"""The step loop. One thread runs it, and other threads reach it through its inbox."""

import asyncio
import contextlib
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from warmlane_engine.loop.answers import Answer, Entry, OpenAnswers
from warmlane_engine.loop.core_lock import CoreLock
from warmlane_engine.loop.free_cells import PERIOD_SECONDS
from warmlane_engine.loop.reports import Listener
from warmlane_engine.loop.runner import Runner
from warmlane_engine.loop.thread_governor import RunQueue, ThreadGovernor
from warmlane_engine.scheduling.fair_queue import FairQueue
from warmlane_engine.scheduling.lanes import Share

Value = TypeVar("Value")


class StepLoop:
    def __init__(self, scheduler: FairQueue, runner: Runner) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._answers = OpenAnswers(scheduler)
        self._governor = ThreadGovernor(scheduler.threads, scheduler.fewest_threads)
        self._run_queue = RunQueue()
        self._core_lock = CoreLock()
        self._running = True
        self.totals = self._answers.totals
        self.step_seconds = 0.0
        self.step_began: float | None = None
        self._note_load()

    def submit(self, answer: Answer, listener: Listener) -> None:
        entry = Entry(answer, listener)
        self._inbox.put(lambda: self._answers.add(entry))

    def cancel(self, answer: Answer, timed_out: bool = False) -> None:
        """Ends an answer before the next step, unless it has ended already."""
        self._inbox.put(lambda: self._answers.cancel(answer, timed_out))

    def set_share(self, link: int, lane: str, share: Share) -> None:
        self._inbox.put(lambda: self._scheduler.set_share(link, lane, share, time.monotonic()))

    def drop_shares(self, link: int) -> None:
        self._inbox.put(lambda: self._scheduler.drop_shares(link, time.monotonic()))

    def charge(self, lane: str, thread_seconds: float) -> None:
        """Charges a lane for side work."""
        charge = self._scheduler.charge_side_work
        self._inbox.put(lambda: charge(lane, thread_seconds, time.monotonic()))

    def set_threads(self, threads: int) -> None:
        governor = ThreadGovernor(threads, self._scheduler.fewest_threads)
        self._inbox.put(lambda: setattr(self, "_governor", governor))

    def reclaim_threads(self) -> None:
        """Forgets how crowded the cores have been."""
        self._inbox.put(self._reclaim_threads)

    def share_cores(self, lock_path: str) -> None:
        self._inbox.put(lambda: self._core_lock.use(lock_path))

    async def between_steps(self, job: Callable[[], Value]) -> Value:
        """Runs `job` on the loop's thread, and returns or raises what it does."""
        future: Future[Value] = Future()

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
            self._follow_governor()
            cores_idle = self._core_lock.all_idle(self._scheduler.busy)
            computed, self.step_began = self._runner.step(self._answers, cores_idle), None
            if computed:
                self._note_step(time.monotonic() - start)
            else:
                self._wait_for_work()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()

    def _follow_governor(self) -> None:
        if (threads := self._governor.threads) != self._scheduler.threads:
            self._runner.set_threads(threads)
            self._scheduler.threads = threads

    def _reclaim_threads(self) -> None:
        self._governor.start_over()
        self._run_queue = RunQueue()

    def _note_step(self, seconds: float) -> None:
        self.step_seconds += seconds
        if cores := self._run_queue.cores(seconds):
            self._governor.observe(cores, time.monotonic())
            self._note_load()

    def _note_load(self) -> None:
        """Replaces each value whole, so that any thread may read them."""
        self.load, self.links_by_lane = self._scheduler.load(), self._scheduler.links_by_lane()
        self.busy_weights = self._scheduler.busy_weights()

    def _wait_for_work(self) -> None:
        self._note_load()
        wake_at = self._scheduler.wake_at(now := time.monotonic())
        timeout = PERIOD_SECONDS if wake_at is None else min(max(0, wake_at - now), PERIOD_SECONDS)
        with contextlib.suppress(queue.Empty):
            self._inbox.get(timeout=timeout)()
