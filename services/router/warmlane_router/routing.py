"""Which of a model's engines gets a request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

Engine = TypeVar("Engine")


@dataclass(frozen=True)
class Occupancy:
    threads: int
    sequences: int  # Of all tenants and all routers.
    own_sequences: int  # Of the tenant that asks.


def choose(engines: Mapping[Engine, Occupancy]) -> Engine:
    """Spreads each tenant evenly, as its budget is, and then prefers the least busy engine."""

    def crowding(engine: Engine) -> tuple[float, float]:
        seen = engines[engine]
        return seen.own_sequences / seen.threads, (seen.sequences + 1) / seen.threads

    return min(engines, key=crowding)
