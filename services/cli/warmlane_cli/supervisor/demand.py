"""Decides which of the models that have `idle_unload` are loaded."""

import math
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

import structlog

log = structlog.get_logger()

# A router reports each second which models have requests.
IN_USE_SECONDS = 2.0


class Candidate(NamedTuple):
    name: str
    size_bytes: int  # Of all its engines.
    idle_seconds: float  # Since its last use.
    unload_seconds: float
    is_loaded: bool  # Or it is new to the config, and so is loaded if there is room.

    @property
    def is_in_use(self) -> bool:
        return self.idle_seconds <= IN_USE_SECONDS


def choose(candidates: Iterable[Candidate], room_bytes: int) -> set[str]:
    """A model in use is never unloaded. Idle ones make room, the one used longest ago first."""
    recent = sorted(candidates, key=lambda candidate: candidate.idle_seconds)
    busy = [c for c in recent if c.is_loaded and c.is_in_use]
    # Larger ones first, or small ones that come and go would keep them out.
    waiting = sorted(
        (c for c in recent if c.is_in_use and c not in busy), key=lambda c: -c.size_bytes
    )
    idle = [c for c in recent if c.is_loaded and not c.is_in_use]
    chosen = {c.name for c in busy}
    room_bytes -= sum(c.size_bytes for c in busy)
    for candidate in (
        *waiting,
        *(c for c in idle if c.idle_seconds < c.unload_seconds + IN_USE_SECONDS),
    ):
        if candidate.size_bytes <= room_bytes:
            chosen.add(candidate.name)
            room_bytes -= candidate.size_bytes
    return chosen


class Demand:
    """The models that load on demand, when each was last used, and which should be loaded."""

    def __init__(self) -> None:
        self.loaded: set[str] = set()
        # Requests may wait for these. A new or failed model must load first, if it has room to.
        self.offered: set[str] = set()
        self.crowded_out: list[str] = []  # They have requests, but no room.
        self._unload_seconds: Mapping[str, float] = {}
        self._used_at: dict[str, float] = {}

    def __contains__(self, model: str) -> bool:
        return model in self._unload_seconds

    @property
    def unloaded(self) -> set[str]:
        return self._unload_seconds.keys() - self.loaded

    def configure(self, unload_seconds: Mapping[str, float]) -> None:
        new = unload_seconds.keys() - self._unload_seconds.keys()
        self._unload_seconds, self.loaded = unload_seconds, self.loaded & set(unload_seconds) | new
        self.offered &= set(unload_seconds)

    def note_use(self, model: str, now: float) -> None:
        self._used_at[model] = now

    def note_loading(self, model: str, now: float) -> None:
        """Its idle time begins once it has loaded. Loading gives no claim to room, as use does."""
        self._used_at[model] = max(self._used_at.get(model, -math.inf), now - IN_USE_SECONDS - 0.01)

    def note_failure(self, model: str) -> None:
        if model in self:
            self.offered.discard(model)
            self.loaded.add(model)

    def review(
        self, sizes_bytes: Mapping[str, int], room_bytes: int, serving: Set[str], now: float
    ) -> None:
        """A model whose size is not known stays as it is."""
        for model in sizes_bytes.keys() - self.offered:
            self.note_loading(model, now)
        candidates = [
            Candidate(m, size, now - self._used_at[m], self._unload_seconds[m], m in self.loaded)
            for m, size in sizes_bytes.items()
        ]
        chosen = choose(candidates, room_bytes) | (self.loaded - sizes_bytes.keys())
        for model in self.loaded - chosen:
            log.info("model unloaded", model=model)
        self.loaded = chosen
        self.offered |= {model for model in sizes_bytes if model in serving or model not in chosen}
        self.crowded_out = [c.name for c in candidates if c.is_in_use and c.name not in chosen]
