"""A token bucket and a rate meter. `now` is in seconds, on any clock that only goes forward."""

import math

_AVERAGE_SECONDS = 5.0


class Bucket:
    """A limit per minute, all of which may be spent at once.

    It records what is spent, so a change of limit forgives nothing.
    """

    def __init__(self) -> None:
        self._per_minute: int | None = None
        self._spent = 0.0
        self._at = 0.0

    def set_limit(self, per_minute: int | None, now: float) -> None:
        self._spent, self._at = self.spent(now), now
        self._per_minute = per_minute

    def spent(self, now: float) -> float:
        if not self._per_minute:
            return 0.0
        return max(0.0, self._spent - (now - self._at) * self._per_minute / 60)

    def wait_seconds(self, amount: int, now: float) -> float:
        """The time until `amount` fits. More than a minute's worth needs a full bucket."""
        if not (limit := self._per_minute):
            return 0.0
        return max(0.0, self.spent(now) + min(amount, limit) - limit) * 60 / limit

    def take(self, amount: int, now: float) -> None:
        """Never refuses, so it can leave a debt. A negative amount gives back."""
        self._spent, self._at = max(0.0, self.spent(now) + amount), now


class Meter:
    """A total, and its recent growth per second."""

    def __init__(self) -> None:
        self.total = 0.0
        self._rate = 0.0
        self._at = 0.0

    def rate(self, now: float) -> float:
        return self._rate * math.exp((self._at - now) / _AVERAGE_SECONDS)

    def add(self, amount: float, now: float) -> None:
        self.total += amount
        self._rate, self._at = self.rate(now) + amount / _AVERAGE_SECONDS, now
