"""The router's RPCs to its warmer. No request waits for any of them."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Sequence
from typing import cast

import grpc
import structlog

from warmlane.internal.v1 import warmer_pb2 as wire
from warmlane.internal.v1 import warmer_pb2_grpc as stubs
from warmlane.v1.admin_pb2 import WarmerStatus
from warmlane_common.rpc.grpc_channel import internal_channel, redial
from warmlane_router.warming.sample_queue import SampleQueue

log = structlog.get_logger()

_ROUTER_ID = secrets.token_hex(8)
_BATCH_SECONDS = 0.25
_BATCHES_PER_PROBE = 8
_SHADOW_SECONDS = 5.0
_DESCRIBE_SECONDS = 1.0
_ERASE_SECONDS = 60.0


class WarmerClient:
    def __init__(self, address: str) -> None:
        self._address = address
        self._sending = asyncio.Lock()
        self.answers = False
        self.config_fingerprint = ""

    async def send_forever(self, sample_queue: SampleQueue) -> None:
        """An empty batch every 2 seconds keeps `answers` current, and reports our config."""
        logged = False  # Once for each outage that loses samples.
        async with contextlib.aclosing(redial(self._address)) as channels:
            channel = await anext(channels)
            for batch in itertools.count():
                await asyncio.sleep(_BATCH_SECONDS)
                try:
                    async with self._sending:
                        if (samples := sample_queue.take()) or not batch % _BATCHES_PER_PROBE:
                            request = wire.ShadowRequest(samples=samples, router_id=_ROUTER_ID)
                            request.config_fingerprint = self.config_fingerprint
                            await _stub(channel).Shadow(request, timeout=_SHADOW_SECONDS)
                            self.answers, logged = True, False
                except grpc.aio.AioRpcError as error:
                    if samples and not logged:
                        log.warning("warmer takes no samples", status=error.code().name)
                        logged = True
                    self.answers = False
                    channel = await anext(channels)

    async def prepare(self, moves: Sequence[wire.Move], timeout_seconds: float) -> str:
        """Returns the name of the status that it ended with."""
        try:
            async with internal_channel(self._address) as channel:
                request = wire.PrepareRequest(moves=moves)
                await _stub(channel).Prepare(request, timeout=timeout_seconds)
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return grpc.StatusCode.OK.name

    async def describe(self) -> WarmerStatus | None:
        try:
            async with internal_channel(self._address) as channel:
                request = wire.DescribeRequest()
                response = await _stub(channel).Describe(request, timeout=_DESCRIBE_SECONDS)
        except grpc.aio.AioRpcError:
            return None
        return response.status

    async def erase(self, tenant: str) -> int:
        """Returns how many prefixes it had stored, or raises AioRpcError."""
        # Samples that are on their way must not arrive after the erasure.
        async with self._sending, internal_channel(self._address) as channel:
            request = wire.EraseRequest(tenant=tenant)
            response = await _stub(channel).Erase(request, timeout=_ERASE_SECONDS)
        return response.prefixes


def _stub(channel: grpc.aio.Channel) -> "stubs.WarmerServiceAsyncStub":
    return cast("stubs.WarmerServiceAsyncStub", stubs.WarmerServiceStub(channel))
