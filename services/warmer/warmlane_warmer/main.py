"""Keeps engines warm until told to stop."""

import asyncio
import contextlib
import time
from pathlib import Path

import structlog

from warmlane.internal.v1 import warmer_pb2, warmer_pb2_grpc
from warmlane_common import lifecycle
from warmlane_common.config import following, watch
from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import Config
from warmlane_common.errors import UserError
from warmlane_common.rpc import discovery, engine_key, tls
from warmlane_common.rpc.grpc_server import Server
from warmlane_warmer.engines.tracker import EngineTracker, save_last
from warmlane_warmer.engines.warm_up import check_requests_file
from warmlane_warmer.engines.warmer_state import WarmerState
from warmlane_warmer.router_configs import RouterConfigs
from warmlane_warmer.service import WarmerService
from warmlane_warmer.storage.store import Store, on_disk_thread
from warmlane_warmer.tenants import cache_of

log = structlog.get_logger()

_SWEEP_SECONDS = 2.0
_OTHER_CONFIG = "a router has another config, so the warmer waits for its file to match it."


async def serve(
    source: ConfigSource,
    inherited: list[Config],
    state_dir: Path,
    listen: str,
    engines: list[str],
    health_listen: str | None,
) -> None:
    """Under `up`, `inherited` has the config, and `source` is not read."""
    engine_key.require_for_tcp(listen)
    (config,) = inherited or [source.load()]
    state = WarmerState(config, bool(inherited), Store(state_dir), RouterConfigs(time.monotonic()))
    stop = lifecycle.stop_on_signal()
    server = Server(
        warmer_pb2.DESCRIPTOR.services_by_name["WarmerService"].full_name,
        listen,
        max_message_bytes=-1,
        certificates=tls.certificates_for(listen),
        health_address=health_listen,
        interceptors=[engine_key.Guard()],
    )
    warmer_pb2_grpc.add_WarmerServiceServicer_to_server(WarmerService(state), server.grpc)
    await _sweep(state)
    async with asyncio.TaskGroup() as tasks:
        trackers: dict[str, asyncio.Task[None]] = {}

        def obey(order: lifecycle.Order) -> None:
            if (decision := following.decision_in(order)) and not stop.is_set():
                tasks.create_task(_follow(state, decision))
            if "engines" not in order or stop.is_set():
                return
            for address in trackers.keys() - order["engines"]:
                trackers.pop(address).cancel()
            for address in order["engines"] - trackers.keys():
                state.loading.add(address)
                trackers[address] = tasks.create_task(EngineTracker(state, address).run())

        finding = discovery.follow_engines(engines, lambda found: obey({"engines": found}))
        lifecycle.follow_orders(obey)
        background = [tasks.create_task(finding), tasks.create_task(_keep_sweeping(state))]
        if not inherited:
            background.append(tasks.create_task(_follow_routers(source, state)))
        await server.start()
        await server.set_serving(True)
        log.info("warmer listening", address=server.address, prefixes=len(state.store.prefixes))
        lifecycle.tell_supervisor(lifecycle.READY)
        await stop.wait()
        await server.begin_drain()
        await asyncio.gather(*(save_last(state, engine) for engine in state.connections.values()))
        for task in *background, *trackers.values():
            task.cancel()
    await server.stop()
    await on_disk_thread(state.store.close)


async def _follow_routers(source: ConfigSource, state: WarmerState) -> None:
    """Applies whichever version of the file the routers have all accepted."""
    routers, versions = state.routers, {following.fingerprint(state.config): state.config}

    async def read_file() -> None:
        async for _ in watch.changes(source.path):
            with contextlib.suppress(UserError):  # If the routers accept it, that is reported.
                versions.pop(key := following.fingerprint(config := source.load()), None)
                versions[key] = config
            await check_requests_file(state)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(read_file())
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now, newest_first = time.monotonic(), reversed(versions.values())
            valid = next((c for c in newest_first if routers.may_apply(state.config, c, now)), None)
            if valid and not (valid is state.config and state.config_accepted):
                while next(iter(versions.values())) is not valid:  # Older ones are obsolete.
                    del versions[next(iter(versions))]
                await _follow(state, valid)
            state.report("config", [_OTHER_CONFIG] * bool(routers.fingerprints - {"", *versions}))


async def _follow(state: WarmerState, decision: Config | UserError) -> None:
    if isinstance(config := decision, Config):
        old, state.config, state.config_accepted = state.config, config, True
        for model in old.models.keys() - config.models.keys():
            state.report(f"models.{model}", [])
        if changed := [t for t in old.served_tenants if cache_of(old, t) != cache_of(config, t)]:
            async with state.work.pause():
                for tenant in changed:
                    if cache_of(config, tenant) == "off":
                        await state.clear_engines(tenant)
                await _sweep(state)
    await check_requests_file(state)


async def _keep_sweeping(state: WarmerState) -> None:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        await _sweep(state)


async def _sweep(state: WarmerState) -> None:
    if state.config_accepted:
        await on_disk_thread(state.store.update, state.config, time.time())
    else:
        await on_disk_thread(state.store.try_open)
