"""Replays samples of live traffic on the engines that would get it next."""

import contextlib

import grpc

from warmlane.internal.v1.warmer_pb2 import Sample
from warmlane.internal.v1.warming_pb2 import ReplayRequest
from warmlane_warmer.engines.connection import Connection
from warmlane_warmer.engines.warmer_state import WarmerState
from warmlane_warmer.tenants import cache_of

_REPLAY_SECONDS = 30.0  # On a busy engine, a shadow then gives way to a newer one.


def offer(state: WarmerState, sample: Sample) -> None:
    """Queues the sample for each engine that lacks it. A full queue drops its oldest."""
    if cache_of(state.config, sample.tenant) == "off":
        return
    for engine in state.connections.values():
        # The first of its models is the one that served it.
        has_it = engine.address == sample.engine and engine.model == sample.models[0]
        if engine.serving and engine.model in sample.models and not has_it:
            own = Sample()
            own.CopyFrom(sample)  # A part of a message would keep the whole batch in memory.
            engine.shadows.append(own)
            engine.has_shadows.set()


async def replay_forever(state: WarmerState, engine: Connection) -> None:
    while True:
        while not engine.shadows:
            engine.has_shadows.clear()
            await engine.has_shadows.wait()
        with contextlib.suppress(grpc.aio.AioRpcError):
            await _replay(state, engine, engine.shadows.pop())


async def _replay(state: WarmerState, engine: Connection, sample: Sample) -> None:
    replay = ReplayRequest(tenant=sample.tenant, request=sample.request, shadow=True)
    with engine.traced("shadow", purpose="shadow", cause=sample.trace_context):
        if await engine.replay(replay, _REPLAY_SECONDS):
            state.shadowed_requests += 1
