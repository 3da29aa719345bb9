"""Serves the public API until told to stop."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from warmlane.v1 import admin_pb2, inference_pb2
from warmlane_common import lifecycle, machine
from warmlane_common.config import following, watch
from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import Config
from warmlane_common.rpc import discovery
from warmlane_common.rpc.grpc_server import Server, listen
from warmlane_common.rpc.tls import Certificates
from warmlane_router import metrics
from warmlane_router.admission.shared_limits import SharedLimits
from warmlane_router.admission.valkey import ValkeyStore
from warmlane_router.api.admin import AdminService
from warmlane_router.api.entrance import Entrance
from warmlane_router.api.inference import InferenceService
from warmlane_router.api.reading import MAX_MESSAGE_BYTES
from warmlane_router.api.rpc_scope import RpcScopes
from warmlane_router.api.usage import UsageService
from warmlane_router.engines.dispatch import Dispatcher
from warmlane_router.engines.pool import Pool
from warmlane_router.engines.selection import EngineSelector
from warmlane_router.live_config import LiveConfig
from warmlane_router.usage.connection import open_database
from warmlane_router.usage.ledger import Ledger
from warmlane_router.warming.client import WarmerClient
from warmlane_router.warming.sample_queue import SampleQueue

log = structlog.get_logger()

_INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"]
_ADMIN = admin_pb2.DESCRIPTOR.services_by_name["AdminService"]
# A client holds one connection, so this is how soon it finds a router that has been added, or
# leaves one that has been taken out of a load balancer.
_MAX_CONNECTION_AGE_SECONDS = 30.0
_LAST_STATUS_SECONDS = 10.0  # Lets streams that outlast a drain receive their error status.


@dataclass(frozen=True)
class Network:
    """The flags of `warmlane router` that say whom it talks to, and how."""

    engines: Sequence[str]
    warmer: str | None = None
    valkey: str | None = None
    internal_tls: Path | None = None
    health_listen: str | None = None
    local_listen: str | None = None  # A Unix socket that offers all that the public port does.


async def serve(
    source: ConfigSource, inherited: Sequence[Config], network: Network, folder: Path
) -> None:
    """Under `up`, `inherited` has the configs of an unfinished transition, then the current one."""
    configs = inherited or [source.load()]
    config = configs[-1]
    public = Certificates(*config.tls.files) if config.tls else None
    shared_limits = SharedLimits(
        ValkeyStore(network.valkey, network.internal_tls) if network.valkey else None
    )
    database = open_database(config.usage, folder)
    stop = lifecycle.stop_on_signal()
    machine.allow_many_connections()
    server = Server(
        _INFERENCE.full_name,
        source.listen or config.listen,
        MAX_MESSAGE_BYTES,
        other_names=[_ADMIN.full_name],
        certificates=public,
        health_address=network.health_listen,
        max_connection_age_seconds=_MAX_CONNECTION_AGE_SECONDS,
    )
    if network.local_listen:
        listen(server.grpc, network.local_listen)
    sample_queue = SampleQueue()
    warmer = WarmerClient(network.warmer) if network.warmer else None
    async with asyncio.TaskGroup() as group:
        pool, selector = Pool(group), EngineSelector(sample_queue)
        dispatcher = Dispatcher(pool, selector)
        live = LiveConfig(configs, pool, dispatcher, sample_queue, warmer)
        ledger = Ledger(database, folder, lambda: live.policy.config) if database else None
        scopes, usage = RpcScopes(ledger), UsageService(live, ledger)
        entrance = Entrance(live, pool, shared_limits, ledger)
        inference = InferenceService(live, entrance, pool, dispatcher, usage)
        admin = AdminService(live, pool, selector, warmer, shared_limits, ledger, entrance, usage)
        handlers = scopes.handlers(_INFERENCE, inference), scopes.handlers(_ADMIN, admin)
        server.grpc.add_generic_rpc_handlers(handlers)
        metrics.observe(live, pool, shared_limits, warmer, ledger)
        background = [group.create_task(shared_limits.run())]
        if ledger:
            await ledger.open()
            background.append(group.create_task(ledger.run()))
        if inherited:
            background.append(group.create_task(pool.demand.keep_reporting()))
        else:
            background.append(group.create_task(_reload(source, live)))
        if warmer:
            background.append(group.create_task(warmer.send_forever(sample_queue)))
        if public:
            background.append(group.create_task(public.follow()))
        await server.start()
        log.info(
            "router listening", address=server.address, tls=bool(public), workers=config.workers
        )
        lifecycle.tell_supervisor(server.address)

        def obey(order: lifecycle.Order) -> None:
            if (decision := following.decision_in(order)) and not stop.is_set():
                live.reload(decision)
            if "engines" in order:
                pool.set_addresses(order["engines"], dispatcher)
            if "on_demand" in order:
                pool.demand.follow(order["on_demand"])
                live.failed_models = set(order["failed"])
                pool.refresh()
            live.supervisor_problem = order.get("problem", live.supervisor_problem)

        finding = discovery.follow_engines(network.engines, lambda found: obey({"engines": found}))
        background += map(group.create_task, (finding, _follow_engines(live, pool, server)))
        lifecycle.follow_orders(obey)
        await stop.wait()
        log.info("router draining")
        await server.begin_drain()
        server.send_callers_away(live.policy.config.drain_timeout + _LAST_STATUS_SECONDS)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(scopes.drain(), live.policy.config.drain_timeout)
        dispatcher.stop_all()
        pool.close()
        for task in background:
            task.cancel()
        live.stop_preparing()
    await server.stop()
    if ledger:
        await ledger.close()


async def _reload(source: ConfigSource, live: LiveConfig) -> None:
    async for decision in watch.decisions(source, live.policy.config):
        live.reload(decision)


async def _follow_engines(live: LiveConfig, pool: Pool, server: Server) -> None:
    announced, routed = False, set[str]()
    while await pool.changed.wait():
        pool.changed.clear()
        live.advance()
        if live.policy.routed_models != routed:
            routed = live.policy.routed_models
            lifecycle.tell_supervisor(lifecycle.ROUTED + " ".join(routed))
        await server.set_serving(bool(pool.models.keys() & live.policy.routes.keys()))
        bases = {name for name, model in live.policy.config.models.items() if model.source}
        if not announced and pool.models and pool.models.keys() >= bases - live.failed_models:
            announced = True
            lifecycle.tell_supervisor(lifecycle.READY)
