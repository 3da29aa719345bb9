"""The engine's end of the stream that it shares with one router."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

import grpc
import structlog
from opentelemetry import trace

from warmlane.internal.v1 import engine_pb2 as wire
from warmlane.internal.v1.engine_pb2_grpc import EngineServiceServicer
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import RequestError, invalid
from warmlane_engine.loop.step_loop import Answer, Engine
from warmlane_engine.rpc.readiness import Presence
from warmlane_engine.rpc.spans import SequenceTrace
from warmlane_engine.scheduling.lanes import Share

_LOAD_SECONDS = 0.5


class Intake(Protocol):
    model: api.Model

    async def prepare(self, submission: wire.Submission) -> Answer: ...
    async def spell(self, request: api.TokenizeRequest) -> api.TokenizeResponse: ...


class Link:
    """Every submission gets exactly one last `Progress`, unless the link breaks first."""

    def __init__(self, engine: Engine, intake: Intake, presence: Presence, kernels: str) -> None:
        self._engine = engine
        self._intake = intake
        self._presence = presence
        self._kernels = kernels
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[wire.LinkResponse] = asyncio.Queue()
        self._preparing: dict[int, asyncio.Task[None]] = {}
        self._answers: dict[int, Answer] = {}
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._traces: dict[int, SequenceTrace] = {}

    async def serve(
        self,
        requests: AsyncIterator[wire.LinkRequest],
        write: Callable[[wire.LinkResponse], Awaitable[None]],
    ) -> None:
        tasks = [asyncio.create_task(job) for job in (self._write_all(write), self._send_states())]
        try:
            async for request in requests:
                for share in request.shares:
                    self._engine.set_share(share.lane, _share(share))
                for submission in request.submissions:
                    self._open(submission)
                for submission_id in request.cancellations:
                    self._cancel(submission_id)
        finally:
            for submission_id in [*self._preparing, *self._answers]:
                self._cancel(submission_id)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _write_all(self, write: Callable[[wire.LinkResponse], Awaitable[None]]) -> None:
        while True:
            await write(await self._outbox.get())

    async def _send_states(self) -> None:
        state = wire.LinkResponse(model=self._intake.model, kernels=self._kernels)
        async for state.warming, state.draining in self._presence.phases(_LOAD_SECONDS):
            totals = wire.Totals(**dataclasses.asdict(self._engine.totals))
            state.load.CopyFrom(wire.Load(**dataclasses.asdict(self._engine.load), totals=totals))
            self._outbox.put_nowait(state)
            state = wire.LinkResponse()

    def _open(self, submission: wire.Submission) -> None:
        self._traces[submission.id] = traced = SequenceTrace(submission, self._intake.model.name)
        with (  # The task takes both along, for its log lines.
            trace.use_span(traced.span),
            structlog.contextvars.bound_contextvars(request_id=submission.request_id),
        ):
            self._preparing[submission.id] = asyncio.create_task(self._submit(submission))
        if submission.HasField("timeout_seconds"):
            self._timers[submission.id] = self._loop.call_later(
                submission.timeout_seconds, self._cancel, submission.id, True
            )

    async def _submit(self, submission: wire.Submission) -> None:
        try:
            _check_kind(submission, self._intake.model)
            answer = await self._intake.prepare(submission)
        except RequestError as error:
            refusal = wire.Refusal(reason=error.reason, message=str(error))
            self._report([wire.Progress(id=submission.id, refused=refusal)])
        else:
            self._answers[submission.id] = answer
            self._traces[submission.id].follow(answer.sequence)
            self._engine.submit(answer, self._report_from_step_loop)
        del self._preparing[submission.id]

    def _cancel(self, submission_id: int, timed_out: bool = False) -> None:
        if task := self._preparing.pop(submission_id, None):
            task.cancel()
            end = wire.Progress(timed_out=True) if timed_out else wire.Progress(cancelled=True)
            end.id = submission_id
            self._report([end])
        elif answer := self._answers.get(submission_id):
            self._engine.cancel(answer, timed_out)

    def _report_from_step_loop(self, news: list[wire.Progress]) -> None:
        self._loop.call_soon_threadsafe(self._report, news)

    def _report(self, news: list[wire.Progress]) -> None:
        for progress in news:
            if progress.HasField("end"):
                self._answers.pop(progress.id, None)
                self._traces.pop(progress.id).end(progress)
                if timer := self._timers.pop(progress.id, None):
                    timer.cancel()
        self._outbox.put_nowait(wire.LinkResponse(progress=news))


def _check_kind(submission: wire.Submission, model: api.Model) -> None:
    if submission.HasField("embed") and not model.embedding_dimensions:
        raise invalid(
            f'model "{model.name}" generates text, and cannot embed it. '
            "Name a model that is listed with embedding_dimensions."
        )
    if model.embedding_dimensions and not submission.HasField("embed"):
        raise invalid(
            f'model "{model.name}" is an embedding model, and cannot generate text. '
            "Ask it for embeddings, or name another model."
        )


def _share(share: wire.Share) -> Share:
    default = Share()
    return Share(
        weight=share.weight or default.weight,
        max_threads=share.max_threads or None,
        inter_token_seconds=share.inter_token_seconds or default.inter_token_seconds,
        yields_to_bursts=share.yields_to_bursts,
    )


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
