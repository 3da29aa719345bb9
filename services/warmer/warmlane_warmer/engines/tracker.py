"""Tracks the engine at one address: warms it up, learns from it, and saves when it drains."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator

import grpc
import structlog

from warmlane.internal.v1.warming_pb2 import WatchResponse
from warmlane_common.rpc import engine_key
from warmlane_common.rpc.grpc_channel import handshake_fault, internal_channel
from warmlane_warmer import LAST_SAVE_SECONDS
from warmlane_warmer.engines import shadowing
from warmlane_warmer.engines.connection import Connection
from warmlane_warmer.engines.learning import learn_and_save
from warmlane_warmer.engines.warm_up import warm_up
from warmlane_warmer.engines.warmer_state import WarmerState

log = structlog.get_logger()

_POLL_SECONDS = 2.0
_WARM_UP_ATTEMPTS = 2


class EngineTracker:
    def __init__(self, state: WarmerState, address: str) -> None:
        self._state = state
        self._address = address
        self._drained = False
        self._unfinished_warm_ups = 0
        self._adapters: dict[str, Connection] = {}  # By name and digest.
        self._cold: set[Connection] = set()  # Adapters that have not been warmed.

    async def run(self) -> None:
        state, address = self._state, self._address
        away_since = time.monotonic()
        try:
            while True:
                # A new channel each time, since gRPC's backoff would add to an engine's start.
                async with internal_channel(address) as channel:
                    if await self._track(Connection(address, channel)):
                        away_since = time.monotonic()
                await asyncio.sleep(min(max(0.05, (time.monotonic() - away_since) / 100), 1))
        finally:
            state.loading.discard(address)
            state.problems.pop(address, None)

    async def _track(self, engine: Connection) -> bool:
        """Returns once the engine has gone or drained, with whether it had answered at all."""
        state, address = self._state, self._address
        try:
            async with engine.watch() as changes:
                if not (first := await anext(changes, None)):
                    return False
                state.loading.discard(address)
                state.report(address, [])
                if first.draining and self._drained:
                    return False
                engine.status, state.connections[address] = first, engine
                await self._follow(engine, changes)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                state.loading.discard(address)
                state.report(address, [f"{address} refuses the warmer's {engine_key.VARIABLE}."])
            elif fault := await handshake_fault(address):
                state.loading.discard(address)
                state.report(address, [f"the warmer's handshake with {address} failed: {fault}"])
        finally:
            self._follow_adapters(engine, WatchResponse())
            if state.connections.get(address) is engine:
                del state.connections[address]
        return bool(engine.model)

    async def _follow(self, engine: Connection, changes: AsyncIterator[WatchResponse]) -> None:
        async with asyncio.TaskGroup() as tasks:
            work: asyncio.Task[None] | None = None
            with contextlib.suppress(grpc.aio.AioRpcError):
                self._follow_adapters(engine, engine.status)
                while not engine.status.draining:
                    phase = self._warm if engine.status.warming else self._serve
                    work = tasks.create_task(phase(engine))
                    if not (change := await anext(changes, None)):
                        break
                    engine.status = change
                    work.cancel()
                    self._follow_adapters(engine, change)
                    if not change.warming:
                        self._unfinished_warm_ups = 0
            if work:
                work.cancel()
        self._drained = engine.status.draining
        if self._drained:
            await asyncio.gather(*(save_last(self._state, each) for each in self._all(engine)))

    def _all(self, engine: Connection) -> list[Connection]:
        return [engine, *self._adapters.values()]

    def _follow_adapters(self, engine: Connection, status: WatchResponse) -> None:
        """To the rest of the warmer, each adapter is an engine with a model of its own."""
        listed = {f"{self._address} {a.model.name} {a.model.digest}": a for a in status.adapters}
        for key in self._adapters.keys() - listed.keys():
            self._cold.discard(self._adapters.pop(key))
            del self._state.connections[key]
        for key, own in listed.items():
            if key not in self._adapters:
                self._state.connections[key] = self._adapters[key] = engine.for_adapter(
                    own.model.name
                )
                self._cold.add(self._adapters[key])
            own.warming, own.draining = status.warming, status.draining
            self._adapters[key].status = own

    async def _warm_each(self, engines: list[Connection]) -> None:
        for engine in engines:
            try:
                await self._state.work.run(functools.partial(warm_up, self._state, engine))
            except grpc.aio.AioRpcError as error:
                log.warning("warm-up failed", model=engine.model, status=error.code().name)
            self._cold.discard(engine)

    async def _warm(self, engine: Connection) -> None:
        self._unfinished_warm_ups += 1
        # Warm-up may be what crashes the engine, so after repeated failures it opens cold.
        if self._unfinished_warm_ups <= _WARM_UP_ATTEMPTS:
            await self._warm_each(self._all(engine))
        self._cold.clear()
        with contextlib.suppress(grpc.aio.AioRpcError):
            await engine.open()

    async def _serve(self, engine: Connection) -> None:
        state = self._state
        async with asyncio.TaskGroup() as tasks:
            for each in self._all(engine):
                replaying = functools.partial(shadowing.replay_forever, state, each)
                tasks.create_task(state.work.run(replaying))
            await self._warm_each(list(self._cold))
            while True:
                for each in self._all(engine):
                    await _save(state, each)
                await asyncio.sleep(_POLL_SECONDS)


async def save_last(state: WarmerState, engine: Connection) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(_save(state, engine), LAST_SAVE_SECONDS)


async def _save(state: WarmerState, engine: Connection) -> None:
    try:
        await state.work.run(lambda: learn_and_save(state, engine))
    except grpc.aio.AioRpcError as error:
        if error.code() is not grpc.StatusCode.UNAVAILABLE:  # The Watch RPC handles a lost engine.
            log.warning("learning failed", model=engine.model, status=error.code().name)
