"""An engine under `up`."""

import hashlib
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from warmlane_cli.supervisor.model_files import ModelFile
from warmlane_cli.supervisor.placement import Placement
from warmlane_cli.supervisor.process import Child
from warmlane_cli.supervisor.restart import Supervised
from warmlane_cli.supervisor.rollout import Engine, EngineSpec, Phase
from warmlane_common.config.schema import Config, EngineSettings
from warmlane_common.lifecycle import PINNABLE, Order
from warmlane_engine.limits import engine_bytes, resolve_limits

# `up` enforces each drain's deadline itself, since that can change after an engine has started.
_UNLIMITED_SECONDS = 1e9


class Folders(NamedTuple):
    sockets: Path
    weights: Path


class EngineProcess(Supervised):
    def __init__(
        self,
        spec: EngineSpec,
        file: ModelFile,
        part_bytes: int,
        address: str,
        config: Config,
        on_change: Callable[[], None],
    ) -> None:
        """Raises UserError if it cannot work within `part_bytes`."""
        super().__init__(["engine"], on_change, model=spec.name)
        self.spec = spec
        self.address = address
        self.held_bytes = engine_bytes(
            file.shape, resolve_limits(spec.limits, file.shape, part_bytes)
        )
        self.home: Placement | None = None  # Where it loaded, and so where its memory is.
        self.shared_weights: Path | None = None  # Set it before `move_to`.
        self.weights_folder: Path | None = None  # Within that: one for each model and node.
        self._settings = EngineSettings.model_construct(
            name=spec.name,
            model=file.path,
            listen=address,
            memory_budget=part_bytes,
            drain_timeout=_UNLIMITED_SECONDS,
            warming_timeout=config.warming.timeout,
            **spec.limits.model_dump(),
            **spec.chat.model_dump(),
            **spec.load.model_dump(exclude={"draft"}),
            draft=file.draft_path,
        )
        self._placement: Placement | None = None
        self._pinnable: Child | None = None
        self.order({"adapters": config.adapters_of(spec.name)})

    @property
    def state(self) -> Engine:
        if self.stopping.is_set():
            return Engine(self.spec, Phase.DRAINING)
        return Engine(self.spec, Phase.SERVING if self.started else Phase.LOADING)

    def serve_adapters(self, paths: dict[str, str], held: Collection[str], reread: bool) -> None:
        """It also keeps those of its present adapters that are `held`."""
        present = self.standing_order["adapters"]
        kept = {name: path for name, path in present.items() if name in held}
        self.order({"adapters": kept | paths}, repeat=reread)

    def move_to(self, placement: Placement) -> None:
        """Call it before `run`, and again whenever the cores are divided anew."""
        if placement == self._placement:
            return
        if self.shared_weights and not self._placement:
            model = hashlib.sha256(os.fsencode(self._settings.model)).hexdigest()[:16]
            self.weights_folder = self.shared_weights / f"{model}-{min(placement.nodes, default=0)}"
            self.order({"weights_folder": str(self.weights_folder)})
        self._placement, self.home = placement, self.home or placement
        settings = self._settings.model_copy(update={"threads": placement.threads})
        self.arguments = ["engine", *settings.flags()]
        self.order(Order(threads=placement.threads, cpus=sorted(placement.cpus)))
        self._pin()

    def _on_line(self, line: str) -> None:
        if line == PINNABLE:
            self._pinnable, self.home = self._child, self._placement
            self._pin()
        super()._on_line(line)

    def _pin(self) -> None:
        if self._pinnable and self._placement and not self.spec.load.sharded:
            self._pinnable.pin(self._placement.cpus)
