"""Spawns a child of `up`, talks with it through its pipes, and notices if it freezes."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Set

import psutil

from warmlane_common import lifecycle
from warmlane_common.errors import UserError
from warmlane_common.lifecycle import PING

_ERROR = "error: "
_LONGEST_ERROR = 2000


@contextlib.contextmanager
def as_child() -> Iterator[None]:
    """If `up` started this process: ends it with `up`, and leaves its error for `up` to report."""
    lifecycle.exit_with_supervisor()
    try:
        yield
    except UserError as error:
        if lifecycle.SUPERVISED not in os.environ:
            raise
        lifecycle.tell_supervisor(_ERROR + json.dumps(str(error)[:_LONGEST_ERROR]))
        sys.exit(1)


class Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process
        self.error = ""  # The error message that it sent before exiting, if any.
        self.answered_pings = 0

    async def lines(self) -> AsyncIterator[str]:
        """Yields the progress that the child reports on stdout, until it exits."""
        assert self.process.stdout
        async for data in self.process.stdout:
            line = os.fsdecode(data).rstrip("\n")
            if line == lifecycle.ALIVE:
                self.answered_pings += 1
            elif line.startswith(_ERROR):
                self.error = json.loads(line.removeprefix(_ERROR))
            else:
                yield line
        await self.process.wait()

    def cause(self, name: str) -> str:
        """Why it has exited, in one line."""
        code = self.process.returncode or 0
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return self.error or f"{name} ended: {how}."

    def send(self, message: object) -> None:
        assert self.process.stdin
        if not self.process.stdin.is_closing():
            self.process.stdin.write(json.dumps(message).encode() + b"\n")

    def signal(self, number: signal.Signals) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def pin(self, cpus: Set[int]) -> None:
        """Restricts all its threads to `cpus`. It does nothing where the system cannot."""
        if sys.platform != "linux" or self.process.returncode is not None:
            return
        pinned: set[str] = set()
        with contextlib.suppress(OSError):
            # A thread that we have not reached yet may start another, with its old mask.
            while threads := set(os.listdir(f"/proc/{self.process.pid}/task")) - pinned:
                pinned |= threads
                for thread in threads:
                    with contextlib.suppress(ProcessLookupError):
                        os.sched_setaffinity(int(thread), cpus or os.sched_getaffinity(0))


@contextlib.asynccontextmanager
async def spawn(
    *arguments: str,
    module: str = "warmlane_cli",
    env: Mapping[str, str] | None = None,
    stdout: int | None = asyncio.subprocess.PIPE,
) -> AsyncIterator[Child]:
    """Runs a `warmlane` command, or another module. Leaving the scope kills it."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", module, *arguments),
        stdin=asyncio.subprocess.PIPE,
        stdout=stdout,
        env={**os.environ, **(env or {}), lifecycle.SUPERVISED: "1"},
        # Ctrl-C must reach `up` alone, which then stops its children in the right order.
        start_new_session=True,
    )
    child = Child(process)
    try:
        yield child
    finally:
        child.signal(signal.SIGKILL)
        await process.wait()


_CHECK_SECONDS = 1.0
_IDLE_CHECKS, _BUSY_CHECKS = 10, 60
_BUSY_CORES = 0.05  # The threads of gRPC and of exporters use less, beside a loop that hangs.


async def until_frozen(child: Child) -> None:
    """Returns once the child has answered no ping for many checks, or for more if it computes.

    Checks are counted, not seconds, so that children do not seem frozen after the machine slept.
    """
    while True:
        answered, cpu_seconds, checks = child.answered_pings, _cpu_seconds(child.process.pid), 0
        while child.answered_pings == answered:
            cores = (_cpu_seconds(child.process.pid) - cpu_seconds) / (checks * _CHECK_SECONDS or 1)
            if checks >= (_BUSY_CHECKS if cores > _BUSY_CORES else _IDLE_CHECKS):
                return
            child.send(PING)
            await asyncio.sleep(_CHECK_SECONDS)
            checks += 1


def _cpu_seconds(pid: int) -> float:
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return 0
    return times.user + times.system
