"""Loads a model and serves it until told to stop."""

import asyncio
import contextlib
import dataclasses
import hashlib
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import structlog

from warmlane.internal.v1 import engine_pb2, engine_pb2_grpc, warming_pb2, warming_pb2_grpc
from warmlane.v1 import inference_pb2 as api
from warmlane_common import engine_key, internal_tls, lifecycle
from warmlane_common.addresses import socket_path
from warmlane_common.config import EngineSettings
from warmlane_common.grpc_server import Server
from warmlane_engine.backend.context import LAYOUT, Context
from warmlane_engine.backend.model import Model
from warmlane_engine.engine import Engine
from warmlane_engine.intake import Intake
from warmlane_engine.limits import Limits, resolve_limits
from warmlane_engine.models.pull import pull
from warmlane_engine.models.shards import shards
from warmlane_engine.presence import Presence
from warmlane_engine.prompts import Prompts
from warmlane_engine.scheduling.scheduler import Scheduler
from warmlane_engine.service import EngineService
from warmlane_engine.snapshots import Snapshots
from warmlane_engine.template import ChatTemplate
from warmlane_engine.tokenizer import Tokenizer
from warmlane_engine.warming_service import WarmingService
from warmlane_engine.watchdog import exit_if_hung

log = structlog.get_logger()


async def serve(settings: EngineSettings) -> None:
    lifecycle.exit_on_sigterm()
    with internal_tls.using(settings.internal_tls):
        await _serve(settings)


async def _serve(settings: EngineSettings) -> None:
    engine_key.require_for_tcp(settings.listen)
    server = Server(
        engine_pb2.DESCRIPTOR.services_by_name["EngineService"].full_name,
        settings.listen,
        max_message_bytes=-1,
        other_names=[warming_pb2.DESCRIPTOR.services_by_name["WarmingService"].full_name],
        certificates=internal_tls.certificates_for(settings.listen),
        health_address=settings.health_listen,
    )
    path = pull(settings.model)
    with Model(path, load="shape") as model:
        shape = model.shape()
    limits = resolve_limits(settings, shape, settings.memory_budget)
    loop = asyncio.get_running_loop()
    digest = loop.run_in_executor(None, _digest, path)

    with (
        Model(path, load="weights") as model,
        Context(model, limits, settings.threads) as context,
        # OpenMP keeps a pool for each thread that computes, and two pools would share the cores.
        ThreadPoolExecutor(1, "steps") as step_thread,
        contextlib.closing(_intake(settings.name, await digest, model, limits)) as intake,
    ):
        costs = await loop.run_in_executor(step_thread, context.calibrate)
        scheduler = Scheduler(limits, costs, settings.threads)
        engine = Engine(scheduler, context)
        presence = Presence(warming=settings.warming_timeout is not None)
        layout = f"{intake.model.digest}, {LAYOUT}"
        snapshots = Snapshots(scheduler, context, layout, shape.cell_bytes)
        engine_pb2_grpc.add_EngineServiceServicer_to_server(
            EngineService(engine, intake, presence), server.grpc
        )
        warming_pb2_grpc.add_WarmingServiceServicer_to_server(
            WarmingService(engine, intake, presence, scheduler.cache, snapshots), server.grpc
        )
        log.info(
            "engine loaded",
            model=settings.name,
            threads=settings.threads,
            **dataclasses.asdict(limits),
        )
        await _run(settings, server, presence, engine, step_thread)
        log.info(
            "engine stopped",
            model=settings.name,
            step_seconds=round(engine.step_seconds, 3),
            decode_seconds=round(context.decode_seconds, 3),
        )


def _intake(name: str, digest: str, model: Model, limits: Limits) -> Intake:
    description = api.Model(
        name=name,
        digest=digest,
        max_input_length=limits.max_input_length,
        max_total_tokens=limits.max_total_tokens,
    )
    vocabulary = model.vocabulary()
    template = ChatTemplate(vocabulary.chat_template, vocabulary.bos_text, vocabulary.eos_text)
    return Intake(Prompts(Tokenizer(vocabulary), template, description), vocabulary, description)


async def _run(
    settings: EngineSettings, server: Server, presence: Presence, engine: Engine, thread: Executor
) -> None:
    def obey(order: lifecycle.Order) -> None:
        if "threads" in order:
            engine.set_threads(order["threads"])
        if "cores_lock" in order:
            engine.share_cores(order["cores_lock"])

    lifecycle.follow_orders(obey)
    stop = lifecycle.stop_on_signal()
    steps = asyncio.get_running_loop().run_in_executor(thread, engine.run)
    steps.add_done_callback(lambda _: stop.set())
    try:
        await server.start()
        opening = asyncio.create_task(_open(server, presence, settings.warming_timeout or 0))
        watchdog = asyncio.create_task(exit_if_hung(engine))
        await stop.wait()
        opening.cancel()
        await server.begin_drain()
        await presence.drain(0 if steps.done() else settings.drain_timeout)
        watchdog.cancel()
    finally:
        await server.stop()
        engine.stop()
        await steps


async def _open(server: Server, presence: Presence, timeout_seconds: float) -> None:
    await presence.open_by(timeout_seconds, on_tcp=not socket_path(server.address))
    await server.set_serving(True)
    # Only once a router knows of us may `up` drain the engine that we replace.
    await presence.until(lambda: presence.visitors["router"] > 0)
    lifecycle.tell_supervisor(lifecycle.READY)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for shard in shards(path):
        with shard.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return f"sha256:{digest.hexdigest()}"
