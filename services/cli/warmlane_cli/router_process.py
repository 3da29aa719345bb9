"""The router under `up`."""

import base64
import dataclasses
import json
import os
import pickle
import signal
from collections.abc import Callable

from warmlane_cli.children import Child
from warmlane_cli.supervision import Supervised
from warmlane_common.config import Config
from warmlane_common.config_file import ConfigSource
from warmlane_common.keys import ADMIN_VARIABLE
from warmlane_common.lifecycle import READY


class RouterProcess(Supervised):
    """Starts from the last config that `up` accepted, since the file may have gone bad since."""

    def __init__(
        self, source: ConfigSource, config: Config, admin_key: str, on_change: Callable[[], None]
    ) -> None:
        env = {ADMIN_VARIABLE: os.environ.get(ADMIN_VARIABLE) or admin_key}
        super().__init__(["router", "--inherit-config", *source.flags()], on_change, env)
        self.address = ""
        self.serving = False  # Every model has had an engine.
        self._config = config

    def accept(self, config: Config) -> None:
        self._config = config

    def reload(self) -> None:
        if self._child and self._up_since:  # One that is starting reads the file anyway.
            self._child.signal(signal.SIGHUP)

    def _introduce(self, child: Child) -> None:
        # Port 0 means any port only the first time. After that, callers know where to find us.
        config = self._config.model_copy(update={"listen": self.address or self._config.listen})
        child.send(base64.b64encode(pickle.dumps(config)).decode())
        super()._introduce(child)

    def _hear(self, line: str) -> None:
        if line == READY:
            self.serving = True
            return
        if not self.address and line != self._config.listen:
            self.arguments.append(f"--listen={line}")
        self.address = line
        self._mark_up()


@dataclasses.dataclass(frozen=True)
class _InheritedSource(ConfigSource):
    inherited: list[Config] = dataclasses.field(default_factory=list, repr=False)

    def load(self) -> Config:
        return self.inherited.pop() if self.inherited else super().load()


def inherit(source: ConfigSource) -> ConfigSource:
    """In the router: a source whose first config is the one that `up` has written to stdin."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the router watches its file.
    with open(0, "rb", buffering=0, closefd=False) as stdin:  # A buffer would swallow orders.
        line = stdin.readline()
    if not line.endswith(b"\n"):  # `up` has been killed.
        raise SystemExit(1)
    config = pickle.loads(base64.b64decode(json.loads(line)))
    return _InheritedSource(**vars(source), inherited=[config])
