"""The router under `up`."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from warmlane_cli.supervisor.configured_process import ConfiguredProcess
from warmlane_cli.supervisor.state_folder import ROUTER_SOCKET
from warmlane_common.config.keys import ADMIN_VARIABLE
from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import Config
from warmlane_common.lifecycle import READY


def seen_from_here(address: str) -> str:
    return address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")


class RouterProcess(ConfiguredProcess):
    def __init__(
        self,
        source: ConfigSource,
        config: Config,
        admin_key: str,
        warmer_address: str,
        sockets: Path,
        on_change: Callable[[], None],
    ) -> None:
        env = {ADMIN_VARIABLE: os.environ.get(ADMIN_VARIABLE) or admin_key}
        # For `up`'s own callers: it needs no TLS, and is known before the router listens.
        self.socket_address = f"unix:{sockets / ROUTER_SOCKET}"
        arguments = ["router", *source.flags(), f"--warmer={warmer_address}"]
        arguments.append(f"--local-listen={self.socket_address}")
        super().__init__(arguments, config, on_change, env)
        self.address = ""
        self.serving = False  # Every model has had an engine.
        self._listening = asyncio.Event()
        self._earlier: list[Config] = []  # From the last config whose models all served.

    def accept(self, config: Config) -> None:
        if config != self._config:
            self._earlier.append(self._config)
        super().accept(config)

    def finish_switch(self) -> None:
        """Every model serves, so a restarted router needs no route from an earlier config."""
        self._earlier.clear()

    async def local_address(self) -> str:
        """Where this machine can call it, once it listens."""
        await self._listening.wait()
        return seen_from_here(self.address)

    def _inheritance(self) -> list[Config]:
        # Port 0 means any port only the first time. After that, callers know where to find us.
        bound = {"listen": self.address or self._config.listen}
        return [config.model_copy(update=bound) for config in (*self._earlier, self._config)]

    def _hear(self, line: str) -> None:
        if line == READY:
            self.serving = True
            return
        if not self.address and line != self._config.listen:
            self.arguments.append(f"--listen={line}")
        self.address = line
        self._listening.set()
        self._mark_up()
