"""Pauses the warmer's work during a deletion, so that it cannot bring deleted prompts back."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any


class PausableWork:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._running: set[asyncio.Task[None]] = set()

    async def run(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `work` to its end. After each pause it starts over, and so reads its data again."""
        while True:
            async with self._lock:
                task = asyncio.create_task(work())
                self._running.add(task)
                task.add_done_callback(self._running.discard)
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
                raise
            if not task.cancelled():
                return task.result()

    @contextlib.asynccontextmanager
    async def pause(self) -> AsyncIterator[None]:
        """Cancels all work and waits for it to end. It restarts when the scope is left."""
        async with self._lock:
            for task in self._running:
                task.cancel()
            if self._running:
                await asyncio.wait(self._running)
            yield
