"""What an engine offers to routers. It runs on the event loop, beside the step loop's thread."""

from collections.abc import AsyncIterator
from typing import Any

import grpc

from warmlane.internal.v1 import engine_pb2 as wire
from warmlane.internal.v1.engine_pb2_grpc import EngineServiceServicer
from warmlane_common.errors import RequestError
from warmlane_engine.engine import Engine
from warmlane_engine.link import Intake, Link
from warmlane_engine.presence import Presence

Context = grpc.aio.ServicerContext[Any, Any]


class EngineService(EngineServiceServicer):
    def __init__(self, engine: Engine, intake: Intake, presence: Presence, kernels: str) -> None:
        self._engine = engine
        self._intake = intake
        self._presence = presence
        self._kernels = kernels

    async def Link(  # type: ignore[override]
        self, request_iterator: AsyncIterator[wire.LinkRequest], context: Context
    ) -> None:
        with self._presence.visit("router"):
            link = Link(self._engine, self._intake, self._presence, self._kernels)
            await link.serve(request_iterator, context.write)

    async def Tokenize(
        self, request: wire.TokenizeRequest, context: Context
    ) -> wire.TokenizeResponse:
        try:
            return wire.TokenizeResponse(tokens=await self._intake.spell(request.request))
        except RequestError as error:
            refusal = wire.Refusal(reason=error.reason, message=str(error))
            return wire.TokenizeResponse(refused=refusal)
