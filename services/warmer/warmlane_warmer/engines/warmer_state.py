"""What the parts of a warmer share."""

import asyncio
from dataclasses import dataclass, field

import structlog

from warmlane_common.config.schema import Config
from warmlane_warmer.engines.connection import Connection
from warmlane_warmer.pausable_work import PausableWork
from warmlane_warmer.router_configs import RouterConfigs
from warmlane_warmer.storage.snapshot_file import layout_tag
from warmlane_warmer.storage.store import Store

log = structlog.get_logger()


@dataclass
class WarmerState:
    config: Config
    config_accepted: bool  # Until `up` or the routers accept it, the store is only read.
    store: Store
    routers: RouterConfigs
    connections: dict[str, Connection] = field(default_factory=dict)  # By address and adapter.
    loading: set[str] = field(default_factory=set)  # Addresses that have never answered.
    work: PausableWork = field(default_factory=PausableWork)
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)
    save_again_at: float = 0.0
    problems: dict[str, list[str]] = field(default_factory=dict)  # By subject.
    shadowed_requests: int = 0

    def engines_of(self, models: set[str]) -> list[Connection]:
        return [engine for engine in self.connections.values() if engine.model in models]

    def useful_layout_tags(self) -> set[str]:
        """Those of the engines, and of the snapshots of models that have no engine for now."""
        engines, prefixes = self.connections.values(), self.store.prefixes
        unloaded = self.config.models.keys() - {engine.model for engine in engines}
        ids = {prefix.id for (_, model, _), prefix in prefixes.items() if model in unloaded}
        stored = {each.layout_tag for each in self.store.snapshots if each.prefix_id in ids}
        return stored | {layout_tag(engine.status.layout) for engine in engines}

    async def clear_engines(self, tenant: str) -> None:
        """Removes a tenant's prefixes from every engine, ignoring engines that fail."""
        forgets = [engine.forget(tenant) for engine in self.connections.values()]
        await asyncio.gather(*forgets, return_exceptions=True)

    def report(self, subject: str, problems: list[str]) -> None:
        """Replaces the problems of `subject`, and logs the new ones."""
        for problem in problems:
            if problem not in self.problems.get(subject, []):
                log.warning("warming problem", problem=problem)
        self.problems[subject] = problems
