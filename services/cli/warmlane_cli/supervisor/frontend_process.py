"""The router or the gateway under `up`: the services that clients connect to."""

from warmlane_cli.supervisor.restart import Supervised
from warmlane_common.lifecycle import READY


class FrontendProcess(Supervised):
    """It prints its address once it listens, and counts as up from then on."""

    address = ""
    serving = False  # A router has had an engine for every model.

    def _on_line(self, line: str) -> None:
        if line == READY:
            self.serving = True
            return
        if not self.address:  # If it was given port 0, a restart must keep the port that it got.
            self.arguments.append(f"--listen={line}")
        self.address = line
        self._mark_up()
