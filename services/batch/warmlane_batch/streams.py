"""How many requests a job keeps open. The API does not tell a tenant's max_streams."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from warmlane.client import WarmlaneError
from warmlane_common.errors import Reason

Result = TypeVar("Result")

_OUR_PART = 0.75  # Of the streams that we could get. The rest is for interactive callers.
_SETTLE_SECONDS = 0.1  # For the other refusals of one burst to arrive.
_WIDEN_SECONDS = 300  # The limit may have been raised, or others may have left.


class Streams:
    """A refusal shows how many there are. The job then hangs up on its newest requests."""

    def __init__(self, most: int) -> None:
        self._most = self._limit = most
        self._open: list[asyncio.Task[Any]] = []  # Oldest first.
        self._queue = asyncio.Lock()
        self._room = asyncio.Event()
        self._timers: list[asyncio.TimerHandle] = []

    async def run(self, call: Callable[[], Coroutine[None, None, Result]]) -> Result:
        """Makes the call when there is room, and again if we hung up on it."""
        while True:
            async with self._queue:
                while len(self._open) >= self._limit:
                    self._room.clear()
                    await self._room.wait()
                self._open.append(task := asyncio.create_task(call()))
            try:
                return await task
            except asyncio.CancelledError:
                if (caller := asyncio.current_task()) and caller.cancelling():
                    raise
            except WarmlaneError as error:
                if error.reason == Reason.STREAM_LIMIT:
                    self._narrow(granted=len(self._open) - 1)
                raise
            finally:
                self._open.remove(task)
                self._room.set()

    def _narrow(self, granted: int) -> None:
        self._limit = max(1, int(_OUR_PART * granted))
        for timer in self._timers:
            timer.cancel()
        later = asyncio.get_running_loop().call_later
        self._timers = [later(_SETTLE_SECONDS, self._shed), later(_WIDEN_SECONDS, self._widen)]

    def _shed(self) -> None:
        for task in self._open[self._limit :]:
            task.cancel()

    def _widen(self) -> None:
        self._limit = self._most
        self._room.set()
