"""What an engine offers to the warmer."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from grpc import StatusCode

from warmlane.internal.v1 import warming_pb2 as wire
from warmlane.internal.v1.engine_pb2 import Progress, Refusal, Submission
from warmlane.internal.v1.warming_pb2_grpc import WarmingServiceServicer
from warmlane.v1.inference_pb2 import FINISH_REASON_MAX_TOKENS
from warmlane_common.errors import Reason
from warmlane_engine.cache.cache import NoRoom
from warmlane_engine.data.sequence import CacheKey, Purpose
from warmlane_engine.errors import refusal_for
from warmlane_engine.input.prepare import Preparer
from warmlane_engine.loop.billing import Billing
from warmlane_engine.loop.step_loop import StepLoop
from warmlane_engine.rpc.adapters import ServedAdapters
from warmlane_engine.rpc.link import Context
from warmlane_engine.rpc.readiness import Readiness
from warmlane_engine.rpc.spans import SequenceTrace
from warmlane_engine.scheduling.scheduler import Scheduler
from warmlane_engine.warming.hot_set import HotSet
from warmlane_engine.warming.snapshots import NotCached, Snapshots, UnfitPiece

_STATUSES = {
    NoRoom: (StatusCode.RESOURCE_EXHAUSTED, "the cache is full, and all of it is in use."),
    NotCached: (StatusCode.NOT_FOUND, "this prefix is not cached."),
    UnfitPiece: (
        StatusCode.FAILED_PRECONDITION,
        "this piece is damaged, out of order or of another layout.",
    ),
}


@dataclass
class WarmingService(WarmingServiceServicer):
    step_loop: StepLoop
    preparer: Preparer
    readiness: Readiness
    scheduler: Scheduler
    snapshots: Snapshots
    billing: Billing
    adapters: ServedAdapters

    def __post_init__(self) -> None:
        self._between_steps = self.step_loop.between_steps
        self._hot_set = HotSet(self.preparer, self.billing.open(Purpose.WARM_UP.value))

    async def Watch(self, request: wire.WatchRequest, context: Context) -> None:  # type: ignore[override]
        state = wire.WatchResponse(model=self.preparer.model, layout=self.snapshots.layout)
        with self.readiness.connected("warmer"):
            async for state.warming, state.draining in self.readiness.phases():
                state.ClearField("adapters")
                for model in self.adapters.listing.models:
                    state.adapters.add(
                        model=model, layout=f"{model.digest}, {self.snapshots.layout}"
                    )
                await context.write(state)

    async def Open(self, request: wire.OpenRequest, context: Context) -> wire.OpenResponse:
        self.readiness.open()
        return wire.OpenResponse()

    async def Replay(self, request: wire.ReplayRequest, context: Context) -> wire.ReplayResponse:
        async with _statuses(context):
            end = await self._replay(request)
        if end.HasField("refused"):
            await context.abort(*_status_of(end.refused))
        return wire.ReplayResponse(usage=end.usage)

    async def ListPrefixes(
        self, request: wire.ListPrefixesRequest, context: Context
    ) -> wire.ListPrefixesResponse:
        async with _statuses(context):
            cache = self.scheduler.cache
            hot = await self._between_steps(lambda: cache.hot_prefixes(time.monotonic()))
            adapter = self._key("", request.adapter).adapter
            own = [prefix for prefix in hot if prefix.key.adapter == adapter]
            prefixes = await self._hot_set.describe(own, request.adapter)
        for prefix in prefixes:
            prefix.snapshot_bytes = self.snapshots.most_bytes(len(prefix.token_ids))
        return wire.ListPrefixesResponse(prefixes=prefixes)

    async def SavePiece(
        self, request: wire.SavePieceRequest, context: Context
    ) -> wire.SavePieceResponse:
        async with _statuses(context):
            prefix = self._key(request.tenant, request.adapter), list(request.token_ids)
            piece = await self._between_steps(lambda: self.snapshots.save(*prefix, request.start))
            piece.checksum = self.snapshots.checksum(*prefix, piece)
        return wire.SavePieceResponse(piece=piece)

    async def LoadPiece(
        self, request: wire.LoadPieceRequest, context: Context
    ) -> wire.LoadPieceResponse:
        async with _statuses(context):
            key, piece = self._key(request.tenant, request.adapter), request.piece
            prefix = key, list(request.token_ids)
            if piece.checksum != self.snapshots.checksum(*prefix, piece):
                raise UnfitPiece
            await self._between_steps(lambda: self.snapshots.load(*prefix, piece))
        return wire.LoadPieceResponse()

    async def Forget(self, request: wire.ForgetRequest, context: Context) -> wire.ForgetResponse:
        async with _statuses(context):
            self.preparer.grammars.forget(request.tenant)
            await self._between_steps(lambda: self.scheduler.forget(request.tenant))
        return wire.ForgetResponse()

    def _key(self, tenant: str, adapter_name: str) -> CacheKey:
        adapter = self.adapters.find(adapter_name)
        return CacheKey(tenant, adapter.digest if adapter else "")

    async def _replay(self, request: wire.ReplayRequest) -> Progress:
        """Returns the sequence's last progress."""
        submission = Submission(
            request=request.request,
            tenant=request.tenant,
            max_new_tokens=1,
            trace_context=request.trace_context,
        )
        submission.request.prompt_logprobs = False  # Nobody would read them.
        purpose = Purpose.SHADOW if request.shadow else Purpose.WARM_UP
        adapter = self.adapters.find(request.adapter)
        traced = SequenceTrace(submission, request.adapter or self.preparer.model.name, purpose)
        try:
            answer = await self.preparer.prepare(submission, self.billing.open(purpose.value))
        except Exception as error:
            return traced.end(Progress(refused=refusal_for(error, "prepare")))
        sequence, cache, now = answer.sequence, self.scheduler.cache, time.monotonic()
        sequence.purpose, sequence.adapter = purpose, adapter
        if request.shadow:
            if await self._between_steps(functools.partial(cache.refresh_if_warm, sequence, now)):
                usage = answer.progress().usage
                return traced.end(Progress(finished=FINISH_REASON_MAX_TOKENS, usage=usage))
        else:
            sequence.origin = None  # Our prompts say nothing of what callers have in common.
            fits = functools.partial(cache.has_cold_room, sequence, now)
            if not (request.displaces or await self._between_steps(fits)):
                traced.end(Progress(refused=Refusal(reason="NO_ROOM")))
                raise NoRoom
        loop, ends = asyncio.get_running_loop(), asyncio.Queue[Progress]()

        def listen(news: list[Progress]) -> None:
            if news[-1].HasField("end"):
                loop.call_soon_threadsafe(lambda: ends.put_nowait(traced.end(news[-1])))

        traced.follow(sequence)
        self.step_loop.submit(answer, listen)
        try:
            return await ends.get()
        finally:
            self.step_loop.cancel(answer)


@contextlib.asynccontextmanager
async def _statuses(context: Context) -> AsyncIterator[None]:
    """Ends the RPC with the status for any exception of the block."""
    try:
        yield
    except Exception as error:
        await context.abort(*_STATUSES.get(type(error)) or _status_of(refusal_for(error)))


def _status_of(refusal: Refusal) -> tuple[StatusCode, str]:
    if refusal.reason == Reason.NO_ENGINE:  # The adapter has just been removed.
        return StatusCode.UNAVAILABLE, refusal.message
    ours = refusal.reason == Reason.INTERNAL_ERROR
    return StatusCode.INTERNAL if ours else StatusCode.INVALID_ARGUMENT, refusal.message
