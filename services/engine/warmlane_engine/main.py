"""Loads a model and serves it until told to stop."""

import asyncio
import contextlib
import dataclasses
import hashlib
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import structlog

from warmlane.internal.v1 import engine_pb2, engine_pb2_grpc
from warmlane.v1 import inference_pb2 as api
from warmlane_common import engine_key, lifecycle
from warmlane_common.config import EngineSettings
from warmlane_common.grpc_server import Server
from warmlane_engine.backend.context import Context
from warmlane_engine.backend.model import Model
from warmlane_engine.engine import Engine
from warmlane_engine.limits import resolve_limits
from warmlane_engine.models.pull import pull
from warmlane_engine.models.shards import shards
from warmlane_engine.prompts import Prompts
from warmlane_engine.scheduling.scheduler import Scheduler
from warmlane_engine.service import EngineService
from warmlane_engine.template import ChatTemplate
from warmlane_engine.tokenizer import Tokenizer

log = structlog.get_logger()


async def serve(settings: EngineSettings) -> None:
    engine_key.require_for_tcp(settings.listen)
    name = engine_pb2.DESCRIPTOR.services_by_name["EngineService"].full_name
    server = Server(name, settings.listen, max_message_bytes=-1)
    path = pull(settings.model)
    with Model(path, load="shape") as model:
        limits = resolve_limits(settings, model.shape(), settings.memory_budget)
    loop = asyncio.get_running_loop()
    digest = loop.run_in_executor(None, _digest, path)

    with (
        Model(path, load="weights") as model,
        Context(model, limits, settings.threads) as context,
        # OpenMP keeps a pool for each thread that computes, and two pools would share the cores.
        ThreadPoolExecutor(1, "steps") as step_thread,
    ):
        vocabulary = model.vocabulary()
        description = api.Model(
            name=settings.name,
            digest=await digest,
            max_input_length=limits.max_input_length,
            max_total_tokens=limits.max_total_tokens,
        )
        template = ChatTemplate(vocabulary.chat_template, vocabulary.bos_text, vocabulary.eos_text)
        prompts = Prompts(Tokenizer(vocabulary), template, description)
        costs = await loop.run_in_executor(step_thread, context.calibrate)
        engine = Engine(Scheduler(limits, costs, settings.threads), context)
        service = EngineService(engine, prompts, vocabulary, description)
        engine_pb2_grpc.add_EngineServiceServicer_to_server(service, server.grpc)
        log.info(
            "engine loaded",
            model=settings.name,
            threads=settings.threads,
            **dataclasses.asdict(limits),
        )
        await _run(server, service, engine, step_thread, settings.drain_timeout)


async def _run(
    server: Server,
    service: EngineService,
    engine: Engine,
    step_thread: Executor,
    drain_seconds: float,
) -> None:
    def obey(order: lifecycle.Order) -> None:
        if "threads" in order:
            engine.set_threads(order["threads"])

    lifecycle.follow_orders(obey)
    stop = lifecycle.stop_on_signal()
    steps = asyncio.get_running_loop().run_in_executor(step_thread, engine.run)
    steps.add_done_callback(lambda _: stop.set())
    try:
        await server.start()
        await server.set_serving(True)
        await stop.wait()
        await server.begin_drain()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(service.drain(), 0 if steps.done() else drain_seconds)
    finally:
        await server.stop()
        engine.stop()
        await steps
        await asyncio.to_thread(service.close)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for shard in shards(path):
        with shard.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return f"sha256:{digest.hexdigest()}"
