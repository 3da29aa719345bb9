"""Whether the engine is warming, serving or draining, and which peers are connected to it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal

import structlog

log = structlog.get_logger()

_LOCAL_WARMER_SECONDS = 5.0  # Long enough for one that is starting or restarting to connect.
_REMOTE_WARMER_SECONDS = 40.0  # It may find us through DNS, which clusters cache for 30 s.


class Readiness:
    def __init__(self, warming: bool) -> None:
        self.warming = warming
        self.draining = False
        self.peers: Counter[str] = Counter()
        self._edition = 0  # Of the adapters that the engine serves.
        self._changed = asyncio.Event()

    @contextlib.contextmanager
    def connected(self, peer: Literal["router", "warmer"]) -> Iterator[None]:
        self.peers[peer] += 1
        self._announce()
        try:
            yield
        finally:
            self.peers[peer] -= 1
            self._announce()

    def open(self) -> None:
        self.warming = False
        self._announce()

    def note_new_adapters(self) -> None:
        self._edition += 1
        self._announce()

    async def open_by(self, timeout_seconds: float, on_tcp: bool) -> None:
        """Waits for the warmer to open the engine, and opens it cold if none does in time."""
        deadline = time.monotonic() + timeout_seconds
        while self.warming and (left := deadline - time.monotonic()) > 0:
            grace = min(left, _REMOTE_WARMER_SECONDS if on_tcp else _LOCAL_WARMER_SECONDS)
            if self.peers["warmer"]:
                await self.until(lambda: not self.warming or not self.peers["warmer"], left)
            elif not await self.until(lambda: self.peers["warmer"] > 0, grace):
                break
        if self.warming:
            cause = "warming timed out" if self.peers["warmer"] else "no warmer answers"
            log.warning("engine opens cold", cause=cause)
            self.open()

    async def drain(self, timeout_seconds: float) -> None:
        """Routers hang up once their sequences have ended, and the warmer once it has saved."""
        self.draining = True
        self._announce()
        await self.until(lambda: not self.peers.total(), timeout_seconds)

    async def phases(self, repeat_seconds: float | None = None) -> AsyncIterator[tuple[bool, bool]]:
        """Yields `warming` and `draining` now, on any change, and every `repeat_seconds`."""

        def has_changed() -> bool:
            return (self.warming, self.draining, self._edition) != told

        while True:
            told = self.warming, self.draining, self._edition
            yield told[:2]
            await self.until(has_changed, repeat_seconds)

    async def until(self, holds: Callable[[], bool], timeout_seconds: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while not holds():
                    await self._changed.wait()
        return holds()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
