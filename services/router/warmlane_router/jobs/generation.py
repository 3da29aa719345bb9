"""The router's record of one answer: what engines have sent and the caller has yet to read."""

import asyncio
import secrets
import time
from array import array
from collections.abc import AsyncIterator
from datetime import timedelta

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason, RequestError
from warmlane_common.telemetry import tracing
from warmlane_router.admission.accounts import Ticket
from warmlane_router.jobs import metrics
from warmlane_router.jobs.job import Job, OutOfTime
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.jobs.spans import request_attributes

_TOKEN_BYTES = 128  # What a token or an alternative takes while we hold it, with its copies.


class Generation(Job):
    """Unread tokens pile up in one message, so a slow reader costs at most its own answer."""

    def __init__(
        self, rpc: Rpc, ticket: Ticket, request: api.GenerateRequest, streamed: bool = False
    ) -> None:
        super().__init__(rpc, ticket)
        self.request = request
        self.delivery_seconds = 0.0  # Spent waiting for the caller to take chunks.
        self._streamed = streamed
        self._has_been_read = False
        self._delivered_tokens = self._scored_prompt_tokens = 0
        self._generated_ids = array("i")
        self._unread = api.GenerateStreamResponse(request_id=rpc.request_id, model=self.model)
        self._news = asyncio.Event()
        self._reason = api.FINISH_REASON_UNSPECIFIED
        if not request.sampling.HasField("seed"):
            request.sampling.seed = secrets.randbits(48)  # Small enough to survive JavaScript.
        rpc.span.set_attributes(request_attributes(request, streamed))
        ceilings = [self.settings.max_new_tokens]  # Unlike the request's limit, these need not fit.
        if self.settings.clamp_max_new_tokens:
            ceilings.append(request.max_new_tokens)
            request.ClearField("max_new_tokens")
        self._ceiling_tokens = min(filter(None, ceilings), default=0)

    @property
    def cached(self) -> bool:
        return self.ticket.account.settings.cache != "off"

    @property
    def results(self) -> int:
        return len(self._generated_ids)

    def end(self, cause: Exception) -> None:
        if isinstance(cause, OutOfTime) and self._generated_ids:
            self._finish(api.FINISH_REASON_TIME_LIMIT)
        else:
            super().end(cause)
            self._note_speed()  # Or the metrics would miss the slow answers that callers abandon.

    def fail(self, cause: Exception) -> None:
        super().fail(cause)
        self._news.set()

    async def chunks(self) -> AsyncIterator[api.GenerateStreamResponse]:
        """A stream's chunk must have been delivered before the next is asked for."""
        finished = False
        while not finished:
            finished = (chunk := await self.read()).HasField("finish")
            yield chunk
            self._delivered_tokens += (
                len(chunk.prompt_tokens) + len(chunk.tokens)
            ) * self._streamed

    async def read(self) -> api.GenerateStreamResponse:
        """Waits for unread tokens and returns them all. An error is raised once they are read."""
        while not (self._unread.tokens or self._unread.HasField("finish")):
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        chunk, self._unread = self._unread, api.GenerateStreamResponse()
        self._has_been_read = True
        chunk.text = "".join(token.text for token in chunk.tokens)
        chunk.reasoning = "".join(token.reasoning for token in chunk.tokens)
        return chunk

    def explain_loss(self) -> RequestError:
        if self._streamed and self._has_been_read:  # A retry would repeat what the caller has seen.
            message = "the answer broke off, and no engine could resume it."
            return RequestError(Reason.ENGINE_LOST, message)
        return super().explain_loss()

    def log_fields(self) -> dict[str, object]:
        fields = super().log_fields()
        fields["cached_prompt_tokens"] = self.ticket.usage.cached_prompt_tokens
        fields["generated_tokens"] = self.ticket.usage.generated_tokens
        if reasoning_tokens := self.ticket.usage.reasoning_tokens:
            fields["reasoning_tokens"] = reasoning_tokens
        if self._reason:
            fields["finish"] = self._finish_name
        return fields

    def span_attributes(self) -> tracing.Attributes:
        attributes = dict(super().span_attributes())
        attributes["warmlane.seconds.delivering"] = round(self.delivery_seconds, 4)
        if self._reason:
            attributes["gen_ai.response.finish_reasons"] = [self._finish_name.lower()]
        if seconds := self.rpc.seconds.get("first_token"):
            attributes["gen_ai.response.time_to_first_chunk"] = round(seconds, 4)
        return attributes

    @property
    def _finish_name(self) -> str:
        return api.FinishReason.Name(self._reason).removeprefix("FINISH_REASON_")

    def _submission(self) -> Submission:
        return Submission(
            request=self.request,
            max_new_tokens=self._ceiling_tokens,
            generated_ids=self._generated_ids,
            uncached=not self.cached,
        )

    def _collect(self, progress: Progress) -> None:
        if progress.prompt_tokens:  # They replace those of an engine that was lost just after.
            self._scored_prompt_tokens = len(progress.prompt_tokens)
            self._make_room(new_tokens=0)
            del self._unread.prompt_tokens[:]
            self._unread.prompt_tokens.extend(progress.prompt_tokens)
        if progress.tokens:
            self._make_room(len(progress.tokens))
            self._generated_ids.extend(token.id for token in progress.tokens)
            self._unread.tokens.extend(progress.tokens)
            self._news.set()
        if progress.finished:
            self._unread.tool_calls.extend(progress.tool_calls)
            self._unread.finish.stop = progress.stop
            self._unread.finish.unenforced.extend(progress.unenforced)

    def _make_room(self, new_tokens: int) -> None:
        held = self._scored_prompt_tokens + self.results + new_tokens - self._delivered_tokens
        self.rpc.fit_answer(held * (1 + self.request.logprobs) * _TOKEN_BYTES)

    def _note_speed(self) -> None:
        if tokens := self.ticket.usage.generated_tokens:
            seconds = time.monotonic() - self.rpc.arrived
            first_seconds = self.rpc.seconds.get("first_token", seconds)
            lane, labels = self.ticket.lane, self.rpc.gen_ai
            metrics.note_answer(lane, labels, first_seconds, seconds, tokens)

    def _explain_lateness(self) -> str:
        return (
            f"no token was ready within the {self.settings.max_runtime:g} s of tenant "
            f'"{self.tenant}" (max_runtime). Shorten the prompt, or send fewer at once.'
        )

    def _finish(self, reason: "api.FinishReason.ValueType") -> None:
        super()._finish(reason)
        self._reason, self.rpc.seconds["total"] = reason, time.monotonic() - self.rpc.arrived
        self._note_speed()
        timings = api.Timings()
        for name, seconds in self.rpc.seconds.items():
            getattr(timings, name).FromTimedelta(timedelta(seconds=seconds))
        seed = self.request.sampling.seed
        self._unread.finish.MergeFrom(
            api.Finish(reason=reason, seed=seed, timings=timings, usage=self.ticket.usage)
        )
        self._news.set()
