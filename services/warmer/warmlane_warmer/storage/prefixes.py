"""What is known of a hot prefix, and when a real request last used it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

HALF_LIFE_SECONDS = 600.0  # As engines count heat.


class Key(NamedTuple):
    """Identifies a prefix by its text, so that it survives a change of the model's source."""

    tenant: str
    model: str
    request: bytes  # A serialized GenerateRequest.


class Use(NamedTuple):
    key: Key
    tokens: int
    heat: float  # At `at`.
    at: float  # Unix time.


@dataclass(frozen=True)
class Prefix:
    id: str  # Random: a hash would let its reader confirm a guess at the text.
    key: Key = field(repr=False)
    tokens: int
    heat: float  # At `used_at`.
    used_at: float

    def heat_at(self, now: float) -> float:
        return decayed(self.heat, now - self.used_at)

    @property
    def rank(self) -> float:
        """Orders prefixes as their heat does at any moment, even after it has decayed to 0.0."""
        return math.log2(self.heat) + self.used_at / HALF_LIFE_SECONDS

    def after(self, use: Use) -> "Prefix":
        at = max(use.at, self.used_at)
        # Not a sum: an engine's heat already counts the uses that it has reported before.
        heat = max(self.heat_at(at), decayed(use.heat, at - use.at))
        return Prefix(self.id, self.key, use.tokens, heat, at)


def decayed(heat: float, seconds: float) -> float:
    return heat * math.exp2(-max(seconds, 0) / HALF_LIFE_SECONDS)


class UseMeter:
    """An engine lists a prefix for as long as it is cached. Only a rise in its heat is a use."""

    def __init__(self) -> None:
        self._heats: Mapping[Key, float] = {}
        self._read_at = 0.0

    def read(self, heats: Mapping[Key, float], now: float) -> dict[Key, float]:
        """The prefixes used since the last reading, each with the latest possible time of use."""
        used = {}
        for key, heat in heats.items():
            if key in self._heats:
                # The margin allows for the latency of the RPC.
                if heat > decayed(self._heats[key], now - self._read_at) * 1.001 + 0.01:
                    used[key] = now
            elif heat > 0:  # A use leaves a heat of 1 or more, so less than that tells its age.
                used[key] = now + HALF_LIFE_SECONDS * math.log2(min(heat, 1))
        self._heats, self._read_at = heats, now
        return used
