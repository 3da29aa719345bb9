"""The gateway's connection to its router, and the RPCs that it makes there for one caller."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from warmlane.client import WarmlaneError, tls_credentials
from warmlane.v1 import inference_pb2 as api
from warmlane.v1 import inference_pb2_grpc as stubs
from warmlane_common.errors import Reason, UserError
from warmlane_common.rpc.grpc_channel import OPTIONS
from warmlane_common.rpc.router_address import RouterAddress
from warmlane_gateway.allowances import Allowance

Response = TypeVar("Response", bound=Message)
Rpc = TypeVar("Rpc", bound=grpc.aio.Call)
Chunks = AsyncGenerator[tuple[int, api.GenerateStreamResponse], None]

_PROBE_SECONDS = 5.0
_MOST_KEYS = 4096
# What an RPC holds: gRPC's state, copies of its request, and its response, parsed.
_RPC_BYTES, _REQUEST_COPIES, _RESPONSE_COPIES = 2**15, 3, 6


class Router:
    def __init__(self, address: RouterAddress, channel: grpc.aio.Channel) -> None:
        self.address = address
        self.stub = cast("stubs.InferenceServiceAsyncStub", stubs.InferenceServiceStub(channel))
        self._channel = channel
        self._health: Any = health_pb2_grpc.HealthStub(channel)
        self._asking = asyncio.Lock()
        self._disconnected: asyncio.Task[None] | None = None
        self._known_keys: dict[str, None] = {}  # Digests, oldest first.
        self._checking = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def check_key(self, digest: str, metadata: Sequence[tuple[str, str]]) -> None:
        """Raises grpc.RpcError unless the router took this key the last time that it saw it."""
        if digest in self._known_keys:
            return
        async with self._checking.setdefault(digest, asyncio.Lock()):
            if digest not in self._known_keys:
                request = api.ListModelsRequest()
                await self.stub.ListModels(request, metadata=tuple(metadata))
                self._known_keys[digest] = None
                if len(self._known_keys) > _MOST_KEYS:
                    self.forget_key(next(iter(self._known_keys)))

    def forget_key(self, digest: str) -> None:
        self._known_keys.pop(digest, None)

    async def is_serving(self) -> bool:
        with contextlib.suppress(grpc.RpcError):
            health = await self._health.Check(
                health_pb2.HealthCheckRequest(), timeout=_PROBE_SECONDS
            )
            return bool(health.status == health_pb2.HealthCheckResponse.SERVING)
        return False

    async def demands_keys(self) -> bool:
        """True is cached until the connection ends: only a restart removes all tenants."""
        # Concurrent callers share one RPC, and a frozen router delays each by one timeout at most.
        deadline = asyncio.get_running_loop().time() + _PROBE_SECONDS
        async with self._asking:
            if self._disconnected and not self._disconnected.done():
                return True
            try:
                seconds = deadline - asyncio.get_running_loop().time()
                await self.stub.ListModels(api.ListModelsRequest(), timeout=seconds)
            except grpc.RpcError as error:
                if WarmlaneError.from_rpc_error(error).reason != Reason.INVALID_KEY:
                    raise
                change = self._channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
                self._disconnected = asyncio.create_task(change)
                return True
        return False


@contextlib.asynccontextmanager
async def connect(router: RouterAddress) -> AsyncIterator[Router]:
    try:
        trust = tls_credentials(router.ca_file) if router.uses_tls else None
    except ValueError as error:
        raise UserError(str(error)) from error
    async with (
        grpc.aio.secure_channel(router.address, trust, OPTIONS)
        if trust
        else grpc.aio.insecure_channel(router.address, OPTIONS)
    ) as channel:
        yield Router(router, channel)


class Rpcs:
    """The RPCs of one HTTP request. A method that raises grpc.RpcError leaves no work running."""

    def __init__(
        self, router: Router, metadata: Sequence[tuple[str, str]], allowance: Allowance
    ) -> None:
        self.request_id = ""  # The router's id for the first RPC that it answered.
        self.received_bytes = 0
        self.most_at_once = 0
        self.metadata = tuple(metadata)
        self._stub = router.stub
        self._allowance = allowance

    async def generate(self, requests: Sequence[api.GenerateRequest]) -> list[api.GenerateResponse]:
        async with self._started(self._stub.Generate, requests) as rpcs:
            return await asyncio.gather(*map(self._answer, rpcs))

    async def stream(self, requests: Sequence[api.GenerateRequest]) -> Chunks:
        """Yields each chunk as it comes, with the index of its request. Close it after use."""
        async with self._started(self._stub.GenerateStream, requests) as rpcs:
            if len(rpcs) == 1:  # The usual case needs no task for each token.
                async for chunk in rpcs[0]:
                    self.request_id = self.request_id or chunk.request_id
                    yield 0, chunk
                return
            reads: dict[asyncio.Task[Any], int]
            reads = {asyncio.create_task(rpc.read()): n for n, rpc in enumerate(rpcs)}
            try:
                while reads:
                    done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
                    for read, chunk in [(read, read.result()) for read in done]:
                        index = reads.pop(read)
                        if chunk is not grpc.aio.EOF:
                            reads[asyncio.create_task(rpcs[index].read())] = index
                            self.request_id = self.request_id or chunk.request_id
                            yield index, chunk
            finally:
                for read in reads:
                    read.cancel()
                await asyncio.gather(*reads, return_exceptions=True)

    async def tokenize(self, request: api.TokenizeRequest) -> api.TokenizeResponse:
        return await self._one(self._stub.Tokenize, request)

    async def embed(self, request: api.EmbedRequest) -> api.EmbedResponse:
        return await self._one(self._stub.Embed, request)

    async def detokenize(self, request: api.DetokenizeRequest) -> api.DetokenizeResponse:
        return await self._one(self._stub.Detokenize, request)

    async def rerank(self, request: api.RerankRequest) -> api.RerankResponse:
        return await self._one(self._stub.Rerank, request)

    async def feedback(self, request: api.FeedbackRequest) -> api.FeedbackResponse:
        return await self._one(self._stub.Feedback, request)

    async def models(self) -> Sequence[api.Model]:
        rpc = self._stub.ListModels(api.ListModelsRequest(), metadata=self.metadata)
        return (await self._answer(rpc)).models

    async def _one(
        self, method: "Callable[..., grpc.aio.UnaryUnaryCall[Any, Response]]", request: Message
    ) -> Response:
        async with self._started(method, [request]) as (rpc,):
            return await self._answer(rpc)

    @contextlib.asynccontextmanager
    async def _started(
        self, method: Callable[..., Rpc], requests: Sequence[Message]
    ) -> AsyncIterator[list[Rpc]]:
        """Leaving the scope cancels the RPCs that have not ended."""
        self.most_at_once = len(requests)
        rpcs: list[Rpc] = []
        try:
            for request in requests:
                if rpcs:  # Each is serialized on the event loop, which serves others in between.
                    await asyncio.sleep(0)
                self._allowance.hold(_RPC_BYTES + _REQUEST_COPIES * request.ByteSize())
                rpcs.append(method(request, metadata=self.metadata))
            yield rpcs
        finally:
            for rpc in rpcs:
                rpc.cancel()

    async def _answer(self, rpc: "grpc.aio.UnaryUnaryCall[Any, Response]") -> Response:
        response = await rpc
        trailers = await rpc.trailing_metadata()
        self.request_id = self.request_id or str(trailers.get("x-request-id", ""))
        self.received_bytes += (size_bytes := response.ByteSize())
        self._allowance.hold(_RESPONSE_COPIES * size_bytes)
        return response
