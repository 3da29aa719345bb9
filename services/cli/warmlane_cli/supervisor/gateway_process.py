"""The gateway under `up`."""

import signal
from collections.abc import Callable

from warmlane_cli.supervisor.configured_process import ConfiguredProcess
from warmlane_common.config.schema import Config


class GatewayProcess(ConfiguredProcess):
    def __init__(
        self, listen: str, router_address: str, config: Config, on_change: Callable[[], None]
    ) -> None:
        arguments = ["gateway", f"--listen={listen}", f"--router={router_address}"]
        super().__init__(arguments, config, on_change)
        self.address = listen

    def accept(self, config: Config) -> None:
        """It reads its config only as it starts, so this is how it hears of allow_anonymous."""
        changed = config.allow_anonymous != self._config.allow_anonymous
        super().accept(config)
        if changed and not config.tenants and self._child:
            self._child.signal(signal.SIGTERM)

    def _hear(self, line: str) -> None:
        # Port 0 means any port only the first time.
        self.address, self.arguments[1] = line, f"--listen={line}"
        self._mark_up()
