"""Turns submissions into answers that the step loop can take, without holding that loop up."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import structlog

from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1.inference_pb2 import GenerateRequest, Model, TokenizeRequest
from warmlane_common.errors import Reason, RequestError
from warmlane_engine.answer import Answer, OutputVocabulary
from warmlane_engine.prompts import Prompts

Request = TypeVar("Request", GenerateRequest, TokenizeRequest)
log = structlog.get_logger()

_SMALL_REQUEST_BYTES = 8192


class Intake:
    def __init__(self, prompts: Prompts, vocabulary: OutputVocabulary, model: Model) -> None:
        self.model = model
        self._prompts = prompts
        self._vocabulary = vocabulary
        # One thread only: whatever it computes is taken from the cores that run the model.
        self._tokenizer_thread = ThreadPoolExecutor(1, "tokenizer")

    async def prepare(self, submission: Submission) -> Answer:
        fit = functools.partial(self._prompts.fit, tenant_limit=submission.max_input_length)
        ids = await self._run(fit, submission.request)
        if len(ids) + len(submission.generated_ids) >= self.model.max_total_tokens:
            message = "the answer broke off, and is too long for the engine that took over."
            raise RequestError(Reason.ENGINE_LOST, message)
        return Answer(submission, ids, self._vocabulary, self.model.max_total_tokens)

    async def tokenize(self, request: TokenizeRequest) -> list[int]:
        return await self._run(self._prompts.tokenize, request)

    def close(self) -> None:
        """Waits until no thread uses the vocabulary, so that the model can be freed."""
        self._tokenizer_thread.shutdown(cancel_futures=True)

    async def _run(self, tokenize: Callable[[Request], list[int]], request: Request) -> list[int]:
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
