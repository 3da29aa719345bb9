"""`warmlane up`: a router, its engines and their warmer on one machine."""

import asyncio
from pathlib import Path

import structlog

from warmlane_cli.supervisor import greeting, state_folder
from warmlane_cli.supervisor.fleet import Fleet
from warmlane_cli.supervisor.gateway_process import GatewayProcess
from warmlane_cli.supervisor.process import spawn
from warmlane_cli.supervisor.rollout import Entry
from warmlane_cli.supervisor.router_process import RouterProcess, seen_from_here
from warmlane_cli.supervisor.warmer_process import WarmerProcess
from warmlane_common import lifecycle
from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import Config, check_replacement
from warmlane_common.config.watch import watch
from warmlane_common.errors import UserError
from warmlane_gateway.access import Access
from warmlane_warmer import LAST_SAVE_SECONDS

log = structlog.get_logger()


async def run_stack(
    source: ConfigSource, folder: Path | None, engines: int | None, http: str | None, sample: bool
) -> None:
    config = source.load()
    if http and not config.tenants and (fault := Access(http, config.allow_anonymous).exposure):
        raise UserError(fault)
    folder = folder or state_folder.default_state_folder(config.listen)
    stop, changed = lifecycle.stop_on_signal(), asyncio.Event()
    with state_folder.claim(folder) as sockets:
        admin_key = state_folder.read_admin_key(folder) or ""
        try:
            # A task that fails cancels the others, and that kills every child.
            async with asyncio.TaskGroup() as tasks:
                warmer = WarmerProcess(source, config, folder, sockets, changed.set)
                router = RouterProcess(
                    source, config, admin_key, warmer.address, sockets, changed.set
                )
                fleet = Fleet(config, engines, sockets, tasks, changed.set)
                gateway = None
                if http:
                    gateway = GatewayProcess(http, router.socket_address, config, changed.set)
                stack = _Stack(config, router, warmer, gateway, fleet, changed)
                doors = [gateway, router] if gateway else [router]
                serving = [tasks.create_task(door.run()) for door in doors]
                warming = tasks.create_task(warmer.run())
                chores = [
                    tasks.create_task(stack.follow(source)),
                    tasks.create_task(stack.reconcile()),
                    tasks.create_task(stack.record_address(folder)),
                    tasks.create_task(stack.greet(sample)),
                ]
                await stop.wait()
                for chore in chores:
                    chore.cancel()
                # The engines stop last: open streams and the last snapshots need them.
                for door in doors:
                    door.stop(stack.config.drain_timeout)
                await asyncio.gather(*serving)
                warmer.stop(LAST_SAVE_SECONDS)
                await warming
                fleet.stop()
        except ExceptionGroup as group:
            if isinstance(first := group.exceptions[0], UserError):
                raise first from None
            raise


class _Stack:
    def __init__(
        self,
        config: Config,
        router: RouterProcess,
        warmer: WarmerProcess,
        gateway: GatewayProcess | None,
        fleet: Fleet,
        changed: asyncio.Event,
    ) -> None:
        self.config = config
        self._router = router
        self._warmer = warmer
        self._gateway = gateway
        self._fleet = fleet
        self._changed = changed
        self._serving = asyncio.Event()

    async def follow(self, source: ConfigSource) -> None:
        """Takes each config that the router takes. Reporting the others is the router's job."""
        async for update in watch(source):
            self._router.reload()
            self._warmer.reload()
            if isinstance(update, UserError):
                continue
            try:
                check_replacement(self.config, update)
            except UserError:
                continue
            self.config = update
            self._router.accept(update)
            self._warmer.accept(update)
            if self._gateway:
                self._gateway.accept(update)
            self._fleet.accept(update)
            self._changed.set()

    async def reconcile(self) -> None:
        router, fleet = self._router, self._fleet
        reported: set[Entry] = set()
        while await self._changed.wait():
            self._changed.clear()
            # A taken port should be found before a long download.
            if not router.started or (self._gateway and not self._gateway.started):
                continue
            for entry, cause in fleet.failures.items():
                if not self._serving.is_set():
                    raise UserError(cause)
                if entry not in reported:
                    log.error("model failed", model=entry.name, cause=cause)
            reported = set(fleet.failures)
            fleet.reconcile()
            if fleet.serves_every_model:
                router.finish_switch()
            self._warmer.order({"engines": list(fleet.engines)})
            router.order({"engines": list(fleet.engines), "problem": fleet.problem})
            if router.serving and fleet.settled and not fleet.failures:
                self._serving.set()

    async def record_address(self, folder: Path) -> None:
        address = await self._router.local_address()
        try:
            state_folder.record_address(folder, address)
        except OSError as error:  # A full disk is no reason not to serve.
            log.warning("address not recorded", cause=error.strerror)

    async def greet(self, sample: bool) -> None:
        await self._serving.wait()
        address = await self._router.local_address()
        if sample and not self._fleet.only_embeds:
            print(f"\n> {greeting.QUESTION}", flush=True)
            flags = [f"--address={self._router.socket_address}", "--temperature=0"]
            flags.append("--max-new-tokens=96")
            async with spawn("generate", *flags, greeting.QUESTION, stdout=None) as child:
                await child.process.wait()
        http = seen_from_here(self._gateway.address) if self._gateway else None
        print(greeting.compose(self.config, address, http, self._fleet.only_embeds), flush=True)
