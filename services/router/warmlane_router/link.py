"""The router's end of the stream that it shares with one engine."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, cast

import grpc
import structlog

from warmlane.internal.v1 import engine_pb2 as wire
from warmlane.internal.v1 import engine_pb2_grpc
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason, RequestError
from warmlane_common.grpc_channel import internal_channel
from warmlane_router.generation import EngineLost, Generation

if TYPE_CHECKING:
    from warmlane.internal.v1.engine_pb2_grpc import EngineServiceAsyncStub

_Stream = grpc.aio.StreamStreamCall[wire.LinkRequest, wire.LinkResponse]
log = structlog.get_logger()


class Link:
    def __init__(self, address: str, on_change: Callable[[], None]) -> None:
        self.address = address
        self.model: api.Model | None = None  # Set while the engine takes work.
        self._on_change = on_change
        self._channel = internal_channel(address)
        self._stub = cast(
            "EngineServiceAsyncStub", engine_pb2_grpc.EngineServiceStub(self._channel)
        )
        self._ids = itertools.count(1)
        self._open: dict[int, tuple[Generation, asyncio.Event]] = {}
        self._unsent = wire.LinkRequest()
        self._has_unsent = asyncio.Event()

    async def run(self) -> None:
        """Keeps the link up until cancelled."""
        async with self._channel:
            while True:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await self._exchange(self._stub.Link(wait_for_ready=True))
                await asyncio.sleep(0.1)

    @contextlib.asynccontextmanager
    async def generating(self, generation: Generation) -> AsyncIterator[None]:
        """Runs a generation on this engine. Leaving the scope stops it and awaits its usage."""
        submission, ended = generation.submission(), asyncio.Event()
        submission.id = next(self._ids)
        self._open[submission.id] = generation, ended
        self._unsent.submissions.append(submission)
        self._has_unsent.set()
        try:
            yield
        finally:
            if not ended.is_set():
                self._unsent.cancellations.append(submission.id)
                self._has_unsent.set()
                await ended.wait()

    async def tokenize(self, request: api.TokenizeRequest) -> list[int]:
        try:
            response = await self._stub.Tokenize(wire.TokenizeRequest(request=request))
        except grpc.aio.AioRpcError as error:
            raise RequestError(Reason.NO_ENGINE, "the engine went away. Retry.") from error
        if response.HasField("refused"):
            raise RequestError(Reason(response.refused.reason), response.refused.message)
        return list(response.token_ids)

    async def _exchange(self, stream: _Stream) -> None:
        writer = asyncio.create_task(self._write_all(stream))
        try:
            async for response in stream:
                self._receive(response)
                if self.model is None and not self._open:
                    break  # Hanging up tells a draining engine that it may exit.
        finally:
            writer.cancel()
            stream.cancel()
            self._set_model(None)
            self._unsent = wire.LinkRequest()
            while self._open:
                _, (generation, ended) = self._open.popitem()
                generation.fail(EngineLost())
                ended.set()

    async def _write_all(self, stream: _Stream) -> None:
        # The reader sees the same failure, and deals with it.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while await self._has_unsent.wait():
                self._has_unsent.clear()
                request, self._unsent = self._unsent, wire.LinkRequest()
                await stream.write(request)

    def _receive(self, response: wire.LinkResponse) -> None:
        if response.draining:
            self._set_model(None)
        elif response.HasField("model"):
            self._set_model(response.model)
        for progress in response.progress:
            generation, ended = self._open[progress.id]
            generation.receive(progress)
            if progress.HasField("end"):
                del self._open[progress.id]
                ended.set()

    def _set_model(self, model: api.Model | None) -> None:
        if described := model or self.model:
            event = "engine linked" if model else "engine unlinked"
            log.info(event, model=described.name, engine=self.address)
            self.model = model
            self._on_change()
