"""The router's record of one answer: what engines have sent and the caller has yet to read."""

import asyncio
import time
from array import array
from collections.abc import Sequence
from datetime import timedelta

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_common.telemetry import tracing
from warmlane_router.admission.accounts import Ticket
from warmlane_router.jobs import metrics
from warmlane_router.jobs.job import Job, OutOfTime
from warmlane_router.jobs.rpc import Rpc

_CONVENTIONAL_SAMPLING = {"temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty"}


class Generation(Job):
    """Unread tokens pile up in one message, so a slow reader costs at most its own answer."""

    def __init__(
        self, rpc: Rpc, ticket: Ticket, request: api.GenerateRequest, standbys: Sequence[str] = ()
    ) -> None:
        super().__init__(rpc, ticket)
        self.request = request
        self.standbys = standbys  # The models that its alias keeps warm at weight 0.
        self._generated_ids = array("i")
        self._unread = api.GenerateStreamResponse(request_id=rpc.request_id, model=self.model)
        self._news = asyncio.Event()
        self._reason = api.FINISH_REASON_UNSPECIFIED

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
            self._note_speed()  # Callers give up on the slowest answers.
            self._news.set()

    async def read(self) -> api.GenerateStreamResponse:
        """Waits for news and returns all of it. An error comes after the tokens before it."""
        while not (self._unread.tokens or self._unread.HasField("finish")):
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        chunk, self._unread = self._unread, api.GenerateStreamResponse()
        chunk.text = "".join(token.text for token in chunk.tokens)
        return chunk

    def log_fields(self) -> dict[str, object]:
        fields = super().log_fields()
        fields["cached_prompt_tokens"] = self.ticket.usage.cached_prompt_tokens
        fields["generated_tokens"] = self.ticket.usage.generated_tokens
        if self._reason:
            fields["finish"] = self._finish_name
        return fields

    def span_attributes(self) -> tracing.Attributes:
        attributes = dict(super().span_attributes())
        if self._reason:
            attributes["gen_ai.response.finish_reasons"] = [self._finish_name.lower()]
        if seconds := self._seconds.get("first_token"):
            attributes["gen_ai.response.time_to_first_chunk"] = round(seconds, 4)
        return attributes

    @property
    def _finish_name(self) -> str:
        return api.FinishReason.Name(self._reason).removeprefix("FINISH_REASON_")

    def _submission(self) -> Submission:
        return Submission(
            request=self.request,
            max_new_tokens=self.settings.max_new_tokens or 0,
            generated_ids=self._generated_ids,
            uncached=not self.cached,
        )

    def _collect(self, progress: Progress) -> None:
        if progress.tokens:
            self._generated_ids.extend(token.id for token in progress.tokens)
            self._unread.tokens.extend(progress.tokens)
            self._news.set()
        if progress.finished:
            self._unread.tool_calls.extend(progress.tool_calls)
            self._unread.finish.stop = progress.stop

    def _note_speed(self) -> None:
        if tokens := self.ticket.usage.generated_tokens:
            seconds = time.monotonic() - self.rpc.arrived
            first_seconds = self._seconds.get("first_token", seconds)
            lane, labels = self.ticket.lane, self.rpc.gen_ai
            metrics.note_answer(lane, labels, first_seconds, seconds, tokens)

    def _explain_lateness(self) -> str:
        return (
            f"no token was ready within the {self.settings.max_runtime:g} s of tenant "
            f'"{self.tenant}" (max_runtime). Shorten the prompt, or send fewer at once.'
        )

    def _finish(self, reason: "api.FinishReason.ValueType") -> None:
        super()._finish(reason)
        self._reason, self._seconds["total"] = reason, time.monotonic() - self.rpc.arrived
        self._note_speed()
        timings = api.Timings()
        for name, seconds in self._seconds.items():
            getattr(timings, name).FromTimedelta(timedelta(seconds=seconds))
        seed = self.request.sampling.seed
        self._unread.finish.MergeFrom(
            api.Finish(reason=reason, seed=seed, timings=timings, usage=self.ticket.usage)
        )
        self._news.set()


def request_attributes(request: api.GenerateRequest, streamed: bool) -> tracing.Attributes:
    attributes: dict[str, float] = {"gen_ai.request.stream": streamed}
    if request.HasField("max_new_tokens"):
        attributes["gen_ai.request.max_tokens"] = request.max_new_tokens
    for field, value in request.sampling.ListFields():
        if field.name in _CONVENTIONAL_SAMPLING:
            attributes[f"gen_ai.request.{field.name}"] = value
    return attributes
