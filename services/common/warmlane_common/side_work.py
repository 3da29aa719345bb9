"""Runs work whose size a caller chooses on threads, so that it holds up no event loop."""

import asyncio
import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Queue = TypeVar("Queue", bound=Hashable)
Result = TypeVar("Result")

# Work on fewer bytes takes a few milliseconds at most, and usually less than a change of thread.
SMALL_BYTES = 4096
_MOST_THREADS = 64  # Started only as needed.
# While a job runs, other threads wait this long for the interpreter after each native call.
_SWITCH_SECONDS = 0.0005
_REVIEW_SECONDS = 0.25  # A queue that rests notices this soon that its budget has changed.


class SideWork(Generic[Queue]):
    """Each queue runs one job at a time, in order. No queue waits for another."""

    def __init__(self) -> None:
        self.queues = weakref.WeakValueDictionary[Queue, asyncio.Lock]()  # The busy ones.
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "side")
        self._running = 0
        self._usual_switch_seconds = sys.getswitchinterval()

    def fair_threads(self) -> float:
        """An equal part of half of the interpreter. The other half stays with the event loop."""
        return 0.5 / max(1, len(self.queues))

    async def run(
        self,
        queue: Queue,
        job: Callable[[], Result],
        threads: Callable[[], float],
        bill: Callable[[float], object] = lambda seconds: None,
        clock: Callable[[], float] = time.thread_time,
    ) -> Result:
        """After the job, its queue rests for long enough to have used only `threads()`.

        A thread cannot be stopped. So a job that has begun is awaited and billed even on a cancel.
        """
        loop, seconds = asyncio.get_running_loop(), 0.0

        def timed() -> Result:
            nonlocal seconds
            start = clock()
            try:
                return job()
            finally:
                seconds = clock() - start

        await (lock := self.queues.setdefault(queue, asyncio.Lock())).acquire()
        self._count_running(+1)
        outcome = loop.run_in_executor(self._threads, timed)
        try:
            await asyncio.wait([outcome])
        finally:
            while not outcome.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([outcome])
            self._count_running(-1)
            outcome.exception()  # After a cancel, asyncio would log it as never retrieved.
            _rest(lock, loop.time() - seconds, seconds, threads)
            bill(seconds)
        return outcome.result()

    def close(self) -> None:
        self._threads.shutdown()

    def _count_running(self, change: int) -> None:
        self._running += change
        sys.setswitchinterval(_SWITCH_SECONDS if self._running else self._usual_switch_seconds)


def _rest(lock: asyncio.Lock, began: float, seconds: float, threads: Callable[[], float]) -> None:
    loop = asyncio.get_running_loop()
    if (left_seconds := began + seconds / threads() - loop.time()) > 0:
        loop.call_later(min(left_seconds, _REVIEW_SECONDS), _rest, lock, began, seconds, threads)
    else:
        lock.release()
