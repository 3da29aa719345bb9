"""The warmer under `up`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from warmlane_cli.supervisor.configured_process import ConfiguredProcess
from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import Config


class WarmerProcess(ConfiguredProcess):
    essential = False

    def __init__(
        self,
        source: ConfigSource,
        config: Config,
        state_dir: Path,
        sockets: Path,
        on_change: Callable[[], None],
    ) -> None:
        self.address = f"unix:{sockets}/warmer.sock"
        source = dataclasses.replace(source, listen=self.address, allow_anonymous=False)
        super().__init__(["warmer", *source.flags(), f"--state-dir={state_dir}"], config, on_change)
