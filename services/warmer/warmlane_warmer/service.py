"""The warmer's gRPC service, for routers."""

import asyncio
import itertools
import time
from collections import Counter
from typing import Any

import grpc
import structlog
from google.protobuf.timestamp_pb2 import Timestamp

from warmlane.internal.v1 import warmer_pb2 as wire
from warmlane.internal.v1.warmer_pb2_grpc import WarmerServiceServicer
from warmlane.v1.admin_pb2 import StoredPrefix, WarmerStatus
from warmlane_common.errors import UserError
from warmlane_warmer.engines import shadowing
from warmlane_warmer.engines.warm_up import prepare
from warmlane_warmer.engines.warmer_state import WarmerState
from warmlane_warmer.storage.store import on_disk_thread

Context = grpc.aio.ServicerContext[Any, Any]
log = structlog.get_logger()

_LISTED_PREFIXES = 1000
_LAST_TIMESTAMP = 253_402_300_799  # The end of the year 9999.


class WarmerService(WarmerServiceServicer):
    def __init__(self, state: WarmerState) -> None:
        self._state = state

    async def Shadow(self, request: wire.ShadowRequest, context: Context) -> wire.ShadowResponse:
        if reported := request.config_fingerprint:
            self._state.routers.record(request.router_id, reported, time.monotonic())
        for sample in request.samples:
            shadowing.offer(self._state, sample)
        return wire.ShadowResponse()

    async def Prepare(self, request: wire.PrepareRequest, context: Context) -> wire.PrepareResponse:
        await self._state.work.run(lambda: prepare(self._state, list(request.moves)))
        return wire.PrepareResponse()

    async def Describe(
        self, request: wire.DescribeRequest, context: Context
    ) -> wire.DescribeResponse:
        return wire.DescribeResponse(status=_status(self._state, time.time()))

    async def Erase(self, request: wire.EraseRequest, context: Context) -> wire.EraseResponse:
        try:
            # Finish even if the RPC is cancelled, or work could resume on half-erased data.
            prefixes = await asyncio.shield(self._erase(request.tenant))
        except UserError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return wire.EraseResponse(prefixes=prefixes)

    async def _erase(self, tenant: str) -> int:
        state = self._state
        async with state.work.pause():
            # The router clears the engines too, but a replay of ours may have come after that.
            await state.clear_engines(tenant)
            prefixes = await on_disk_thread(state.store.erase, tenant)
        log.info("tenant erased", tenant=tenant, prefixes=prefixes)
        return prefixes


def _status(state: WarmerState, now: float) -> WarmerStatus:
    store, retention_seconds = state.store, state.config.warming.retention
    snapshot_bytes = Counter[str]()
    for snapshot in store.snapshots:
        snapshot_bytes[snapshot.prefix_id] += snapshot.size_bytes
    return WarmerStatus(
        prefixes=[
            StoredPrefix(
                id=prefix.id,
                tenant=key.tenant,
                model=key.model,
                tokens=prefix.tokens,
                heat=prefix.heat_at(now),
                snapshot_bytes=snapshot_bytes[prefix.id],
                expire_time=Timestamp(
                    seconds=min(int(prefix.used_at + retention_seconds), _LAST_TIMESTAMP)
                ),
            )
            for key, prefix in itertools.islice(store.prefixes.items(), _LISTED_PREFIXES)
        ],
        shadowed_requests=state.shadowed_requests,
        problems=filter(None, itertools.chain([store.problem], *state.problems.values())),
    )
