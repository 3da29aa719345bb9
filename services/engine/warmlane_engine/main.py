"""Loads a model and serves it until told to stop."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Coroutine
from concurrent.futures import Executor, ThreadPoolExecutor

import structlog

from warmlane.internal.v1 import engine_pb2, engine_pb2_grpc, warming_pb2, warming_pb2_grpc
from warmlane.v1 import inference_pb2 as api
from warmlane_common import lifecycle
from warmlane_common.config.schema import EngineSettings
from warmlane_common.rpc import engine_key, tls
from warmlane_common.rpc.addresses import socket_path
from warmlane_common.rpc.grpc_server import Server
from warmlane_engine import assembly
from warmlane_engine.backend.kernels.choice import use_best_kernels
from warmlane_engine.backend.kernels.library import STOCK
from warmlane_engine.backend.model import Model
from warmlane_engine.limits import as_loaded, describe, resolve_limits
from warmlane_engine.loading import Shards, load_weights
from warmlane_engine.loop.step_loop import StepLoop
from warmlane_engine.loop.watchdog import exit_if_hung
from warmlane_engine.models import cache
from warmlane_engine.models.facts import digest_of, measured
from warmlane_engine.rpc.link import EngineService
from warmlane_engine.rpc.readiness import Readiness

log = structlog.get_logger()


async def serve(settings: EngineSettings, first_order: lifecycle.Order) -> None:
    lifecycle.exit_on_sigterm()
    with tls.using(settings.internal_tls):
        await _serve(settings, first_order)


async def _serve(settings: EngineSettings, first_order: lifecycle.Order) -> None:
    engine_key.require_for_tcp(settings.listen)
    server = Server(
        engine_pb2.DESCRIPTOR.services_by_name["EngineService"].full_name,
        settings.listen,
        max_message_bytes=-1,
        other_names=[warming_pb2.DESCRIPTOR.services_by_name["WarmingService"].full_name],
        certificates=tls.certificates_for(settings.listen),
        health_address=settings.health_listen,
        interceptors=[engine_key.Guard()],
    )
    path, own_shape = measured(settings.model)
    draft_path, draft_shape = measured(settings.draft) if settings.draft else (None, None)
    shape = as_loaded(own_shape, settings, draft_shape)
    limits = resolve_limits(settings, shape, settings.memory_budget)
    digest = asyncio.get_running_loop().run_in_executor(None, digest_of, path)
    assemble = assembly.BY_TASK[shape.task]

    # OpenMP keeps a pool for each thread that computes, and two pools would share the cores.
    with contextlib.ExitStack() as scope, ThreadPoolExecutor(1, "steps") as step_thread:
        choice = step_thread.submit(use_best_kernels, settings.threads, cache.home())
        kernels = await asyncio.wrap_future(choice)
        shards = Shards(settings.sharded, first_order.get("cpus", []))
        folder = first_order.get("weights_folder", "")
        model = scope.enter_context(load_weights(path, await digest if folder else "", folder))
        draft = scope.enter_context(Model(draft_path, load="weights")) if draft_path else None
        served = api.Model(name=settings.name, digest=await digest, **describe(shape, limits))
        loaded = assembly.Loaded(model, draft, served, limits, shards.count)
        async with assemble(settings, loaded, step_thread) as parts:
            loop, backend, preparer, decoder, readiness, warming, billing, adapters = parts
            await adapters.update(first_order.get("adapters", settings.adapters))
            engine_pb2_grpc.add_EngineServiceServicer_to_server(
                EngineService(loop, preparer, decoder, readiness, billing, kernels.name, adapters),
                server.grpc,
            )
            warming_pb2_grpc.add_WarmingServiceServicer_to_server(warming, server.grpc)
            log.info(
                "engine loaded",
                model=settings.name,
                threads=settings.threads,
                kernels=kernels.name,
                shards=shards.count,
                own_kernels=kernels.name != STOCK,  # A released field.
                **dataclasses.asdict(limits),
            )
            await _run(settings, server, parts, shards, step_thread)
            log.info(
                "engine stopped",
                model=settings.name,
                step_seconds=round(loop.step_seconds, 3),
                decode_seconds=round(backend.decode_seconds, 3),
            )


async def _run(
    settings: EngineSettings,
    server: Server,
    parts: assembly.Parts,
    shards: Shards,
    thread: Executor,
) -> None:
    loop, readiness = parts.step_loop, parts.readiness
    updates: set[asyncio.Task[None]] = set()

    def start(update: Coroutine[None, None, None]) -> None:
        updates.add(task := asyncio.create_task(update))
        task.add_done_callback(updates.discard)

    def obey(order: lifecycle.Order) -> None:
        if "adapters" in order:
            start(parts.adapters.update(order["adapters"]))
        if "cpus" in order:
            start(loop.between_steps(lambda: shards.move_to(order["cpus"])))
        if "threads" in order:
            loop.set_threads(order["threads"])
        if "cores_lock" in order:
            loop.share_cores(order["cores_lock"])

    lifecycle.follow_orders(obey)
    stop = lifecycle.stop_on_signal()
    steps = asyncio.get_running_loop().run_in_executor(thread, loop.run)
    steps.add_done_callback(lambda _: stop.set())
    watchdog = asyncio.create_task(exit_if_hung(loop))
    try:
        await server.start()
        opening = asyncio.create_task(_open(server, readiness, loop, settings.warming_timeout))
        await stop.wait()
        opening.cancel()
        await server.begin_drain()
        await readiness.drain(0 if steps.done() else settings.drain_timeout)
    finally:
        await server.stop()
        await parts.adapters.update({})  # It waits for one that is being read from the model.
        loop.stop()
        await steps
        watchdog.cancel()


async def _open(
    server: Server, readiness: Readiness, loop: StepLoop, timeout_seconds: float | None
) -> None:
    await readiness.open_by(timeout_seconds or 0, on_tcp=not socket_path(server.address))
    loop.reclaim_threads()  # Warm-up shared the cores with everything else that was starting.
    await server.set_serving(True)
    # Only once a router knows of us may `up` drain the engine that we replace.
    await readiness.until(lambda: readiness.peers["router"] > 0)
    lifecycle.tell_supervisor(lifecycle.READY)
