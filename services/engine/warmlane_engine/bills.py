"""Puts a request's work outside the steps on its tenant's turn, cap and bill."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, TypeVar

from warmlane_common.side_work import SideWork

Result = TypeVar("Result")

_LARGE_BYTES = 2**15


@dataclass(eq=False)
class Bill:
    """One request's side work, which is one job at a time."""

    side_work: SideWork[tuple[str, str]]
    lane: str
    threads: Callable[[], float] = lambda: 1  # How many the lane may use now.
    charge: Callable[[float], None] = lambda seconds: None  # To the lane, from any thread.
    thread_seconds: float = 0
    _started: Future[Any] | None = None

    async def run(self, job: Callable[[], Result], size_bytes: int) -> Result:
        """A lane's large inputs queue apart, so that its small ones never wait behind them."""
        queue = self.lane, "large" if size_bytes > _LARGE_BYTES else "small"
        return await self.side_work.run(queue, job, self.threads, self._add)

    async def compile(self, job: Callable[[], Result]) -> Result:
        """For a job on a grammar. It runs a process, so it is billed by the time that it takes."""
        queue = self.lane, "grammar"
        return await self.side_work.run(queue, job, self.threads, self._add, time.monotonic)

    def start(self, thread: Executor, job: Callable[[], Result]) -> Future[Result]:
        """For a job that a step asks for. The lane's steps are paced, and so such jobs are too."""
        seconds = 0.0

        def timed() -> Result:
            nonlocal seconds
            start = time.thread_time()
            try:
                return job()
            finally:
                self.thread_seconds += (seconds := time.thread_time() - start)

        self._started = future = thread.submit(timed)
        # The charge also wakes the step loop, which must then find the job done.
        future.add_done_callback(lambda _: self.charge(seconds))
        return future

    def unfinished(self) -> "asyncio.Future[Any] | None":
        """For a request that has ended: drops a job that has not begun, or returns one that has."""
        job, self._started = self._started, None
        return asyncio.wrap_future(job) if job and not (job.cancel() or job.done()) else None

    def _add(self, seconds: float) -> None:
        self.thread_seconds += seconds
        self.charge(seconds)
