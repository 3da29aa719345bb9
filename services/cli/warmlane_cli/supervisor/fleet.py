"""The engines of a stack: carries out what `rollout` and `placement` decide."""

import asyncio
import itertools
from collections.abc import Callable
from pathlib import Path

import structlog

from warmlane_cli.supervisor.engine_process import EngineProcess
from warmlane_cli.supervisor.model_files import ModelFile, fetch
from warmlane_cli.supervisor.placement import divide_memory, place, share_cores
from warmlane_cli.supervisor.rollout import Changes, EngineSpec, Phase, decide, wanted_engines
from warmlane_common import machine
from warmlane_common.config.schema import Config, EngineSettings
from warmlane_common.config.units import format_bytes
from warmlane_common.errors import UserError
from warmlane_engine.limits import Task, engine_bytes, resolve_limits, useful_bytes

log = structlog.get_logger()

# `up` enforces each drain's deadline itself, since that can change after an engine has started.
_UNLIMITED_SECONDS = 1e9
_NO_ROOM = (
    "it does not fit in this machine's memory beside the {} of the engines that are on their way "
    "out. Restart `warmlane up` to switch."
)


class Fleet:
    """Call `reconcile` after `accept`, and whenever `on_change` has been called."""

    def __init__(
        self,
        config: Config,
        default_engines: int | None,
        sockets: Path,
        tasks: asyncio.TaskGroup,
        on_change: Callable[[], None],
    ) -> None:
        self._default_engines = default_engines
        self._addresses = (f"unix:{sockets}/{index}.sock" for index in itertools.count())
        self._cores_lock = str(sockets / "cores.lock")
        self._tasks = tasks
        self._on_change = on_change
        self._topology = machine.read_topology()
        self._drain_seconds = 0.0
        self._pulls: dict[str, asyncio.Task[ModelFile | None]] = {}
        self._model_tasks: dict[str, Task] = {}
        self.engines: dict[str, EngineProcess] = {}
        self.accept(config)

    def accept(self, config: Config) -> None:
        self._wanted = wanted_engines(config, self._topology, self._default_engines)
        self._budget_bytes = config.memory_budget or machine.default_memory_budget()
        self._warming_seconds = config.warming.timeout
        self.failures: dict[EngineSpec, str] = {}
        # A stream that began under an earlier config keeps the runtime that it was given.
        runtimes = [tenant.max_runtime for tenant in config.served_tenants.values()]
        self._drain_seconds = max(self._drain_seconds, *runtimes)

    @property
    def settled(self) -> bool:
        return not self._pulls and all(engine.started for engine in self.engines.values())

    @property
    def serves_every_model(self) -> bool:
        serving = {e.spec.name for e in self.engines.values() if e.state.phase is Phase.SERVING}
        return all(spec.name in serving for spec in self._wanted)

    @property
    def encoder_task(self) -> Task | None:
        """None if some model generates text. Otherwise, what the first model does instead."""
        tasks = [self._model_tasks.get(spec.name, "generate") for spec in self._wanted]
        return None if "generate" in tasks else next(iter(tasks), None)

    @property
    def problem(self) -> str:
        outages = [
            f"models.{engine.spec.name} is restarting: {engine.outage}"
            for engine in self.engines.values()
            if engine.outage
        ]
        return " ".join(dict.fromkeys([*self.failures.values(), *outages]))

    def reconcile(self) -> None:
        changes = self._decide()
        for address in changes.drain:
            engine = self.engines[address]
            log.info("engine draining", model=engine.spec.name, limit_seconds=self._drain_seconds)
            engine.stop(self._drain_seconds)
        self._pull({spec.source for spec in changes.start})
        # Memory is divided among all new engines at once, so they wait for the last pull.
        pulls = [self._pulls[spec.source] for spec in changes.start]
        files = [file for pull in pulls if pull.done() and (file := pull.result())]
        if files and len(files) == len(pulls):
            self._start(changes.start, files)
        # Loading and draining engines count too: two engines on one core would stall each other.
        engines = self.engines.values()
        placements = place(self._topology, [engine.home for engine in engines])
        cores_lock = self._cores_lock if share_cores(self._topology, len(engines)) else ""
        for engine, placement in zip(engines, placements, strict=True):
            engine.move_to(placement)
            engine.order({"cores_lock": cores_lock})

    def stop(self) -> None:
        """Stops every engine at once. Call it after the router has exited."""
        self._pull(set())
        for engine in self.engines.values():
            engine.stop(drain_seconds=0)

    def _decide(self) -> Changes:
        states = {address: engine.state for address, engine in self.engines.items()}
        return decide(self._wanted, self.failures, states)

    def _pull(self, sources: set[str]) -> None:
        for source in self._pulls.keys() - sources:
            self._pulls.pop(source).cancel()
        for source in sources - self._pulls.keys():
            self._pulls[source] = self._tasks.create_task(self._fetch(source))
            self._pulls[source].add_done_callback(lambda _: self._on_change())

    async def _fetch(self, source: str) -> ModelFile | None:
        try:
            return await fetch(source)
        except UserError as error:
            del self._pulls[source]
            for spec in self._decide().start:
                if spec.source == source:
                    self._fail(spec, error)
            return None

    def _start(self, specs: list[EngineSpec], files: list[ModelFile]) -> None:
        """Starts an engine for each spec. If one fails none starts, and memory is divided again."""
        new = {}
        staying_bytes, leaving_bytes = self._held_bytes()
        weights = [file.shape.weights_bytes for file in files]
        useful = [useful_bytes(e.limits, f.shape) for e, f in zip(specs, files, strict=True)]
        parts = divide_memory(self._budget_bytes - staying_bytes, weights, useful)
        free_bytes = machine.usable_memory_bytes() - staying_bytes - leaving_bytes
        for spec, file, part_bytes in zip(specs, files, parts, strict=True):
            address = next(self._addresses)
            try:
                new[address] = engine = self._prepare(spec, file, part_bytes, address)
                free_bytes -= engine.held_bytes
                if leaving_bytes and free_bytes < 0:
                    raise UserError(_NO_ROOM.format(format_bytes(leaving_bytes)))
            except UserError as error:
                self._fail(spec, error)
                return
        self._pull(set())
        self.engines |= new
        for address in new:
            self._tasks.create_task(self._run(address))

    def _held_bytes(self) -> tuple[int, int]:
        """The memory of the engines that stay, and of those that are being replaced or removed."""
        stuck = {spec.name for spec in self.failures}
        staying = sum(
            engine.held_bytes
            for engine in self.engines.values()
            if not engine.stopping.is_set()
            and (engine.spec in self._wanted or engine.spec.name in stuck)
        )
        return staying, sum(engine.held_bytes for engine in self.engines.values()) - staying

    def _prepare(
        self, spec: EngineSpec, file: ModelFile, part_bytes: int, address: str
    ) -> EngineProcess:
        limits = resolve_limits(spec.limits, file.shape, part_bytes)
        self._model_tasks[spec.name] = file.shape.task
        settings = EngineSettings.model_construct(
            name=spec.name,
            model=file.path,
            listen=address,
            memory_budget=part_bytes,
            drain_timeout=_UNLIMITED_SECONDS,
            warming_timeout=self._warming_seconds,
            **spec.limits.model_dump(),
            **spec.chat.model_dump(),
        )
        return EngineProcess(spec, settings, engine_bytes(file.shape, limits), self._on_change)

    async def _run(self, address: str) -> None:
        engine = self.engines[address]
        try:
            await engine.run()
        except UserError as error:
            self._fail(engine.spec, error)
        finally:
            del self.engines[address]
            Path(address.removeprefix("unix:")).unlink(missing_ok=True)
            self._on_change()

    def _fail(self, spec: EngineSpec, error: UserError) -> None:
        if spec in self._wanted:
            self.failures.setdefault(spec, f"models.{spec.name}: {error}")
        self._on_change()
