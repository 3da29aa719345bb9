"""Decides which engines to start and which to drain, so that they come to match a config."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from warmlane_cli.supervisor.placement import Wish
from warmlane_common.config.schema import ChatSettings, Config, LimitSettings, LoadSettings
from warmlane_common.machine import Topology


@dataclass(frozen=True)
class EngineSpec:
    """The part of a model's table that an engine cannot change without loading again."""

    name: str
    source: str
    limits: LimitSettings
    chat: ChatSettings = field(default_factory=ChatSettings)
    load: LoadSettings = field(default_factory=LoadSettings)


class Phase(Enum):
    LOADING = auto()
    SERVING = auto()  # Also while it is being restarted.
    DRAINING = auto()


@dataclass(frozen=True)
class Engine:
    spec: EngineSpec
    phase: Phase


@dataclass(frozen=True)
class Changes:
    start: list[EngineSpec]  # One for each new engine.
    drain: list[str]  # Addresses.


def wanted_engines(
    config: Config, topology: Topology, default: int | None
) -> dict[EngineSpec, int]:
    wanted = {}
    for name, model in config.models.items():
        if model.source:
            limits = LimitSettings(**model.model_dump(include=set(LimitSettings.model_fields)))
            chat = ChatSettings(**model.model_dump(include=set(ChatSettings.model_fields)))
            load = LoadSettings(**model.model_dump(include=set(LoadSettings.model_fields)))
            usual = 1 if model.sharded else default or len(topology.nodes) or 1
            wanted[EngineSpec(name, model.source, limits, chat, load)] = model.engines or usual
    return wanted


def wish_of(spec: EngineSpec, config: Config) -> Wish:
    """Unlike its spec, an engine's threads can change while it runs."""
    model = config.models.get(spec.name)
    return Wish(model.threads if model else None, spec.load.sharded)


def held_names(config: Config, routed: Collection[str], up: Collection[str]) -> set[str]:
    """The models that must stay where they run: the router sends them requests, and the config
    gives them no engine that is `up`."""
    bases = {name: model.base or name for name, model in config.models.items()}
    return {name for name in routed if bases.get(name) not in up}


def decide(
    wanted: Mapping[EngineSpec, int],
    failed: Collection[EngineSpec],
    held: Collection[str],
    engines: Mapping[str, Engine],
) -> Changes:
    """What to do now. `engines` is by address, oldest first. `failed` specs are not started."""
    live = {address: e for address, e in engines.items() if e.phase is not Phase.DRAINING}
    serving = Counter(e.spec for e in live.values() if e.phase is Phase.SERVING)
    successors = {spec.name: spec for spec in wanted}

    def is_needed(engine: Engine) -> bool:
        spec, successor = engine.spec, successors.get(engine.spec.name)
        if spec == successor:
            # Undo a rollout that failed halfway, or two versions would serve indefinitely.
            has_fallback = any(old.name == spec.name and old != spec for old in serving)
            return not (spec in failed and has_fallback)
        if engine.phase is Phase.LOADING:
            return False
        if successor is None:
            return spec.name in held
        return successor in failed or serving[successor] < wanted[successor]

    kept: Counter[EngineSpec] = Counter()
    drain = []
    for address, engine in sorted(live.items(), key=lambda item: item[1].phase is Phase.LOADING):
        is_surplus = engine.spec in wanted and kept[engine.spec] == wanted[engine.spec]
        if is_needed(engine) and not is_surplus:
            kept[engine.spec] += 1
        else:
            drain.append(address)
    missing = Counter(wanted) - kept
    return Changes([spec for spec in missing.elements() if spec not in failed], drain)
