"""A service under `up` that follows the config file."""

import base64
import dataclasses
import json
import pickle
import signal
from collections.abc import Callable, Mapping

from warmlane_cli.supervisor.process import Child
from warmlane_cli.supervisor.restart import Supervised
from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import Config


class ConfiguredProcess(Supervised):
    """Starts from the last config that `up` accepted, since the file may have gone bad since."""

    def __init__(
        self,
        arguments: list[str],
        config: Config,
        on_change: Callable[[], None],
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__([*arguments, "--inherit-config"], on_change, env)
        self._config = config

    def accept(self, config: Config) -> None:
        self._config = config

    def reload(self) -> None:
        if self._child and self._up_since:  # One that is starting reads the file anyway.
            self._child.signal(signal.SIGHUP)

    def _inheritance(self) -> list[Config]:
        """Ends with the config that is in force."""
        return [self._config]

    def _introduce(self, child: Child) -> None:
        child.send(base64.b64encode(pickle.dumps(self._inheritance())).decode())
        super()._introduce(child)


@dataclasses.dataclass(frozen=True)
class _InheritedSource(ConfigSource):
    inherited: list[Config] = dataclasses.field(default_factory=list, repr=False)

    def load(self) -> Config:
        return self.inherited.pop() if self.inherited else super().load()


def inherit(source: ConfigSource) -> tuple[ConfigSource, list[Config]]:
    """In the service: a source that begins with `up`'s newest config, and the earlier ones."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until it watches its file.
    with open(0, "rb", buffering=0, closefd=False) as stdin:  # A buffer would swallow orders.
        line = stdin.readline()
    if not line.endswith(b"\n"):  # `up` has been killed.
        raise SystemExit(1)
    *earlier, config = pickle.loads(base64.b64decode(json.loads(line)))
    return _InheritedSource(**vars(source), inherited=[config]), earlier
