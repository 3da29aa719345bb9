"""The router's record of one answer: what engines have sent and the caller has yet to read."""

import asyncio
import time
from array import array
from collections.abc import Sequence
from datetime import timedelta

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_common import tracing
from warmlane_common.errors import Reason, RequestError
from warmlane_router import request_metrics
from warmlane_router.accounts import Ticket
from warmlane_router.calls import Call
from warmlane_router.legs import Legs


class EngineLost(Exception):
    """The answer's engine went away, and no other took over."""


class OutOfTime(Exception):
    """The tenant's max_runtime has passed."""


class Generation:
    """Unread tokens pile up in one message, so a slow reader costs at most its own answer."""

    def __init__(
        self, call: Call, ticket: Ticket, request: api.GenerateRequest, standbys: Sequence[str] = ()
    ) -> None:
        self.ticket = ticket
        self.model = ticket.model
        self.tenant = ticket.account.name
        self.settings = ticket.account.settings  # A reload does not move a running answer's end.
        self.request = request
        self.standbys = standbys  # The models that its alias keeps warm at weight 0.
        self.engines = 0  # That it has been sent to.
        self.generated_ids = array("i")
        self.digest = ""  # Of the model that wrote them.
        self.stop_cause: Exception | None = None
        self.ended = asyncio.Event()  # No engine has it, and none will.
        self.call = call
        self.legs = Legs(call.span)
        self._unread = api.GenerateStreamResponse(request_id=call.request_id, model=self.model)
        self._news = asyncio.Event()
        self._error: Exception | None = None
        self._first_cached_tokens: int | None = None
        self._earlier_thread_seconds = 0.0
        self._reason = api.FINISH_REASON_UNSPECIFIED
        self._seconds: dict[str, float] = {}  # By the names of the fields of Timings.

    @property
    def cached(self) -> bool:
        return self.ticket.account.settings.cache != "off"

    def submit_to(self, digest: str) -> Submission:
        """What to send to its next engine, which serves the model file with this digest."""
        self.digest = digest
        self.engines += 1
        self._earlier_thread_seconds = self.ticket.usage.thread_seconds
        if not self.ticket.queued:
            self._first_cached_tokens = self.ticket.usage.cached_prompt_tokens
        submission = Submission(
            request=self.request,
            tenant=self.tenant,
            lane=self.ticket.lane.name,
            max_input_length=self.settings.max_input_length or 0,
            max_new_tokens=self.settings.max_new_tokens or 0,
            generated_ids=self.generated_ids,
            uncached=not self.cached,
            trace_context=tracing.carrier(self.legs.span),
            request_id=self.call.request_id,
        )
        if self.call.deadline is not None:
            submission.timeout_seconds = self.call.deadline - time.monotonic()
        return submission

    def receive(self, progress: Progress) -> None:
        # A sequence that ends in the queue has used nothing, whatever its prompt's length.
        if progress.usage.thread_seconds or progress.finished or not progress.HasField("end"):
            self._record(progress.usage)
        if progress.tokens:
            self.generated_ids.extend(token.id for token in progress.tokens)
            self._unread.tokens.extend(progress.tokens)
            self._news.set()
        if progress.finished:
            self._unread.tool_calls.extend(progress.tool_calls)
            self._finish(progress.finished)
        elif progress.HasField("refused"):
            self.end(RequestError(Reason(progress.refused.reason), progress.refused.message))
        elif progress.timed_out:
            self.end(RequestError(Reason.DEADLINE_PASSED, "the call's deadline passed."))
        elif progress.cancelled:
            self.end(self.stop_cause or EngineLost())

    def end(self, cause: Exception) -> None:
        if isinstance(cause, OutOfTime):
            if self.generated_ids:
                self._finish(api.FINISH_REASON_TIME_LIMIT)
                return
            cause = RequestError(
                Reason.RUNTIME_LIMIT,
                f"no token was ready within the {self.settings.max_runtime:g} s of tenant "
                f'"{self.tenant}" (max_runtime). Shorten the prompt, or send fewer at once.',
            )
        self.legs.end(cause.reason.value if isinstance(cause, RequestError) else tracing.CANCELLED)
        if self.ticket.queued:  # Leaving it out would hide the longest waits.
            self._note_queue_wait()
        self._error = cause
        self._news.set()
        self.ended.set()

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
        usage = self.ticket.usage
        fields: dict[str, object] = {
            "prompt_tokens": usage.prompt_tokens,
            "cached_prompt_tokens": usage.cached_prompt_tokens,
            "generated_tokens": usage.generated_tokens,
            "thread_seconds": round(usage.thread_seconds, 4),
        }
        if self.engines > 1:
            fields["failovers"] = self.engines - 1
        if self._reason:
            fields["finish"] = self._finish_name
        return fields | {
            f"{name}_seconds": round(s, 3) for name, s in self._seconds.items() if name != "total"
        }

    def span_attributes(self) -> tracing.Attributes:
        attributes = {
            **tracing.usage(self.ticket.usage),
            "gen_ai.response.id": self.call.request_id,
        }
        if self._reason:
            attributes["gen_ai.response.finish_reasons"] = [self._finish_name.lower()]
        if seconds := self._seconds.get("first_token"):
            attributes["gen_ai.response.time_to_first_chunk"] = round(seconds, 4)
        return attributes

    @property
    def _finish_name(self) -> str:
        return api.FinishReason.Name(self._reason).removeprefix("FINISH_REASON_")

    def _note_queue_wait(self) -> None:
        seconds = time.monotonic() - self.call.arrived
        request_metrics.note_queue_wait(self.ticket.lane, self.model, seconds)

    def _record(self, reported: api.Usage) -> None:
        usage = api.Usage()
        usage.CopyFrom(reported)  # Holding on to `reported` would keep its whole message alive.
        usage.thread_seconds += self._earlier_thread_seconds
        if self._first_cached_tokens is not None:
            usage.cached_prompt_tokens = self._first_cached_tokens
        if self.ticket.queued:
            self._note_queue_wait()
        self.ticket.record(usage)
        elapsed = time.monotonic() - self.call.arrived
        self._seconds.setdefault("queued", elapsed)
        if usage.generated_tokens:
            self._seconds.setdefault("first_token", elapsed)

    def _finish(self, reason: "api.FinishReason.ValueType") -> None:
        self._reason, self._seconds["total"] = reason, time.monotonic() - self.call.arrived
        self.legs.end()
        request_metrics.note_answer(
            self.ticket.lane,
            self.call.gen_ai,
            first_seconds=self._seconds.get("first_token", self._seconds["total"]),
            seconds=self._seconds["total"],
            tokens=self.ticket.usage.generated_tokens,
        )
        timings = api.Timings()
        for name, seconds in self._seconds.items():
            getattr(timings, name).FromTimedelta(timedelta(seconds=seconds))
        seed = self.request.sampling.seed
        self._unread.finish.CopyFrom(
            api.Finish(reason=reason, seed=seed, timings=timings, usage=self.ticket.usage)
        )
        self._news.set()
        self.ended.set()
