"""Decides when a warmer without `up` may apply its config file: once its routers all have."""

from warmlane_common.config.following import fingerprint
from warmlane_common.config.schema import Config, check_replacement
from warmlane_common.errors import UserError

_RECENT_SECONDS = 10.0  # A router reports every 2 seconds.
_NO_ROUTER_SECONDS = 60.0


class RouterConfigs:
    def __init__(self, now: float) -> None:
        self._started_at = now
        self._reports: dict[str, tuple[str, float]] = {}  # By router: its fingerprint, and when.
        self.fingerprints: set[str] = set()

    def record(self, router: str, reported: str, now: float) -> None:
        """Reports expire only when a new one arrives, so silent routers change no config."""
        recent = {key: r for key, r in self._reports.items() if now - r[1] < _RECENT_SECONDS}
        # After a silence, an empty report holds the decision until every router can have reported.
        self._reports = (recent or {"": ("", now)}) | {router: (reported, now)}
        self.fingerprints = {each for each, _ in self._reports.values()}

    def may_apply(self, old: Config, new: Config, now: float) -> bool:
        """A warmer that no router has ever reported to decides by the routers' own rule."""
        if self._reports:
            return self.fingerprints == {fingerprint(new)}
        try:
            check_replacement(old, new)
        except UserError:
            return False
        return now - self._started_at >= _NO_ROUTER_SECONDS
