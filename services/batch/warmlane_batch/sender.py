"""Sends a job's requests to the router, and retries those that fail for a temporary reason."""

import asyncio
import itertools
import random
import time
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from warmlane.client import AsyncClient, WarmlaneError
from warmlane.v1.inference_pb2 import EmbedRequest
from warmlane_batch import retries
from warmlane_batch.records import Response
from warmlane_batch.requests import Request
from warmlane_batch.retries import Verdict
from warmlane_batch.stream_limit import StreamLimit
from warmlane_common.errors import Reason, UserError
from warmlane_common.rpc.router_address import RouterAddress, is_oversized

_PROBE_SECONDS = 20


class Sender:
    def __init__(self, client: AsyncClient, router: RouterAddress, concurrency: int) -> None:
        self.waiting_for = ""  # Why requests have been failing since the last answer.
        self._client = client
        self._router = router
        self._streams = StreamLimit(concurrency)
        self._outage = retries.Outage()

    async def check_router(self) -> None:
        """Fails at once if no router answers: at the start, a wrong address is the likely cause."""
        try:
            await self._client.list_models(timeout=_PROBE_SECONDS)
        except WarmlaneError as error:
            if not error.reason or retries.judge(error) is Verdict.FATAL:
                raise self._router.explain(error) from error

    async def watch(self) -> None:
        """Probes for a frozen router. Requests have no timeout, since one may take hours."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            try:
                await self._client.list_models(timeout=_PROBE_SECONDS)
            except WarmlaneError as error:
                self._note_failure(error, retries.judge(error))

    async def answer_all(self, requests: Sequence[Request]) -> list[Response]:
        """Each is retried alone, so a line may have more choices than its tenant has streams."""
        tasks = [asyncio.create_task(self.answer(request)) for request in requests]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def answer(self, request: Request) -> Response:
        """Raises WarmlaneError if the request is at fault, and UserError if the job must stop."""
        attempts, runtime_limits = itertools.count(), 0
        while True:
            try:
                async with self._streams.hold():
                    response = await self._send(request)
            except WarmlaneError as error:
                runtime_limits += error.reason == Reason.RUNTIME_LIMIT
                verdict = retries.judge(error, runtime_limits)
                if verdict is Verdict.BAD_LINE or is_oversized(error):
                    raise
                self._note_failure(error, verdict)
                await asyncio.sleep(retries.wait_seconds(error, next(attempts), random.random()))
            else:
                self.waiting_for = ""
                self._outage.note_answer()
                return response

    async def _send(self, request: Request) -> Response:
        keywords = _set_fields(request)
        if isinstance(request, EmbedRequest):
            return await self._client.embed(keywords.pop("inputs", []), **keywords)
        keywords.pop("sampling", None)
        response = await self._client.generate(**keywords, **_set_fields(request.sampling))
        if not request.HasField("logprobs"):
            response.ClearField("tokens")
        return response

    def _note_failure(self, error: WarmlaneError, verdict: Verdict) -> None:
        if verdict is Verdict.FATAL:
            raise self._router.explain(error) from error
        self.waiting_for = error.reason or "no router answers"
        if verdict is Verdict.UNAVAILABLE:
            seconds = self._outage.note_failure(time.monotonic())
            if seconds >= retries.MAX_OUTAGE_SECONDS:
                cause = self._router.explain(error)
                raise UserError(f"gave up after {seconds:.0f} s: {cause}") from error


def _set_fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}
