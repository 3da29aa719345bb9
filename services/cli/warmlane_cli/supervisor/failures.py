"""The models that could not be pulled or loaded, and when each is tried again."""

import math
from dataclasses import dataclass

from warmlane_cli.supervisor.rollout import EngineSpec

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10.0, 300.0


@dataclass
class _Failure:
    cause: str = ""
    pause_seconds: float = _FIRST_PAUSE_SECONDS / 2
    retry_at: float = -math.inf


class Failures:
    def __init__(self) -> None:
        self._by_spec: dict[EngineSpec, _Failure] = {}

    @property
    def causes(self) -> dict[EngineSpec, str]:
        """Also of those that are being tried again."""
        return {spec: failure.cause for spec, failure in self._by_spec.items()}

    def paused(self, now: float) -> set[EngineSpec]:
        return {spec for spec, failure in self._by_spec.items() if now < failure.retry_at}

    def note(self, spec: EngineSpec, cause: str, now: float) -> bool:
        """Returns False for a further engine that fails in the same attempt."""
        failure = self._by_spec.setdefault(spec, _Failure())
        if now < failure.retry_at:
            return False
        failure.pause_seconds = min(2 * failure.pause_seconds, _LONGEST_PAUSE_SECONDS)
        failure.cause, failure.retry_at = cause, now + failure.pause_seconds
        return True

    def clear(self, spec: EngineSpec) -> None:
        self._by_spec.pop(spec, None)
