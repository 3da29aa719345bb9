"""The router or the gateway under `up`: the services that clients connect to."""

from collections.abc import Callable, Collection

from warmlane_cli.supervisor.restart import Supervised
from warmlane_common.lifecycle import READY, ROUTED, USED


class FrontendProcess(Supervised):
    """It prints its address once it listens, and counts as up from then on."""

    address = ""
    serving = False  # A router has had an engine for every model that works.
    routed: Collection[str] = ()  # The models to which a router's names lead.
    on_use: Callable[[str], None] | None = None  # Takes the name of a model that a router needs.

    def _on_line(self, line: str) -> None:
        if line == READY:
            self.serving = True
            return
        if line.startswith(ROUTED):
            self.routed = line.split()[1:]
            return
        if self.on_use and line.startswith(USED):
            self.on_use(line.removeprefix(USED))
            return
        if not self.address:  # If it was given port 0, a restart must keep the port that it got.
            self.arguments.append(f"--listen={line}")
        self.address = line
        self._mark_up()
