"""The router under `up`."""

import os
from collections.abc import Callable

from warmlane_cli.configured_process import ConfiguredProcess
from warmlane_common.config import Config
from warmlane_common.config_file import ConfigSource
from warmlane_common.keys import ADMIN_VARIABLE
from warmlane_common.lifecycle import READY


class RouterProcess(ConfiguredProcess):
    def __init__(
        self,
        source: ConfigSource,
        config: Config,
        admin_key: str,
        warmer_address: str,
        on_change: Callable[[], None],
    ) -> None:
        env = {ADMIN_VARIABLE: os.environ.get(ADMIN_VARIABLE) or admin_key}
        arguments = ["router", *source.flags(), f"--warmer={warmer_address}"]
        super().__init__(arguments, config, on_change, env)
        self.address = ""
        self.serving = False  # Every model has had an engine.

    def _first_config(self) -> Config:
        # Port 0 means any port only the first time. After that, callers know where to find us.
        return self._config.model_copy(update={"listen": self.address or self._config.listen})

    def _hear(self, line: str) -> None:
        if line == READY:
            self.serving = True
            return
        if not self.address and line != self._config.listen:
            self.arguments.append(f"--listen={line}")
        self.address = line
        self._mark_up()
