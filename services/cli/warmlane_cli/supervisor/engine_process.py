"""An engine under `up`."""

import os
import sys
from collections.abc import Callable

from warmlane_cli.supervisor.placement import Seat
from warmlane_cli.supervisor.restart import Supervised
from warmlane_cli.supervisor.rollout import Engine, Entry, Phase
from warmlane_common.config.schema import EngineSettings
from warmlane_common.lifecycle import Order

# An engine's first line. OpenMP counts the cores once, as it is imported, and with more threads
# than that it hardly spins at barriers. So an engine pinned any earlier could never grow.
PINNABLE = "pinnable"


class EngineProcess(Supervised):
    def __init__(
        self, entry: Entry, settings: EngineSettings, held_bytes: int, on_change: Callable[[], None]
    ) -> None:
        super().__init__(["engine"], on_change, model=entry.name)
        self.entry = entry
        self.held_bytes = held_bytes
        self.home: Seat | None = None  # Its seat when it loaded, whose nodes hold its memory.
        self._settings = settings
        self._seat: Seat | None = None
        self._pinnable_pid: int | None = None

    @property
    def state(self) -> Engine:
        if self.stopping.is_set():
            return Engine(self.entry, Phase.DRAINING)
        return Engine(self.entry, Phase.SERVING if self.started else Phase.LOADING)

    def take(self, seat: Seat) -> None:
        """It needs a seat before it runs, and may move to another at any time."""
        if seat == self._seat:
            return
        self._seat, self.home = seat, self.home or seat
        settings = self._settings.model_copy(update={"threads": seat.threads})
        self.arguments = ["engine", *settings.flags()]
        self.order(Order(threads=seat.threads))
        self._pin()

    def _on_line(self, line: str) -> None:
        if line == PINNABLE and self._child:
            self._pinnable_pid, self.home = self._child.process.pid, self._seat
            self._pin()
        super()._on_line(line)

    def _pin(self) -> None:
        child, seat = self._child, self._seat
        if sys.platform == "linux" and seat and child and child.process.pid == self._pinnable_pid:
            child.pin(seat.cpus or os.sched_getaffinity(0))
