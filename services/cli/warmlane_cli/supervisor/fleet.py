"""The engines of a stack: carries out what `rollout`, `demand` and `placement` decide."""

import asyncio
import itertools
import shutil
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import structlog

from warmlane_cli.supervisor import memory
from warmlane_cli.supervisor.demand import Demand
from warmlane_cli.supervisor.engine_process import EngineProcess, Folders
from warmlane_cli.supervisor.failures import Failures
from warmlane_cli.supervisor.model_files import Pulls
from warmlane_cli.supervisor.placement import place, share_cores
from warmlane_cli.supervisor.rollout import (
    EngineSpec,
    Phase,
    decide,
    held_names,
    wanted_engines,
    wish_of,
)
from warmlane_common import machine
from warmlane_common.config.schema import Config
from warmlane_common.config.units import format_bytes
from warmlane_common.errors import UserError
from warmlane_engine.limits import Limits, Task, describe, engine_bytes, resolve_limits

log = structlog.get_logger()

_NO_ROOM = (
    "it does not fit in this machine's memory beside the {} of the engines that are on their way "
    "out. Restart `warmlane up` to switch."
)


class Fleet:
    """Call `reconcile` after `accept`, whenever `on_change` has been called, and each second."""

    def __init__(
        self,
        config: Config,
        default_engines: int | None,
        folders: Folders,
        tasks: asyncio.TaskGroup,
        on_change: Callable[[], None],
    ) -> None:
        self._default_engines = default_engines
        self._folders = folders
        self._addresses = (f"unix:{folders.sockets}/{index}.sock" for index in itertools.count())
        self._tasks = tasks
        self._on_change = on_change
        self._topology = machine.read_topology()
        self._drain_seconds = 0.0
        self._pulls = Pulls(tasks, self._pulled)
        self._wanted: dict[EngineSpec, int] = {}
        self.demand = Demand()
        self._limits: dict[EngineSpec, Limits] = {}  # Of the models that load on demand.
        self._routed: Collection[str] = ()
        self.engines: dict[str, EngineProcess] = {}
        self.accept(config)

    def accept(self, config: Config) -> None:
        self._config, self._failures = config, Failures()
        self._wanted = wanted_engines(config, self._topology, self._default_engines)
        self._budget_bytes = config.memory_budget or machine.default_memory_budget()
        idle = {name: m.idle_unload for name, m in config.models.items() if m.idle_unload}
        self.demand.configure(idle)
        # A stream that began under an earlier config keeps the runtime that it was given.
        runtimes = [tenant.max_runtime for tenant in config.served_tenants.values()]
        self._drain_seconds = max(self._drain_seconds, *runtimes)
        self._order_adapters(reread=True)

    @property
    def failures(self) -> dict[str, str]:
        """The causes, by model."""
        return {spec.name: cause for spec, cause in self._failures.causes.items()}

    @property
    def has_only_failures(self) -> bool:
        return self._failures.causes.keys() >= self._wanted.keys() and not self._serving()

    @property
    def settled(self) -> bool:
        failed = self._failures.causes
        loading = (engine.spec for engine in self.engines.values() if not engine.started)
        return all(spec in failed for spec in (*self._pulls.running, *loading))

    @property
    def matches_config(self) -> bool:
        """Every model serves, and none that was removed."""
        return not self._held() and {spec.name for spec in self._wanted} <= self._up()

    @property
    def encoder_task(self) -> Task | None:
        """None if some model generates text. Otherwise, what the first model does instead."""
        tasks = [f.shape.task for spec in self._wanted if (f := self._pulls.files.get(spec))]
        return None if "generate" in tasks else next(iter(tasks), None)

    @property
    def on_demand(self) -> dict[str, dict[str, Any]]:
        """For each such model and each of its adapters: its base's name, and its description."""
        return {
            name: {"base": spec.name, **describe(self._pulls.files[spec].shape, limits)}
            for spec, limits in self._limits.items()
            if spec.name in self.demand.offered
            for name in (spec.name, *self._config.adapters_of(spec.name))
        }

    @property
    def problem(self) -> str:
        outages = [
            f"models.{engine.spec.name} is restarting: {engine.outage}"
            for engine in self.engines.values()
            if engine.outage
        ]
        crowded = [
            f"models.{name} waits for memory, which models that are in use hold."
            for name in self.demand.crowded_out
        ]
        return " ".join(dict.fromkeys([*self.failures.values(), *outages, *crowded]))

    def reconcile(self, routed: Collection[str]) -> None:
        """`routed` has the models to which the router's names lead."""
        self._routed = routed
        paused = self._failures.paused(time.monotonic())
        self._pulls.want(self._wanted.keys() - paused)
        # Memory is divided among all new engines at once, so they wait for the last pull.
        are_pulled = self._pulls.running.keys() <= self._failures.causes.keys()
        if are_pulled:
            self._start_residents([s for s in self._decide()[0] if s.name not in self.demand])
        self._follow_demand(may_size=are_pulled)
        starts, drains = self._decide()
        for engine in map(self.engines.__getitem__, drains):
            log.info("engine draining", model=engine.spec.name, limit_seconds=self._drain_seconds)
            engine.stop(self._drain_seconds)
        for spec in starts:
            if spec in self._limits and self._has_room_for(spec):
                self._launch(self._prepare(spec, self._room_bytes() // self._wanted[spec]))
        self._order_adapters(reread=False)
        self._clear_failures()
        self._place()

    def stop(self) -> None:
        """Stops every engine at once. Call it after the router has exited."""
        self._pulls.want(set())
        for engine in self.engines.values():
            engine.stop(drain_seconds=0)

    def _serving(self) -> set[EngineSpec]:
        return {e.spec for e in self.engines.values() if e.state.phase is Phase.SERVING}

    def _up(self) -> set[str]:
        return {spec.name for spec in self._serving()} | self.demand.offered

    def _held(self) -> set[str]:
        return held_names(self._config, self._routed, self._up())

    def _order_adapters(self, reread: bool) -> None:
        """An engine that is being replaced keeps its list: a new adapter may not suit its model."""
        held = self._held()
        for engine in self.engines.values():
            if engine.spec in self._wanted:
                engine.serve_adapters(self._config.adapters_of(engine.spec.name), held, reread)

    def _decide(self) -> tuple[list[EngineSpec], list[str]]:
        """The engines to start whose files are there, and the addresses to drain."""
        wanted = {s: 0 if s.name in self.demand.unloaded else n for s, n in self._wanted.items()}
        states = {address: engine.state for address, engine in self.engines.items()}
        changes = decide(wanted, self._failures.paused(time.monotonic()), self._held(), states)
        return [spec for spec in changes.start if spec in self._pulls.files], changes.drain

    def _start_residents(self, specs: list[EngineSpec]) -> None:
        """Starts an engine for each spec. If one fails none starts, and memory is divided again."""
        if not specs:
            return
        new, files = [], self._pulls.files
        on_demand = {s: n for s, n in self._wanted.items() if s.name in self.demand and s in files}
        parts = memory.parts_for(specs, on_demand, files, self._room_bytes())
        held_bytes = sum(engine.held_bytes for engine in self.engines.values())
        leaving_bytes = held_bytes - sum(engine.held_bytes for engine in self._staying())
        free_bytes = machine.usable_memory_bytes() - held_bytes
        for spec, part_bytes in zip(specs, parts, strict=True):
            try:
                new.append(engine := self._prepare(spec, part_bytes))
                free_bytes -= engine.held_bytes
                if leaving_bytes and free_bytes < 0:
                    raise UserError(_NO_ROOM.format(format_bytes(leaving_bytes)))
            except UserError as error:
                self._fail(spec, error)
                self._start_residents([other for other in specs if other != spec])
                return
        for engine in new:
            self._launch(engine)

    def _staying(self) -> list[EngineProcess]:
        """Leaves out the engines that are being replaced or removed."""
        stuck = self.failures
        running = (engine for engine in self.engines.values() if not engine.stopping.is_set())
        return [e for e in running if e.spec in self._wanted or e.spec.name in stuck]

    def _room_bytes(self) -> int:
        """What the engines that are always loaded leave of the budget."""
        residents = (e for e in self._staying() if e.spec.name not in self.demand)
        return self._budget_bytes - sum(engine.held_bytes for engine in residents)

    def _follow_demand(self, may_size: bool) -> None:
        earlier, self._limits = self._limits, {}
        for spec, file in list(self._pulls.files.items()):
            if spec.name in self.demand and (may_size or spec in earlier):
                try:
                    part_bytes = self._room_bytes() // self._wanted[spec]
                    self._limits[spec] = resolve_limits(spec.limits, file.shape, part_bytes)
                except UserError as error:
                    self._fail(spec, error)
        for engine in self.engines.values():
            if not engine.started:
                self.demand.note_loading(engine.spec.name, time.monotonic())
        sized = (spec for spec in self._wanted if spec in self._limits)
        sizes = {spec.name: self._wanted[spec] * self._engine_bytes(spec) for spec in sized}
        serving = {spec.name for spec in self._serving() if spec in self._wanted}
        self.demand.review(sizes, self._room_bytes(), serving, time.monotonic())

    def _engine_bytes(self, spec: EngineSpec) -> int:
        return engine_bytes(self._pulls.files[spec].shape, self._limits[spec])

    def _has_room_for(self, spec: EngineSpec) -> bool:
        """The models that make room for it must have exited. Its own old engines need not."""
        others = (e for e in self.engines.values() if e.spec.name in self.demand)
        held_bytes = sum(e.held_bytes for e in others if e.spec.name != spec.name)
        return held_bytes + self._engine_bytes(spec) <= self._room_bytes()

    def _prepare(self, spec: EngineSpec, part_bytes: int) -> EngineProcess:
        """Raises UserError if it cannot work within its part of the budget."""
        file, address = self._pulls.files[spec], next(self._addresses)
        engine = EngineProcess(spec, file, part_bytes, address, self._config, self._on_change)
        copies = sum(n for other, n in self._wanted.items() if other.source == spec.source)
        if copies > max(1, len(self._topology.nodes)) and not spec.load.sharded:
            engine.shared_weights = self._folders.weights
        return engine

    def _launch(self, engine: EngineProcess) -> None:
        self.engines[engine.address] = engine
        self._tasks.create_task(self._run(engine))

    def _place(self) -> None:
        """Loading and draining engines count too, since two on one core would stall each other."""
        engines = self.engines.values()
        wishes = [wish_of(engine.spec, self._config) for engine in engines]
        placements = place(self._topology, [engine.home for engine in engines], wishes)
        is_shared = share_cores(self._topology, len(engines))
        for engine, placement in zip(engines, placements, strict=True):
            engine.move_to(placement)
            engine.order({"cores_lock": str(self._folders.sockets / "cores.lock") * is_shared})

    async def _run(self, engine: EngineProcess) -> None:
        try:
            await engine.run()
        except UserError as error:
            self._fail(engine.spec, error)
        finally:
            del self.engines[engine.address]
            Path(engine.address.removeprefix("unix:")).unlink(missing_ok=True)
            folder = engine.weights_folder
            if folder and all(other.weights_folder != folder for other in self.engines.values()):
                shutil.rmtree(folder, ignore_errors=True)
            self._on_change()

    def _pulled(self, spec: EngineSpec, error: UserError | None) -> None:
        if error:
            self._fail(spec, error)
        self._on_change()

    def _fail(self, spec: EngineSpec, error: UserError) -> None:
        cause = f"models.{spec.name}: {error}"
        if spec in self._wanted and self._failures.note(spec, cause, time.monotonic()):
            log.error("model failed", model=spec.name, cause=cause)
            self.demand.note_failure(spec.name)
        self._pulls.files.pop(spec, None)
        self._limits.pop(spec, None)
        self._on_change()

    def _clear_failures(self) -> None:
        """A model on demand that has no room for another try is taken to work."""
        for spec in self._failures.causes.keys() - self._failures.paused(time.monotonic()):
            started = sum(e.spec == spec and e.started for e in self.engines.values())
            if started >= self._wanted[spec] or spec.name in self.demand.unloaded:
                self._failures.clear(spec)
