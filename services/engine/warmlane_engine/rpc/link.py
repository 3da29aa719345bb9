"""The engine's service for routers, and its end of the stream that it shares with each."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import grpc
import structlog
from opentelemetry import trace

from warmlane.internal.v1 import engine_pb2 as wire
from warmlane.internal.v1.engine_pb2_grpc import EngineServiceServicer
from warmlane.v1 import inference_pb2 as api
from warmlane_engine.bills import Bill
from warmlane_engine.errors import refusal_for
from warmlane_engine.input import token_listing
from warmlane_engine.loop.answers import Answer, mark_stopped
from warmlane_engine.loop.billing import Billing
from warmlane_engine.loop.step_loop import StepLoop
from warmlane_engine.rpc.adapters import ServedAdapters
from warmlane_engine.rpc.detokenize import TokenDecoder, detokenize
from warmlane_engine.rpc.readiness import Readiness
from warmlane_engine.rpc.spans import SequenceTrace
from warmlane_engine.rpc.tasks import check_task
from warmlane_engine.scheduling.lanes import Share

_LOAD_SECONDS = 0.5
_link_ids = itertools.count(1)

Context = grpc.aio.ServicerContext[Any, Any]


class Preparer(Protocol):
    """Tokenizes for one task, and is given no request of another."""

    model: api.Model

    async def prepare(self, submission: wire.Submission, bill: Bill) -> Answer: ...
    def tokenize(self, request: api.TokenizeRequest) -> list[int]: ...
    def token_texts(self, ids: list[int]) -> list[str]: ...


@dataclass
class EngineService(EngineServiceServicer):
    step_loop: StepLoop
    preparer: Preparer
    decoder: TokenDecoder
    readiness: Readiness
    billing: Billing
    kernels: str
    adapters: ServedAdapters

    async def Link(  # type: ignore[override]
        self, request_iterator: AsyncIterator[wire.LinkRequest], context: Context
    ) -> None:
        with self.readiness.connected("router"):
            await _Link(self).serve(request_iterator, context)

    async def Tokenize(
        self, request: wire.TokenizeRequest, context: Context
    ) -> wire.TokenizeResponse:
        try:
            tokenized = await self.tokenize(request.request, self.billing.open(lane=""))
            return wire.TokenizeResponse(tokens=api.TokenizeResponse.FromString(tokenized))
        except Exception as error:
            return wire.TokenizeResponse(refused=refusal_for(error, "tokenize"))

    async def tokenize(self, request: api.TokenizeRequest, bill: Bill) -> bytes:
        def tokenize() -> bytes:
            ids = self.preparer.tokenize(request)
            return token_listing.serialize(ids, self.preparer.token_texts(ids))

        return await bill.run(tokenize, request.ByteSize())

    async def detokenize(self, request: api.DetokenizeRequest, bill: Bill) -> bytes:
        name = self.preparer.model.name
        return await bill.run(lambda: detokenize(request, self.decoder, name), request.ByteSize())


@dataclass
class _Open:
    """A submission that has not had its last `Progress`."""

    bill: Bill
    trace: SequenceTrace | None = None
    timer: asyncio.TimerHandle | None = None
    preparing: asyncio.Task[None] | None = None
    answer: Answer | None = None  # Once the step loop has it.
    timed_out: bool = False


class _Link:
    """Every submission gets exactly one last `Progress`, unless the link breaks first."""

    def __init__(self, service: EngineService) -> None:
        self._id = next(_link_ids)
        self._service = service
        self._step_loop = service.step_loop
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[wire.LinkResponse] = asyncio.Queue()
        self._open: dict[int, _Open] = {}
        self._shares: dict[str, Share] = {}
        self._queued_ids: list[int] = []  # For the next message, so no later than any progress.

    async def serve(self, requests: AsyncIterator[wire.LinkRequest], context: Context) -> None:
        tasks = [*map(asyncio.create_task, (self._write_all(context), self._send_states()))]
        try:
            async for request in requests:
                for share in request.shares:
                    self._shares[share.lane] = _share(share)
                    self._step_loop.set_share(self._id, share.lane, self._shares[share.lane])
                for submission in request.submissions:
                    self._start(submission)
                for submission_id in request.cancellations:
                    self._cancel(submission_id)
        finally:
            for submission_id in list(self._open):
                self._cancel(submission_id)
            self._shares.clear()
            self._step_loop.drop_shares(self._id)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _write_all(self, context: Context) -> None:
        while True:
            response = await self._outbox.get()
            response.queued_ids[:], self._queued_ids = self._queued_ids, []
            await context.write(response)

    async def _send_states(self) -> None:
        service, step_loop = self._service, self._step_loop
        state = wire.LinkResponse(model=service.preparer.model, kernels=service.kernels)
        adapters = None
        async for state.warming, state.draining in service.readiness.phases(_LOAD_SECONDS):
            if adapters is not service.adapters.listing:
                state.adapters.CopyFrom(adapters := service.adapters.listing)
                state.adapters.SetInParent()
            foreign = [lane for lane, ids in step_loop.links_by_lane.items() if ids - {self._id}]
            state.load.CopyFrom(step_loop.load)
            state.load.MergeFrom(wire.Load(totals=step_loop.totals, foreign_lanes=foreign))
            self._outbox.put_nowait(state)
            state = wire.LinkResponse()

    def _start(self, submission: wire.Submission) -> None:
        lane = submission.lane or submission.tenant
        bill = self._service.billing.open(lane, lambda: self._shares.get(lane, Share()))
        self._open[submission.id] = opened = _Open(bill)
        request_id = structlog.contextvars.bound_contextvars(request_id=submission.request_id)
        with request_id, self._boundary(submission.id):
            if submission.HasField("timeout_seconds"):
                opened.timer = self._loop.call_later(
                    submission.timeout_seconds, self._cancel, submission.id, True
                )
            model = submission.adapter or self._service.preparer.model.name
            opened.trace = SequenceTrace(submission, model)
            with trace.use_span(opened.trace.span):  # The task's log lines then carry its ids.
                work = self._submit(submission, bill, opened.trace)
                opened.preparing = asyncio.create_task(work)
            opened.preparing.add_done_callback(functools.partial(self._prepared, submission.id))

    async def _submit(self, submission: wire.Submission, bill: Bill, traced: SequenceTrace) -> None:
        with self._boundary(submission.id):
            if submission.HasField("tokenize"):
                self._finish(submission, await self._service.tokenize(submission.tokenize, bill))
                return
            if submission.HasField("detokenize"):
                self._finish(
                    submission, await self._service.detokenize(submission.detokenize, bill)
                )
                return
            check_task(submission, self._service.preparer.model)
            adapter = self._service.adapters.find(submission.adapter)
            answer = await self._service.preparer.prepare(submission, bill)
            sequence = answer.sequence
            sequence.link, sequence.live_lane = self._id, submission.lane
            sequence.resumed, sequence.adapter = submission.resumed, adapter
            traced.follow(sequence)
            self._step_loop.submit(answer, self._report_from_step_loop)
            self._open[submission.id].answer = answer
            self._queued_ids.append(submission.id)

    def _finish(self, submission: wire.Submission, response: bytes) -> None:
        done = api.FINISH_REASON_END_OF_TEXT
        self._report([wire.Progress(id=submission.id, tokenized=response, finished=done)])

    @contextlib.contextmanager
    def _boundary(self, submission_id: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._report([wire.Progress(id=submission_id, refused=refusal_for(error, "prepare"))])

    def _cancel(self, submission_id: int, timed_out: bool = False) -> None:
        if not (opened := self._open.get(submission_id)):
            return
        if opened.answer:
            self._step_loop.cancel(opened.answer, timed_out)
        elif opened.preparing:
            opened.timed_out = timed_out
            opened.preparing.cancel()

    def _prepared(self, submission_id: int, task: asyncio.Task[None]) -> None:
        """A task that is cancelled ends only once its thread has, so its bill is then complete."""
        if task.cancelled():
            timed_out = self._open[submission_id].timed_out
            self._report([mark_stopped(wire.Progress(id=submission_id), timed_out)])

    def _report_from_step_loop(self, news: list[wire.Progress]) -> None:
        self._loop.call_soon_threadsafe(self._report, news)

    def _report(self, news: list[wire.Progress]) -> None:
        response = wire.LinkResponse()
        for progress in news:
            opened, ends = self._open[progress.id], progress.HasField("end")
            # A mask cannot be stopped, so its request stays open until it can be billed.
            if ends and (mask := opened.bill.unfinished()):
                mask.add_done_callback(functools.partial(self._report_late, progress))
                continue
            progress.usage.thread_seconds += opened.bill.thread_seconds
            if ends:
                del self._open[progress.id]
                if opened.timer:
                    opened.timer.cancel()
                if opened.trace:
                    opened.trace.end(progress)
            response.progress.append(progress)
        self._outbox.put_nowait(response)

    def _report_late(self, progress: wire.Progress, _: object) -> None:
        self._report([progress])


def _share(share: wire.Share) -> Share:
    return Share(
        weight=share.weight or Share.weight,
        max_threads=share.max_threads or None,
        inter_token_seconds=share.inter_token_seconds or Share.inter_token_seconds,
        yields_to_bursts=share.yields_to_bursts,
    )
