"""The warmer's RPCs to one engine process. Each may raise AioRpcError."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import cast

import grpc
from opentelemetry import trace
from opentelemetry.context import Context

from warmlane.internal.v1 import warming_pb2 as wire
from warmlane.internal.v1 import warming_pb2_grpc as stubs
from warmlane.internal.v1.warmer_pb2 import Sample
from warmlane_common.telemetry import tracing
from warmlane_warmer.storage.prefixes import Key, UseMeter

_RPC_SECONDS = 30.0  # An engine answers between steps, which take about half a second.
_FORGET_SECONDS = 5.0
_QUEUED_SHADOWS = 16


class Connection:
    """For the engine's own model, or for one of its adapters."""

    def __init__(self, address: str, channel: grpc.aio.Channel, adapter: str = "") -> None:
        self.adapter = adapter
        self._channel = channel
        self.address = address
        self.status = wire.WatchResponse()
        self.meter = UseMeter()
        self.own_replays = 0  # While above 0, a rise in heat may come from our own replays.
        self.token_bytes = 0.0  # Snapshot bytes per token, known after the first piece.
        self.shadows: deque[Sample] = deque(maxlen=_QUEUED_SHADOWS)
        self.has_shadows = asyncio.Event()
        self._stub = cast("stubs.WarmingServiceAsyncStub", stubs.WarmingServiceStub(channel))

    @property
    def model(self) -> str:
        return self.status.model.name

    @property
    def serving(self) -> bool:
        return not (self.status.warming or self.status.draining)

    def for_adapter(self, name: str) -> "Connection":
        return Connection(self.address, self._channel, name)

    def traced(
        self, name: str, purpose: str, cause: Mapping[str, str] | None = None
    ) -> contextlib.AbstractContextManager[trace.Span]:
        """Starts a new trace for work on this engine, linked to the trace of its `cause`."""
        attributes = {
            "warmlane.purpose": purpose,
            "warmlane.engine": self.address,
            "gen_ai.response.model": self.model,
        }
        links = tracing.links_to(cause or {})
        span = tracing.tracer.start_span(name, Context(), attributes=attributes, links=links)
        return tracing.scope(span)

    @contextlib.asynccontextmanager
    async def watch(self) -> AsyncIterator[AsyncIterator[wire.WatchResponse]]:
        rpc = self._stub.Watch(wire.WatchRequest())
        try:
            yield aiter(rpc)
        finally:
            rpc.cancel()

    async def open(self) -> None:
        await self._stub.Open(wire.OpenRequest(), timeout=_RPC_SECONDS)

    async def replay(self, replay: wire.ReplayRequest, seconds: float) -> bool:
        """False if the model refuses the prompt."""
        replay.adapter = self.adapter
        replay.trace_context.update(tracing.carrier(trace.get_current_span()))
        try:
            await self._stub.Replay(replay, timeout=seconds)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                return False
            raise
        return True

    async def hot_set(self) -> dict[Key, wire.Prefix]:
        request = wire.ListPrefixesRequest(adapter=self.adapter)
        listing = await self._stub.ListPrefixes(request, timeout=_RPC_SECONDS)
        listed: dict[Key, wire.Prefix] = {}
        for prefix in listing.prefixes:
            text = prefix.request.SerializeToString(deterministic=True)
            listed.setdefault(Key(prefix.tenant, self.model, text), prefix)
        return listed

    async def save_piece(self, prefix: wire.Prefix, start: int) -> wire.Piece:
        request = wire.SavePieceRequest(
            tenant=prefix.tenant, token_ids=prefix.token_ids, start=start, adapter=self.adapter
        )
        saved = await self._stub.SavePiece(request, timeout=_RPC_SECONDS)
        return saved.piece

    async def load_piece(self, request: wire.LoadPieceRequest) -> None:
        request.adapter = self.adapter
        await self._stub.LoadPiece(request, timeout=_RPC_SECONDS)

    async def forget(self, tenant: str) -> None:
        """Drops its queued shadows too, even if the RPC fails."""
        request = wire.ForgetRequest(tenant=tenant)
        try:
            await self._stub.Forget(request, timeout=_FORGET_SECONDS)
        finally:
            self.shadows = deque((s for s in self.shadows if s.tenant != tenant), _QUEUED_SHADOWS)
