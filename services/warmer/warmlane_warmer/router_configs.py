"""Decides when a warmer without `up` may apply its config file: once its routers all have."""

from warmlane_common.config.following import fingerprint
from warmlane_common.config.schema import Config, check_replacement
from warmlane_common.errors import UserError

_RECENT_SECONDS = 10.0  # A router reports every 2 seconds.
_NO_ROUTER_SECONDS = 60.0
_NOT_HEARD_YET = ""  # Stands for the routers that have not had time to report.


class RouterConfigs:
    def __init__(self, now: float) -> None:
        self._started_at = now
        self._reported_at: dict[str, float] = {}  # By fingerprint.

    def record(self, reported: str, now: float) -> None:
        """Only a report expires others, so losing contact with every router accepts nothing."""
        recent = {key: at for key, at in self._reported_at.items() if now - at < _RECENT_SECONDS}
        self._reported_at = (recent or {_NOT_HEARD_YET: now}) | {reported: now}

    def differ_from(self, config: Config) -> bool:
        return bool(self._reported_at.keys() - {_NOT_HEARD_YET, fingerprint(config)})

    def accept(self, old: Config, new: Config, now: float) -> bool:
        """A warmer that no router has ever reported to decides by the routers' own rule."""
        if self._reported_at:
            return self._reported_at.keys() == {fingerprint(new)}
        try:
            check_replacement(old, new)
        except UserError:
            return False
        return now - self._started_at >= _NO_ROUTER_SECONDS
