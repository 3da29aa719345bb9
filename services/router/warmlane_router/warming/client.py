"""The router's calls to its warmer. No request waits for any of them."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import grpc
import structlog

from warmlane.internal.v1 import warmer_pb2 as wire
from warmlane.internal.v1 import warmer_pb2_grpc
from warmlane.v1.admin_pb2 import WarmerStatus
from warmlane_common.rpc import engine_key
from warmlane_router.warming.sample_queue import Feed

if TYPE_CHECKING:
    from warmlane.internal.v1.warmer_pb2_grpc import WarmerServiceAsyncStub

log = structlog.get_logger()

_BATCH_SECONDS = 0.25
_BEATS_PER_PROBE = 8
_SHADOW_SECONDS = 5.0
_DESCRIBE_SECONDS = 1.0
_ERASE_SECONDS = 60.0


class Warmer:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._stub = cast("WarmerServiceAsyncStub", warmer_pb2_grpc.WarmerServiceStub(channel))
        self._sending = asyncio.Lock()
        self.answers = False

    async def send_forever(self, feed: Feed) -> None:
        """Logs once for each outage that costs samples. Empty batches keep `answers` current."""
        logged = False
        for beat in itertools.count():
            await asyncio.sleep(_BATCH_SECONDS)
            async with self._sending:
                samples = feed.take()
                if not samples and beat % _BEATS_PER_PROBE:
                    continue
                try:
                    await self._stub.Shadow(
                        wire.ShadowRequest(samples=samples),
                        timeout=_SHADOW_SECONDS,
                        metadata=engine_key.metadata(),
                    )
                    self.answers, logged = True, False
                except grpc.aio.AioRpcError as error:
                    if samples and not logged:
                        log.warning("warmer takes no samples", status=error.code().name)
                        logged = True
                    self.answers = False

    async def prepare(self, moves: Sequence[wire.Move], timeout_seconds: float) -> str:
        """Returns the name of the status that it ended with."""
        request = wire.PrepareRequest(moves=moves)
        try:
            async with asyncio.timeout(timeout_seconds):
                await self._stub.Prepare(request, metadata=engine_key.metadata())
        except TimeoutError:
            return grpc.StatusCode.DEADLINE_EXCEEDED.name
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return grpc.StatusCode.OK.name

    async def describe(self) -> WarmerStatus | None:
        try:
            response = await self._stub.Describe(
                wire.DescribeRequest(), timeout=_DESCRIBE_SECONDS, metadata=engine_key.metadata()
            )
        except grpc.aio.AioRpcError:
            return None
        return response.status

    async def erase(self, tenant: str) -> int:
        """Returns how many prefixes it had stored, or raises AioRpcError."""
        async with self._sending:  # A batch that is on its way must not arrive afterwards.
            request = wire.EraseRequest(tenant=tenant)
            response = await self._stub.Erase(
                request, timeout=_ERASE_SECONDS, metadata=engine_key.metadata()
            )
        return response.prefixes
