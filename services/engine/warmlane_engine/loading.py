"""Loads an engine's weights: whole, in shards, or from a file that other engines share."""

import contextlib
from collections.abc import Collection, Set
from pathlib import Path

import structlog

from warmlane_common import machine
from warmlane_common.errors import UserError
from warmlane_engine.backend.kernels import library, memory
from warmlane_engine.backend.model import Model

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
