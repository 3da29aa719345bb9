"""The warming service of an embedder or a reranker, which needs no warm-up and caches nothing."""

import grpc

from warmlane.internal.v1 import warming_pb2 as wire
from warmlane.internal.v1.warming_pb2_grpc import WarmingServiceServicer
from warmlane.v1.inference_pb2 import Model
from warmlane_engine.rpc.link import Context
from warmlane_engine.rpc.readiness import Readiness


class CachelessWarmingService(WarmingServiceServicer):
    def __init__(self, model: Model, readiness: Readiness) -> None:
        self._model = model
        self._readiness = readiness

    async def Watch(self, request: wire.WatchRequest, context: Context) -> None:  # type: ignore[override]
        async for _, draining in self._readiness.phases():
            await context.write(wire.WatchResponse(model=self._model, draining=draining))

    async def Open(self, request: wire.OpenRequest, context: Context) -> wire.OpenResponse:
        return wire.OpenResponse()

    async def Replay(self, request: wire.ReplayRequest, context: Context) -> wire.ReplayResponse:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "this model reads no prompts.")

    async def ListPrefixes(
        self, request: wire.ListPrefixesRequest, context: Context
    ) -> wire.ListPrefixesResponse:
        return wire.ListPrefixesResponse()

    async def SavePiece(
        self, request: wire.SavePieceRequest, context: Context
    ) -> wire.SavePieceResponse:
        await context.abort(grpc.StatusCode.NOT_FOUND, "this model has no cache.")

    async def LoadPiece(
        self, request: wire.LoadPieceRequest, context: Context
    ) -> wire.LoadPieceResponse:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this model has no cache.")

    async def Forget(self, request: wire.ForgetRequest, context: Context) -> wire.ForgetResponse:
        return wire.ForgetResponse()
