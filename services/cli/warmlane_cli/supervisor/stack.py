"""`warmlane up`: a router, its engines and their warmer on one machine."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

import structlog

from warmlane_cli.supervisor import greeting, state_folder
from warmlane_cli.supervisor.engine_process import Folders
from warmlane_cli.supervisor.fleet import Fleet
from warmlane_cli.supervisor.frontend_process import FrontendProcess
from warmlane_cli.supervisor.process import spawn
from warmlane_cli.supervisor.restart import Supervised
from warmlane_common import lifecycle
from warmlane_common.config import watch
from warmlane_common.config.keys import ADMIN_VARIABLE
from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import Config
from warmlane_common.errors import UserError
from warmlane_gateway.access import Access
from warmlane_warmer import LAST_SAVE_SECONDS

log = structlog.get_logger()

_FOLDER_CHECK_SECONDS = 1.0


async def run_stack(
    source: ConfigSource, folder: Path | None, engines: int | None, http: str | None, sample: bool
) -> None:
    config = source.load()
    if http and not config.tenants and (fault := Access(http, config.allow_anonymous).exposure):
        raise UserError(fault)
    folder = folder or state_folder.default_state_folder(config.listen)
    stop = lifecycle.stop_on_signal()
    with state_folder.claim(folder) as sockets:
        try:
            # A task that fails cancels the others, and that kills every child.
            async with asyncio.TaskGroup() as tasks:
                stack = _Stack(config, folder, sockets, engines, http, tasks)
                await stack.run(source, sample, stop)
        except ExceptionGroup as group:
            if isinstance(first := group.exceptions[0], UserError):
                raise first from None
            raise
        if not state_folder.is_intact(folder):
            raise UserError(f"state folder {folder} or its sockets disappeared. Start again.")


class _Stack:
    def __init__(
        self,
        config: Config,
        folder: Path,
        sockets: Path,
        engines: int | None,
        http: str | None,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._config, self._folder, self._tasks = config, folder, tasks
        self._changed, self._serving = asyncio.Event(), asyncio.Event()
        on_change = self._changed.set
        # `up`'s own clients use this socket: it needs no TLS, and its address is known in advance.
        self._router_socket = f"unix:{sockets / state_folder.ROUTER_SOCKET}"
        warmer_socket = f"unix:{sockets}/warmer.sock"
        warmer = ["warmer", f"--listen={warmer_socket}", f"--state-dir={folder}"]
        router = ["router", f"--warmer={warmer_socket}", f"--local-listen={self._router_socket}"]
        router.append(f"--state-dir={folder}")
        gateway = ["gateway", f"--listen={http}", f"--router={self._router_socket}"]
        admin_key = os.environ.get(ADMIN_VARIABLE) or state_folder.read_admin_key(folder) or ""
        self._warmer = Supervised(warmer, on_change, essential=False)
        self._router = FrontendProcess(router, on_change, env={ADMIN_VARIABLE: admin_key})
        self._gateway = FrontendProcess(gateway, on_change) if http else None
        self._frontends = [self._gateway, self._router] if self._gateway else [self._router]
        self._fleet = Fleet(
            config, engines, Folders(sockets, folder / state_folder.WEIGHTS), tasks, on_change
        )
        self._router.on_use = lambda model: self._fleet.demand.note_use(model, time.monotonic())
        self._announce({"config": config.model_dump()})

    async def run(self, source: ConfigSource, sample: bool, stop: asyncio.Event) -> None:
        start = self._tasks.create_task
        serving = [start(frontend.run()) for frontend in self._frontends]
        warming = start(self._warmer.run())
        background = [*map(start, (self._reload(source), self._reconcile(), self._greet(sample)))]
        while not stop.is_set() and state_folder.is_intact(self._folder):
            self._changed.set()  # Time alone makes a model idle, or due for another try.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _FOLDER_CHECK_SECONDS)
        for task in background:
            task.cancel()
        # The engines stop last: open streams and the last snapshots need them.
        for frontend in self._frontends:
            frontend.stop(self._config.drain_timeout)
        await asyncio.gather(*serving)
        self._warmer.stop(LAST_SAVE_SECONDS)
        await warming
        self._fleet.stop()

    async def _reload(self, source: ConfigSource) -> None:
        """Accepts or refuses each edit for the whole stack. The router reports a refusal."""
        async for decision in watch.decisions(source, self._config):
            if isinstance(decision, UserError):
                self._announce({"refusal": str(decision)})
            else:
                self._accept(decision)

    def _accept(self, config: Config) -> None:
        old, self._config = self._config, config
        if config != old:
            earlier = self._router.standing_order.get("earlier_configs", [])
            self._router.order({"earlier_configs": [*earlier, old.model_dump()]})
        self._announce({"config": config.model_dump(), "refusal": ""})
        self._fleet.accept(config)
        self._changed.set()

    def _announce(self, order: lifecycle.Order) -> None:
        # It is repeated even if nothing changed, so that the warmer reads requests_file again.
        for service in *self._frontends, self._warmer:
            service.order(order, repeat=True)

    async def _reconcile(self) -> None:
        router, fleet = self._router, self._fleet
        recorded_address = ""
        while await self._changed.wait():
            self._changed.clear()
            if router.address != recorded_address:
                recorded_address = router.address
                self._record_address()
            fleet.reconcile(router.routed)
            if fleet.has_only_failures and not self._serving.is_set():
                raise UserError(" ".join(fleet.failures.values()))
            if fleet.matches_config:
                router.order({"earlier_configs": []})
            self._warmer.order({"engines": list(fleet.engines)})
            router.order({"engines": list(fleet.engines), "problem": fleet.problem})
            router.order({"on_demand": fleet.on_demand, "failed": list(fleet.failures)})
            are_up = router.serving and all(frontend.started for frontend in self._frontends)
            if are_up and fleet.settled:
                self._serving.set()

    def _record_address(self) -> None:
        try:
            state_folder.record_address(self._folder, _local(self._router.address))
        except OSError as error:  # A full disk is no reason not to serve.
            log.warning("address not recorded", cause=error.strerror)

    async def _greet(self, sample: bool) -> None:
        await self._serving.wait()
        if sample and not self._fleet.encoder_task:
            print(f"\n> {greeting.QUESTION}", flush=True)
            flags = [f"--address={self._router_socket}", "--temperature=0", "--max-new-tokens=96"]
            async with spawn("generate", *flags, greeting.QUESTION, stdout=None) as child:
                await child.process.wait()
        address = _local(self._router.address)
        http = _local(self._gateway.address) if self._gateway else None
        print(greeting.compose(self._config, address, http, self._fleet.encoder_task), flush=True)


def _local(address: str) -> str:
    """Where this machine reaches a server that listens on `address`."""
    return address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
