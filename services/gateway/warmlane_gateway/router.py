"""The gateway's connection to its router, and the calls that it makes there for one caller."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from warmlane._errors import translated_errors
from warmlane._tls import channel_credentials
from warmlane.client import WarmlaneError
from warmlane.v1 import inference_pb2 as api
from warmlane.v1.inference_pb2_grpc import InferenceServiceStub
from warmlane_common.errors import Reason, UserError
from warmlane_common.requests import MAX_REQUEST_BYTES
from warmlane_common.rpc.grpc_channel import OPTIONS
from warmlane_common.rpc.router_address import RouterAddress
from warmlane_gateway.errors import too_large

if TYPE_CHECKING:
    from warmlane.v1.inference_pb2_grpc import InferenceServiceAsyncStub

Response = TypeVar("Response")
Request = TypeVar("Request", api.GenerateRequest, api.TokenizeRequest, api.EmbedRequest)
Chunks = AsyncGenerator[tuple[int, api.GenerateStreamResponse], None]

_PROBE_SECONDS = 5.0


class Router:
    def __init__(self, address: RouterAddress, channel: grpc.aio.Channel) -> None:
        self.address = address
        self.stub = cast("InferenceServiceAsyncStub", InferenceServiceStub(channel))
        self._channel = channel
        self._health: Any = health_pb2_grpc.HealthStub(channel)
        self._asking = asyncio.Lock()
        self._disconnected: asyncio.Task[None] | None = None

    async def is_serving(self) -> bool:
        with contextlib.suppress(grpc.RpcError):
            health = await self._health.Check(
                health_pb2.HealthCheckRequest(), timeout=_PROBE_SECONDS
            )
            return bool(health.status == health_pb2.HealthCheckResponse.SERVING)
        return False

    async def demands_keys(self) -> bool:
        """A yes holds for the connection, since only a restart takes away a router's tenants."""
        if self._is_known_to_demand_keys:
            return True
        # Callers that arrive together share one question, and one wait for a frozen router.
        deadline = asyncio.get_running_loop().time() + _PROBE_SECONDS
        async with self._asking:
            if self._is_known_to_demand_keys:
                return True
            try:
                with translated_errors():
                    seconds = deadline - asyncio.get_running_loop().time()
                    await self.stub.ListModels(api.ListModelsRequest(), timeout=seconds)
            except WarmlaneError as error:
                if error.reason != Reason.INVALID_KEY:
                    raise
                change = self._channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
                self._disconnected = asyncio.create_task(change)
                return True
        return False

    @property
    def _is_known_to_demand_keys(self) -> bool:
        return bool(self._disconnected and not self._disconnected.done())


@contextlib.asynccontextmanager
async def connect(router: RouterAddress) -> AsyncIterator[Router]:
    try:
        trust = channel_credentials(router.address, router.tls, router.ca_file)
    except ValueError as error:
        raise UserError(str(error)) from error
    async with (
        grpc.aio.secure_channel(router.address, trust, OPTIONS)
        if trust
        else grpc.aio.insecure_channel(router.address, OPTIONS)
    ) as channel:
        yield Router(router, channel)


class Calls:
    """Each raises WarmlaneError. However one ends, it leaves no work running."""

    def __init__(self, router: Router, metadata: Sequence[tuple[str, str]]) -> None:
        self.request_id = ""  # The router's, of the first call that it has answered.
        self._stub = router.stub
        self._metadata = tuple(metadata)

    async def generate(self, requests: Sequence[api.GenerateRequest]) -> list[api.GenerateResponse]:
        calls = [self._stub.Generate(r, metadata=self._metadata) for r in [*map(_fit, requests)]]
        try:
            return await asyncio.gather(*map(self._answer, calls))
        finally:
            for call in calls:
                call.cancel()

    async def stream(self, requests: Sequence[api.GenerateRequest]) -> Chunks:
        """Yields each chunk as it comes, with the index of its request. Close it after use."""
        start = self._stub.GenerateStream
        calls = [start(request, metadata=self._metadata) for request in [*map(_fit, requests)]]
        reads: dict[asyncio.Task[Any], int] = {}
        try:
            with translated_errors():
                if len(calls) == 1:  # The usual case needs no task for each token.
                    async for chunk in calls[0]:
                        self.request_id = self.request_id or chunk.request_id
                        yield 0, chunk
                    return
                reads = {asyncio.create_task(call.read()): n for n, call in enumerate(calls)}
                while reads:
                    done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
                    for read, news in [(read, read.result()) for read in done]:
                        index = reads.pop(read)
                        if news is not grpc.aio.EOF:
                            reads[asyncio.create_task(calls[index].read())] = index
                            self.request_id = self.request_id or news.request_id
                            yield index, news
        finally:
            for call in calls:
                call.cancel()
            for read in reads:
                read.cancel()
            await asyncio.gather(*reads, return_exceptions=True)

    async def tokenize(self, request: api.TokenizeRequest) -> api.TokenizeResponse:
        return await self._answer(self._stub.Tokenize(_fit(request), metadata=self._metadata))

    async def embed(self, request: api.EmbedRequest) -> api.EmbedResponse:
        return await self._answer(self._stub.Embed(_fit(request), metadata=self._metadata))

    async def models(self) -> Sequence[api.Model]:
        call = self._stub.ListModels(api.ListModelsRequest(), metadata=self._metadata)
        return (await self._answer(call)).models

    async def _answer(self, call: "grpc.aio.UnaryUnaryCall[Any, Response]") -> Response:
        with translated_errors():
            response = await call
        trailers = await call.trailing_metadata()
        self.request_id = self.request_id or str(trailers.get("x-request-id", ""))
        return response


def _fit(request: Request) -> Request:
    """The router would refuse it too, but only after we had sent it once for each choice."""
    if (size := request.ByteSize()) > MAX_REQUEST_BYTES:
        limit = f"the limit is {MAX_REQUEST_BYTES:,}"
        raise too_large(f"the request holds {size:,} bytes; {limit}. Shorten it.")
    return request
