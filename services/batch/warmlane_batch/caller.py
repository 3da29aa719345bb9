"""Gets each request its answer, through whatever passes."""

import asyncio
import itertools
import random
import time
from typing import Any

from google.protobuf.message import Message

from warmlane.client import AsyncClient, WarmlaneError
from warmlane.v1.inference_pb2 import EmbedRequest
from warmlane_batch import retries
from warmlane_batch.records import Response
from warmlane_batch.requests import Failure, Request
from warmlane_batch.retries import Verdict
from warmlane_batch.streams import Streams
from warmlane_common.errors import Reason, UserError
from warmlane_common.rpc.router_address import OVERSIZED, RouterAddress, is_oversized

_PROBE_SECONDS = 20


class Caller:
    def __init__(self, client: AsyncClient, router: RouterAddress, concurrency: int) -> None:
        self.waiting_for = ""  # Why requests have been failing since the last answer.
        self._client = client
        self._router = router
        self._streams = Streams(concurrency)
        self._outage = retries.Outage()

    async def greet(self) -> None:
        """A router that is not there from the start is more likely a mistake than a restart."""
        try:
            await self._client.list_models(timeout=_PROBE_SECONDS)
        except WarmlaneError as error:
            if not error.reason or retries.judge(error) is Verdict.FATAL:
                raise self._router.explain(error) from error

    async def watch(self) -> None:
        """A frozen router fails no call, and an answer may rightly take hours."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            try:
                await self._client.list_models(timeout=_PROBE_SECONDS)
            except WarmlaneError as error:
                self._endure(error, retries.judge(error))

    async def answer(self, request: Request) -> Response | Failure:
        attempts, runtime_limits = itertools.count(), 0
        while True:
            try:
                async with self._streams.hold():
                    response = await self._call(request)
            except WarmlaneError as error:
                if is_oversized(error):
                    return Failure(Reason.REQUEST_TOO_LARGE, OVERSIZED)
                runtime_limits += error.reason == Reason.RUNTIME_LIMIT
                if (verdict := retries.judge(error, runtime_limits)) is Verdict.BAD_LINE:
                    return Failure(error.reason, error.message)
                self._endure(error, verdict)
                await asyncio.sleep(retries.wait_seconds(error, next(attempts), random.random()))
            else:
                self.waiting_for = ""
                self._outage.note_answer()
                return response

    async def _call(self, request: Request) -> Response:
        keywords = _set_fields(request)
        if isinstance(request, EmbedRequest):
            return await self._client.embed(keywords.pop("inputs", []), **keywords)
        keywords.pop("sampling", None)
        response = await self._client.generate(**keywords, **_set_fields(request.sampling))
        if not request.HasField("logprobs"):
            response.ClearField("tokens")
        return response

    def _endure(self, error: WarmlaneError, verdict: Verdict) -> None:
        if verdict is Verdict.FATAL:
            raise self._router.explain(error) from error
        self.waiting_for = error.reason or "no router answers"
        if verdict is Verdict.AWAY:
            seconds = self._outage.note_failure(time.monotonic())
            if seconds >= retries.PATIENCE_SECONDS:
                cause = self._router.explain(error)
                raise UserError(f"gave up after {seconds:.0f} s: {cause}") from error


def _set_fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}
