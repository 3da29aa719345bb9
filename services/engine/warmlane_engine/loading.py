"""Loads an engine's weights, whole or in shards or from a shared file, and what a pass costs."""

import contextlib
from collections.abc import Callable, Collection, Set
from pathlib import Path
from typing import Any

import structlog

from warmlane_common import machine
from warmlane_common.errors import UserError
from warmlane_engine.backend.kernels import library, memory
from warmlane_engine.backend.model import Model
from warmlane_engine.models import facts
from warmlane_engine.scheduling.costs import CostModel, Terms
from warmlane_engine.scheduling.profile import Profile

log = structlog.get_logger()


class Shards:
    """One for each NUMA node, or a single one that is not pinned."""

    def __init__(self, sharded: bool, cpus: Collection[int]) -> None:
        nodes = machine.read_topology().nodes if sharded else ()
        self._nodes: list[Set[int]] = [frozenset().union(*cores) for cores in nodes]
        self.count = max(1, len(self._nodes))
        if self.count > 1 and library.active().name == library.STOCK:
            raise UserError(
                "sharded needs warmlane's own kernels, and this engine runs stock ones."
            )
        self.move_to(cpus)

    def move_to(self, cpus: Collection[int]) -> None:
        """A shard none of whose CPUs are among `cpus` takes its whole node."""
        if self.count > 1:
            memory.divide_into_shards([node & set(cpus) or node for node in self._nodes])


def load_weights(path: Path, digest: str, shared_folder: str) -> Model:
    if shared_folder and library.active().weight_types:
        with contextlib.ExitStack() as undo:
            try:
                with memory.shared_panels(Path(shared_folder), digest):
                    model = undo.enter_context(Model(path, load="weights"))
                undo.pop_all()
                return model
            except (OSError, UserError) as error:  # A full disk is no reason not to serve.
                log.warning("weights not shared", cause=str(error))
    return Model(path, load="weights")


def load_costs(
    path: Path, calibrate: Callable[[CostModel | None], CostModel], *conditions: object
) -> CostModel:
    """Gives `calibrate` its last result for this file, CPU, build of the kernels and conditions."""

    def read(fact: dict[str, Any]) -> CostModel:
        return CostModel(Terms(**fact["seconds"]), Profile(**fact["profile"]))

    kind = "-".join(map(str, ("costs", library.fingerprint(library.active()), *conditions)))
    earlier = facts.find(kind, path, read)
    if (costs := calibrate(earlier)) is not earlier:
        fact = {"seconds": costs.seconds._asdict(), "profile": costs.profile._asdict()}
        facts.keep(kind, path, fact)
    return costs
