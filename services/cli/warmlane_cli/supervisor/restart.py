"""Keeps a service running."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable, Mapping

import structlog

from warmlane_cli.supervisor.process import Child, spawn, until_frozen
from warmlane_common.errors import UserError
from warmlane_common.lifecycle import READY, Order

log = structlog.get_logger()

_FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 30.0
_HEALTHY_SECONDS = 60.0
_EXIT_SECONDS = 5.0  # For a service to exit once it has drained.


def restart_delay(last_delay_seconds: float, served_seconds: float) -> float:
    """Doubles while a service keeps dying, and is reset once it has served for a while."""
    if not last_delay_seconds or served_seconds >= _HEALTHY_SECONDS:
        return _FIRST_DELAY_SECONDS
    return min(2 * last_delay_seconds, _LONGEST_DELAY_SECONDS)


class Supervised:
    """A `warmlane` command that is restarted, with its orders, when it dies or freezes."""

    def __init__(
        self,
        arguments: list[str],
        on_change: Callable[[], None],
        env: Mapping[str, str] | None = None,
        essential: bool = True,
        **log_fields: str,
    ) -> None:
        self.arguments = arguments
        self.started = False  # It has been up at least once.
        self.stopping = asyncio.Event()
        self.outage = ""  # Why it is down, from its death until it is up again.
        self._name = arguments[0]
        self._on_change = on_change
        self._env = env
        self._essential = essential  # If not, a first start that fails is retried too.
        self._log = log.bind(**log_fields)
        self.standing_order = Order()  # The latest value of each key, for a restart.
        self._child: Child | None = None
        self._up_since: float | None = None

    async def run(self) -> None:
        """Returns once it has been stopped. Raises UserError if an essential one never starts."""
        delay_seconds = 0.0
        while not self.stopping.is_set():
            cause, served_seconds = await self._run_once()
            if self.stopping.is_set():
                return
            if self._essential and not self.started:
                raise UserError(cause)
            delay_seconds = restart_delay(delay_seconds, served_seconds)
            self._log.warning(f"{self._name} died", cause=cause, restart_seconds=delay_seconds)
            self.outage = cause
            self._on_change()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), delay_seconds)

    def order(self, order: Order, repeat: bool = False) -> None:
        """Sends an order. Without `repeat`, one that changes nothing is skipped."""
        if repeat or self.standing_order | order != self.standing_order:
            self.standing_order |= order
            if self._child:
                self._child.send(order)

    def stop(self, drain_seconds: float) -> None:
        """Asks it to drain, and kills it at the deadline. A second stop cannot extend that."""
        if child := self._child:
            child.signal(signal.SIGTERM if self._up_since else signal.SIGKILL)
            asyncio.get_running_loop().call_later(
                drain_seconds + _EXIT_SECONDS, child.signal, signal.SIGKILL
            )
        self.stopping.set()

    def _on_line(self, line: str) -> None:
        if line == READY:
            self._mark_up()

    def _mark_up(self) -> None:
        self.started, self.outage, self._up_since = True, "", time.monotonic()

    async def _listen(self, child: Child) -> None:
        watchdog = asyncio.create_task(self._kill_if_frozen(child))
        try:
            async for line in child.lines():
                self._on_line(line)
                self._on_change()
        finally:
            watchdog.cancel()

    async def _kill_if_frozen(self, child: Child) -> None:
        await until_frozen(child)
        child.error = f"the {self._name} was frozen, so it was killed."
        child.signal(signal.SIGKILL)

    async def _run_once(self) -> tuple[str, float]:
        """Returns why the process ended, and for how many seconds it was up."""
        try:
            async with spawn(*self.arguments, env=self._env) as child:
                if not self.stopping.is_set():
                    self._child = child
                    child.send(self.standing_order)
                    await self._listen(child)
            served_seconds = time.monotonic() - self._up_since if self._up_since else 0
            return child.cause(f"the {self._name}"), served_seconds
        except OSError as error:  # Out of memory or processes, which may pass.
            return f"cannot start the {self._name}: {error.strerror}.", 0
        finally:
            self._child = self._up_since = None
