"""Shares the gateway's memory and its side work among the keys that call it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

from warmlane_common.dialects.errors import HttpError
from warmlane_common.side_work import SMALL_BYTES, SideWork

Result = TypeVar("Result")

MEMORY_BYTES = 512 * 2**20


class Allowances:
    """A key may take half of the memory that the other keys leave, so it never takes the last."""

    def __init__(self) -> None:
        self.side_work = SideWork[str]()
        self._free_bytes = MEMORY_BYTES
        self._held_bytes = Counter[str]()

    @contextlib.contextmanager
    def open(self, key: str) -> Iterator["Allowance"]:
        allowance = Allowance(self, key)
        try:
            yield allowance
        finally:
            self._free_bytes += allowance.held_bytes
            self._held_bytes[key] -= allowance.held_bytes
            if not self._held_bytes[key]:
                del self._held_bytes[key]

    def take(self, key: str, size_bytes: int) -> None:
        if self._held_bytes[key] + size_bytes > self._free_bytes - size_bytes:
            message = "this key's open requests hold their share of the gateway's memory. Retry."
            raise HttpError(HTTPStatus.TOO_MANY_REQUESTS, "GATEWAY_FULL", message)
        self._held_bytes[key] += size_bytes
        self._free_bytes -= size_bytes


@dataclass
class Allowance:
    """One request's part."""

    owner: Allowances
    key: str
    held_bytes: int = 0

    def hold(self, size_bytes: int) -> None:
        """Counts memory until the request ends, or raises HttpError."""
        self.owner.take(self.key, size_bytes)
        self.held_bytes += size_bytes

    async def work(self, job: Callable[[], Result], size_bytes: int) -> Result:
        if size_bytes <= SMALL_BYTES:
            return job()
        side_work = self.owner.side_work
        return await side_work.run(self.key, job, side_work.fair_threads)
