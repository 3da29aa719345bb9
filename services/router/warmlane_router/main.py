"""Serves the public API until told to stop."""

import asyncio
import contextlib

import structlog

from warmlane.v1 import inference_pb2, inference_pb2_grpc
from warmlane_common import lifecycle
from warmlane_common.config import Config
from warmlane_common.grpc_server import Server
from warmlane_router.calls import Calls
from warmlane_router.pool import Pool
from warmlane_router.service import InferenceService
from warmlane_router.validation import MAX_REQUEST_BYTES

log = structlog.get_logger()


async def serve(config: Config, engine_addresses: list[str]) -> None:
    stop = lifecycle.stop_on_signal()
    name = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
    # Above our own limit, so that most requests that are too large get our clearer error.
    server = Server(name, config.listen, max_message_bytes=4 * MAX_REQUEST_BYTES)
    calls, pool = Calls(), Pool(engine_addresses)
    service = InferenceService(config, calls, pool)
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(service, server.grpc)
    await server.start()
    log.info("router listening", address=server.address)
    lifecycle.tell_supervisor(server.address)

    async with asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(job) for job in (pool.run(), _report_health(config, pool, server))
        ]
        await stop.wait()
        log.info("router draining")
        await server.begin_drain()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(calls.drain(), config.drain_timeout)
        for task in tasks:  # Breaking the links gives any stream that is left a proper status.
            task.cancel()
    await server.stop()


async def _report_health(config: Config, pool: Pool, server: Server) -> None:
    announced = False
    while await pool.changed.wait():
        pool.changed.clear()
        served = pool.models().keys() & config.models.keys()
        await server.set_serving(bool(served))
        if not announced and len(served) == len(config.models):
            announced = True
            lifecycle.tell_supervisor(lifecycle.READY)
