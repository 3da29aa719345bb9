"""What an engine offers to the warmer."""

import asyncio
import functools
import time

import grpc

from warmlane.internal.v1 import warming_pb2 as wire
from warmlane.internal.v1.engine_pb2 import Progress, Refusal, Submission
from warmlane.internal.v1.warming_pb2_grpc import WarmingServiceServicer
from warmlane.v1.inference_pb2 import FINISH_REASON_MAX_TOKENS
from warmlane_common.errors import RequestError
from warmlane_engine.cache.cache import PrefixCache
from warmlane_engine.cache.prefixes import hot_prefixes
from warmlane_engine.input.prepare import Intake
from warmlane_engine.loop.step_loop import Engine
from warmlane_engine.output.answer import Answer
from warmlane_engine.rpc.link import Context
from warmlane_engine.rpc.readiness import Presence
from warmlane_engine.rpc.spans import SequenceTrace
from warmlane_engine.scheduling.plan import Purpose
from warmlane_engine.warming.hot_set import HotSet
from warmlane_engine.warming.snapshots import NoRoom, NotCached, Snapshots, UnfitPiece

_FULL = "the cache is full, and all of it is in use."


class WarmingService(WarmingServiceServicer):
    def __init__(
        self,
        engine: Engine,
        intake: Intake,
        presence: Presence,
        cache: PrefixCache,
        snapshots: Snapshots,
    ) -> None:
        self._engine = engine
        self._intake = intake
        self._presence = presence
        self._cache = cache
        self._snapshots = snapshots
        self._hot_set = HotSet(intake)
        intake.grammars.warm_up()  # Any earlier, it would disturb the cost model's calibration.

    async def Watch(self, request: wire.WatchRequest, context: Context) -> None:  # type: ignore[override]
        state = wire.WatchResponse(model=self._intake.model, layout=self._snapshots.layout)
        with self._presence.visit("warmer"):
            async for state.warming, state.draining in self._presence.phases():
                await context.write(state)

    async def Open(self, request: wire.OpenRequest, context: Context) -> wire.OpenResponse:
        self._presence.open()
        return wire.OpenResponse()

    async def Replay(self, request: wire.ReplayRequest, context: Context) -> wire.ReplayResponse:
        submission = Submission(
            request=request.request,
            tenant=request.tenant,
            max_new_tokens=1,
            trace_context=request.trace_context,
        )
        purpose = Purpose.SHADOW if request.shadow else Purpose.WARM_UP
        traced = SequenceTrace(submission, self._intake.model.name, purpose)
        try:
            answer = await self._prepare(submission, purpose, request.displaces)
        except RequestError as error:
            traced.end(Progress(refused=Refusal(reason=error.reason)))
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except NoRoom:
            traced.end(Progress(refused=Refusal(reason="NO_ROOM")))
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, _FULL)
        refresh = functools.partial(self._cache.refresh_if_warm, answer.sequence, time.monotonic())
        if request.shadow and await self._engine.call(refresh):
            traced.end(Progress(finished=FINISH_REASON_MAX_TOKENS))
            return wire.ReplayResponse(usage=answer.progress().usage)
        loop, ends = asyncio.get_running_loop(), asyncio.Queue[Progress]()

        def listen(news: list[Progress]) -> None:
            if news[-1].HasField("end"):
                loop.call_soon_threadsafe(traced.end, news[-1])
                loop.call_soon_threadsafe(ends.put_nowait, news[-1])

        traced.follow(answer.sequence)
        self._engine.submit(answer, listen)
        try:
            return wire.ReplayResponse(usage=(await ends.get()).usage)
        finally:
            self._engine.cancel(answer)

    async def ListPrefixes(
        self, request: wire.ListPrefixesRequest, context: Context
    ) -> wire.ListPrefixesResponse:
        hot = await self._engine.call(lambda: hot_prefixes(self._cache.trees, time.monotonic()))
        return wire.ListPrefixesResponse(prefixes=await self._hot_set.describe(hot))

    async def SavePiece(
        self, request: wire.SavePieceRequest, context: Context
    ) -> wire.SavePieceResponse:
        prefix = request.tenant, list(request.token_ids)
        try:
            piece = await self._engine.call(lambda: self._snapshots.save(*prefix, request.start))
        except NotCached:
            await context.abort(grpc.StatusCode.NOT_FOUND, "this prefix is not cached.")
        piece.checksum = self._snapshots.checksum(*prefix, piece)
        return wire.SavePieceResponse(piece=piece)

    async def LoadPiece(
        self, request: wire.LoadPieceRequest, context: Context
    ) -> wire.LoadPieceResponse:
        prefix, piece = (request.tenant, list(request.token_ids)), request.piece
        try:
            if piece.checksum != self._snapshots.checksum(*prefix, piece):
                raise UnfitPiece
            await self._engine.call(lambda: self._snapshots.load(*prefix, piece))
        except UnfitPiece:
            message = "this piece is damaged, out of order or of another layout."
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
        except NoRoom:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, _FULL)
        return wire.LoadPieceResponse()

    async def Forget(self, request: wire.ForgetRequest, context: Context) -> wire.ForgetResponse:
        self._intake.grammars.forget(request.tenant)
        await self._engine.forget(request.tenant)
        return wire.ForgetResponse()

    async def _prepare(self, submission: Submission, purpose: Purpose, displaces: bool) -> Answer:
        answer = await self._intake.prepare(submission)
        answer.sequence.purpose = purpose
        if purpose is Purpose.WARM_UP:
            answer.sequence.origin = None  # Our prompts say nothing of what callers have in common.
            fits = functools.partial(self._cache.has_cold_room, answer.sequence, time.monotonic())
            if not (displaces or await self._engine.call(fits)):
                raise NoRoom
        return answer
