"""How many requests a job keeps open. The API does not report the tenant's max_streams."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from warmlane.client import WarmlaneError
from warmlane_common.errors import Reason

_RESET_SECONDS = 60  # By then the limit may be higher, or other callers may have finished.


class StreamLimit:
    """After a STREAM_LIMIT refusal, allows only as many streams as the router had accepted."""

    def __init__(self, most: int) -> None:
        self._most = self._granted = most
        self._open = 0
        self._reset_at = 0.0
        self._room = asyncio.Condition()

    @contextlib.asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        async with self._room:
            await self._room.wait_for(self._has_room)
            self._open += 1
        try:
            yield
        except WarmlaneError as error:
            if error.reason == Reason.STREAM_LIMIT:
                self._granted = max(1, self._open - 1)
                self._reset_at = time.monotonic() + _RESET_SECONDS
            raise
        finally:
            async with self._room:
                self._open -= 1
                self._room.notify_all()

    def _has_room(self) -> bool:
        return self._open < (self._granted if time.monotonic() < self._reset_at else self._most)
