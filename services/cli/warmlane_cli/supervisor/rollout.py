"""Decides which engines to start and which to drain, so that they come to match a config."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from warmlane_common.config.schema import Config, LimitSettings
from warmlane_common.machine import Topology


@dataclass(frozen=True)
class Entry:
    """The part of a model's table that an engine cannot change without loading again."""

    name: str
    source: str
    limits: LimitSettings


class Phase(Enum):
    LOADING = auto()
    SERVING = auto()  # Also while it is being restarted.
    DRAINING = auto()


@dataclass(frozen=True)
class Engine:
    entry: Entry
    phase: Phase


@dataclass(frozen=True)
class Changes:
    start: list[Entry]  # One for each new engine.
    drain: list[str]  # Addresses.


def wanted_engines(config: Config, topology: Topology, default: int | None) -> dict[Entry, int]:
    wanted = {}
    for name, model in config.models.items():
        limits = LimitSettings(**model.model_dump(include=set(LimitSettings.model_fields)))
        count = model.engines or default or len(topology.nodes) or 1
        wanted[Entry(name, model.source, limits)] = count
    return wanted


def decide(
    wanted: Mapping[Entry, int], failed: Collection[Entry], engines: Mapping[str, Engine]
) -> Changes:
    """What to do now. `engines` is by address, oldest first. `failed` entries are not retried."""
    live = {address: e for address, e in engines.items() if e.phase is not Phase.DRAINING}
    serving = Counter(e.entry for e in live.values() if e.phase is Phase.SERVING)
    successors = {entry.name: entry for entry in wanted}
    all_models_up = successors.keys() <= {entry.name for entry in serving}

    def is_needed(engine: Engine) -> bool:
        entry, successor = engine.entry, successors.get(engine.entry.name)
        if entry == successor:
            # Half of a rollout would leave two versions of a model serving for good.
            has_fallback = any(old.name == entry.name and old != entry for old in serving)
            return not (entry in failed and has_fallback)
        if engine.phase is Phase.LOADING:
            return False
        if successor is None:  # It may have been renamed, and going back should be instant.
            return not all_models_up
        return successor in failed or serving[successor] < wanted[successor]

    kept: Counter[Entry] = Counter()
    drain = []
    for address, engine in sorted(live.items(), key=lambda item: item[1].phase is Phase.LOADING):
        is_surplus = engine.entry in wanted and kept[engine.entry] == wanted[engine.entry]
        if is_needed(engine) and not is_surplus:
            kept[engine.entry] += 1
        else:
            drain.append(address)
    missing = Counter(wanted) - kept
    return Changes([entry for entry in missing.elements() if entry not in failed], drain)
