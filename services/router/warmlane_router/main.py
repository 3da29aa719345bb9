"""Serves the public API until told to stop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

import structlog

from warmlane.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from warmlane_common import config_watch, lifecycle
from warmlane_common.config import Config
from warmlane_common.config_file import ConfigSource
from warmlane_common.grpc_channel import internal_channel
from warmlane_common.grpc_server import Server
from warmlane_common.requests import MAX_REQUEST_BYTES
from warmlane_router import metrics
from warmlane_router.admin import AdminService
from warmlane_router.calls import Calls
from warmlane_router.dispatch import Dispatcher
from warmlane_router.feed import Feed
from warmlane_router.ledger import Ledger
from warmlane_router.live_config import LiveConfig
from warmlane_router.pool import Pool
from warmlane_router.quotas import Quotas
from warmlane_router.service import InferenceService
from warmlane_router.steering import Steering
from warmlane_router.warmer import Warmer

log = structlog.get_logger()


async def serve(
    source: ConfigSource,
    engine_addresses: list[str],
    warmer_address: str | None = None,
    earlier: Sequence[Config] = (),
    valkey_url: str | None = None,
) -> None:
    """`earlier` has the configs, oldest first, that an unfinished switch has come through."""
    config = source.load()
    quotas = Quotas(Ledger(valkey_url) if valkey_url else None)
    stop = lifecycle.stop_on_signal()
    server = Server(
        inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name,
        config.listen,
        # Above our own limit, so that most requests that are too large get our clearer error.
        max_message_bytes=4 * MAX_REQUEST_BYTES,
        other_names=[admin_pb2.DESCRIPTOR.services_by_name["AdminService"].full_name],
    )
    feed = Feed()
    async with _connect(warmer_address, feed) as warmer, asyncio.TaskGroup() as group:
        calls, pool, steering = Calls(), Pool(group), Steering(feed)
        dispatcher = Dispatcher(pool, steering)
        live = LiveConfig([*earlier, config], pool, dispatcher, feed, warmer)
        inference = InferenceService(live, calls, pool, dispatcher, quotas)
        metrics.observe(live, pool, quotas, warmer)
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(inference, server.grpc)
        admin_pb2_grpc.add_AdminServiceServicer_to_server(
            AdminService(live, calls, pool, steering, warmer, quotas), server.grpc
        )
        config_follower = group.create_task(_follow_config(source, live))
        sharing = group.create_task(quotas.run())
        await server.start()
        log.info("router listening", address=server.address, workers=config.workers)
        lifecycle.tell_supervisor(server.address)

        def obey(order: lifecycle.Order) -> None:
            if "engines" in order:
                pool.set_addresses(order["engines"], dispatcher)
            live.supervisor_problem = order.get("problem", live.supervisor_problem)

        obey({"engines": engine_addresses})
        lifecycle.follow_orders(obey)
        engine_follower = group.create_task(_follow_engines(live, pool, server))
        await stop.wait()
        log.info("router draining")
        await server.begin_drain()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(calls.drain(), live.policy.config.drain_timeout)
        dispatcher.stop_all()
        pool.close()
        sharing.cancel()
        config_follower.cancel()
        engine_follower.cancel()
        live.stop_preparing()
    await server.stop()


@contextlib.asynccontextmanager
async def _connect(address: str | None, feed: Feed) -> AsyncIterator[Warmer | None]:
    if not address:
        yield None
        return
    async with internal_channel(address) as channel:
        warmer = Warmer(channel)
        sending = asyncio.create_task(warmer.send_forever(feed))
        try:
            yield warmer
        finally:
            sending.cancel()


async def _follow_config(source: ConfigSource, live: LiveConfig) -> None:
    async for loaded in config_watch.watch(source):
        live.reload(loaded)


async def _follow_engines(live: LiveConfig, pool: Pool, server: Server) -> None:
    announced = False
    while await pool.changed.wait():
        pool.changed.clear()
        live.advance()
        await server.set_serving(bool(pool.models.keys() & live.policy.routes.keys()))
        if not announced and pool.models.keys() >= live.policy.config.models.keys():
            announced = True
            lifecycle.tell_supervisor(lifecycle.READY)
