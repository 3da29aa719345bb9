"""A `warmlane` command as a child process of `up`."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator

from warmlane_common.errors import UserError
from warmlane_common.lifecycle import SUPERVISED


class ChildFailed(Exception):
    """The child has already said why on stderr."""


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.name = name
        self.process = process

    async def read_line(self) -> str:
        """The next line of its stdout, which is how a child tells us of its progress."""
        assert self.process.stdout
        if line := await self.process.stdout.readline():
            return os.fsdecode(line).rstrip("\n")
        raise await self.failure()

    async def failure(self) -> Exception:
        code = await self.process.wait()
        if code > 0:
            return ChildFailed()
        return UserError(f"{self.name} ended: {signal.strsignal(-code) if code else 'stopped'}.")

    async def stop(self, timeout_seconds: float) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.terminate()
            try:
                await asyncio.wait_for(self.process.wait(), timeout_seconds)
            except TimeoutError:
                self.process.kill()
        await self.process.wait()


@contextlib.asynccontextmanager
async def spawn(
    *arguments: str, drain_seconds: float = 0, stdout: int | None = asyncio.subprocess.PIPE
) -> AsyncIterator[Child]:
    """Leaving the scope drains the child, and kills it if that takes too long."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "warmlane_cli", *arguments),
        stdin=asyncio.subprocess.PIPE,
        stdout=stdout,
        env=os.environ | {SUPERVISED: "1"},
        # Ctrl-C must reach `up` alone, which then stops its children in the right order.
        start_new_session=True,
    )
    child = Child(f"warmlane {arguments[0]}", process)
    try:
        yield child
    finally:
        await child.stop(drain_seconds + 5)
