"""Keeps engines warm until told to stop."""

import asyncio
import time
from pathlib import Path

import structlog

from warmlane.internal.v1 import warmer_pb2, warmer_pb2_grpc
from warmlane_common import lifecycle
from warmlane_common.config import watch
from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import Config, check_replacement
from warmlane_common.errors import UserError
from warmlane_common.rpc import discovery, engine_key, tls
from warmlane_common.rpc.grpc_server import Server
from warmlane_warmer.engines.attendant import Attendant, save_last
from warmlane_warmer.engines.state import State
from warmlane_warmer.engines.warm_up import check_requests_file
from warmlane_warmer.service import WarmerService
from warmlane_warmer.storage.store import Store, on_disk_thread
from warmlane_warmer.tenants import cache_of

log = structlog.get_logger()

_SWEEP_SECONDS = 2.0


async def serve(
    source: ConfigSource,
    state_dir: Path,
    listen: str,
    engines: list[str],
    tls_folder: Path | None = None,
    health_listen: str | None = None,
) -> None:
    with tls.using(tls_folder):
        await _serve(source, state_dir, listen, engines, health_listen)


async def _serve(
    source: ConfigSource,
    state_dir: Path,
    listen: str,
    engines: list[str],
    health_listen: str | None,
) -> None:
    engine_key.require_for_tcp(listen)
    state = State(source.load(), Store(state_dir))
    stop = lifecycle.stop_on_signal()
    name = warmer_pb2.DESCRIPTOR.services_by_name["WarmerService"].full_name
    server = Server(
        name,
        listen,
        max_message_bytes=-1,
        certificates=tls.certificates_for(listen),
        health_address=health_listen,
        interceptors=[engine_key.Guard()],
    )
    warmer_pb2_grpc.add_WarmerServiceServicer_to_server(WarmerService(state), server.grpc)
    await _sweep(state)
    async with asyncio.TaskGroup() as tasks:
        attendants: dict[str, asyncio.Task[None]] = {}

        def obey(order: lifecycle.Order) -> None:
            if "engines" not in order or stop.is_set():
                return
            for address in attendants.keys() - order["engines"]:
                attendants.pop(address).cancel()
            for address in order["engines"] - attendants.keys():
                state.loading.add(address)
                attendants[address] = tasks.create_task(Attendant(state, address).run())

        finding = discovery.follow_engines(engines, lambda found: obey({"engines": found}))
        lifecycle.follow_orders(obey)
        chores = [*map(tasks.create_task, (finding, _follow(source, state), _keep_sweeping(state)))]
        await server.start()
        await server.set_serving(True)
        log.info("warmer listening", address=server.address, prefixes=len(state.store.prefixes))
        lifecycle.tell_supervisor(lifecycle.READY)
        await stop.wait()
        await server.begin_drain()
        await asyncio.gather(*(save_last(state, engine) for engine in state.connections.values()))
        for task in *chores, *attendants.values():
            task.cancel()
    await server.stop()
    await on_disk_thread(state.store.close)


async def _follow(source: ConfigSource, state: State) -> None:
    """Takes each config that a router takes. Reporting the others is the router's job."""
    async for loaded in watch.watch(source):
        if isinstance(loaded, Config) and _may_replace(state.config, loaded):
            await _apply(state, loaded)
        await check_requests_file(state)


def _may_replace(old: Config, new: Config) -> bool:
    try:
        # A router may have been given --listen, or been restarted for these, and we cannot know.
        check_replacement(old, new.model_copy(update={"listen": old.listen, "tls": old.tls}))
    except UserError:
        return False
    return True


async def _apply(state: State, config: Config) -> None:
    old, state.config = state.config, config
    for model in old.models.keys() - config.models.keys():
        state.report(f"models.{model}", [])
    if changed := [t for t in old.served_tenants if cache_of(old, t) != cache_of(config, t)]:
        async with state.interruptions.pause():
            for tenant in changed:
                if cache_of(config, tenant) == "off":
                    await state.clear_engines(tenant)
            await _sweep(state)


async def _keep_sweeping(state: State) -> None:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        await _sweep(state)


async def _sweep(state: State) -> None:
    await on_disk_thread(state.store.update, state.config, time.time())
