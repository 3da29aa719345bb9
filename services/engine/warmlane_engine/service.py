"""The engine's gRPC service. It runs on the event loop, beside the step loop's thread."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc
import structlog

from warmlane.internal.v1 import engine_pb2 as wire
from warmlane.internal.v1.engine_pb2_grpc import EngineServiceServicer
from warmlane.v1.inference_pb2 import GenerateRequest, Model, TokenizeRequest
from warmlane_common import engine_key, lifecycle
from warmlane_common.errors import Reason, RequestError
from warmlane_engine.answer import Answer, OutputVocabulary
from warmlane_engine.engine import Engine
from warmlane_engine.link import Link
from warmlane_engine.prompts import Prompts

Request = TypeVar("Request", GenerateRequest, TokenizeRequest)
Context = grpc.aio.ServicerContext[Any, Any]
log = structlog.get_logger()

_SMALL_REQUEST_BYTES = 8192


class EngineService(EngineServiceServicer):
    def __init__(
        self, engine: Engine, prompts: Prompts, vocabulary: OutputVocabulary, model: Model
    ) -> None:
        self._engine = engine
        self._prompts = prompts
        self._vocabulary = vocabulary
        self._model = model
        self._links: set[Link] = set()
        self._draining = False
        self._ever_linked = False
        # One thread only: whatever it computes is taken from the cores that run the model.
        self._tokenizer_thread = ThreadPoolExecutor(1, "tokenizer")

    async def Link(  # type: ignore[override]
        self, request_iterator: AsyncIterator[wire.LinkRequest], context: Context
    ) -> None:
        await _demand_key(context)
        link = Link(self._engine, self._prepare)
        link.send(wire.LinkResponse(model=self._model, draining=self._draining, load=link.load()))
        self._links.add(link)
        if not self._ever_linked:  # Only now may `up` drain the engine that this one replaces.
            self._ever_linked = True
            lifecycle.tell_supervisor(lifecycle.READY)
        try:
            await link.serve(request_iterator, context.write)
        finally:
            self._links.remove(link)

    async def Tokenize(
        self, request: wire.TokenizeRequest, context: Context
    ) -> wire.TokenizeResponse:
        await _demand_key(context)
        try:
            ids = await self._tokenize(self._prompts.tokenize, request.request)
        except RequestError as error:
            return wire.TokenizeResponse(
                refused=wire.Refusal(reason=error.reason, message=str(error))
            )
        return wire.TokenizeResponse(token_ids=ids)

    async def drain(self) -> None:
        """Asks the routers for nothing more. Each hangs up once its sequences have ended."""
        self._draining = True
        for link in self._links:
            link.send(wire.LinkResponse(draining=True))
        while self._links:
            await asyncio.sleep(0.02)

    def close(self) -> None:
        """Waits until no thread uses the vocabulary, so that the model can be freed."""
        self._tokenizer_thread.shutdown(cancel_futures=True)

    async def _prepare(self, submission: wire.Submission) -> Answer:
        fit = functools.partial(self._prompts.fit, tenant_limit=submission.max_input_length)
        ids = await self._tokenize(fit, submission.request)
        if len(ids) + len(submission.generated_ids) >= self._model.max_total_tokens:
            message = "the answer broke off, and is too long for the engine that took over."
            raise RequestError(Reason.ENGINE_LOST, message)
        return Answer(submission, ids, self._vocabulary, self._model.max_total_tokens)

    async def _tokenize(
        self, tokenize: Callable[[Request], list[int]], request: Request
    ) -> list[int]:
        """A small request is done on the spot, so that it never waits behind a huge one."""
        try:
            if request.ByteSize() <= _SMALL_REQUEST_BYTES:
                return tokenize(request)
            return await asyncio.wrap_future(self._tokenizer_thread.submit(tokenize, request))
        except RequestError:
            raise
        except Exception as error:
            log.exception("tokenizing failed")
            raise RequestError(Reason.INTERNAL_ERROR, "the engine failed to tokenize.") from error


async def _demand_key(context: Context) -> None:
    if not engine_key.accepts(context.invocation_metadata() or ()):
        message = f"this engine takes calls only with its {engine_key.VARIABLE}. Call the router."
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)
