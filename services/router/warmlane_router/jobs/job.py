"""The router's record of one request that engines work on. Each kind of request subclasses it."""

import asyncio
import time
from abc import ABC, abstractmethod

from warmlane.internal.v1.engine_pb2 import Progress, Refusal, Submission, Waits
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason, RequestError
from warmlane_common.telemetry import tracing
from warmlane_router.admission.accounts import Ticket
from warmlane_router.jobs import metrics
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.jobs.spans import JobSpans

RESPONSE_COPIES = 3  # As the engine sent it, as it is written, and in gRPC's buffer.


class EngineLost(Exception):
    """The job's engine went away, and no other took over."""


class OutOfTime(Exception):
    """The tenant's max_runtime has passed."""


def _refusal_error(refusal: Refusal) -> RequestError:
    """A newer engine may give a reason that this router does not know."""
    return RequestError(
        Reason.__members__.get(refusal.reason, Reason.INTERNAL_ERROR), refusal.message
    )


class Job(ABC):
    def __init__(self, rpc: Rpc, ticket: Ticket) -> None:
        self.ticket = ticket
        self.model = ticket.model
        self.tenant = ticket.account.name
        self.settings = ticket.account.settings  # Kept, so a reload cannot change its limits.
        self.engines = 0  # How many engines it has been sent to.
        self.digest = ""  # Of the model file that made its results.
        self.stop_cause: Exception | None = None
        self.ended = asyncio.Event()  # Set once its outcome is known.
        self.rpc = rpc
        self.spans = JobSpans(rpc.span)
        self._error: Exception | None = None
        self._first_cached_tokens: int | None = None
        self._earlier_thread_seconds = 0.0
        self._waits = Waits()

    @property
    @abstractmethod
    def results(self) -> int:
        """The tokens or vectors that it has so far. Its next engine goes on after them."""

    def submit_to(self, digest: str) -> Submission:
        """What to send to its next engine, which serves the model file with this digest."""
        self.digest = digest
        self.engines += 1
        self._earlier_thread_seconds = self.ticket.usage.thread_seconds
        if not self.ticket.queued:
            self._first_cached_tokens = self.ticket.usage.cached_prompt_tokens
        submission = self._submission()
        submission.tenant, submission.lane = self.tenant, self.ticket.lane.name
        submission.max_input_length = self.settings.max_input_length or 0
        submission.trace_context.update(tracing.carrier(self.spans.span))
        submission.resumed = self.engines > 1
        submission.request_id = self.rpc.request_id
        if self.rpc.deadline is not None:
            submission.timeout_seconds = self.rpc.deadline - time.monotonic()
        return submission

    def receive(self, progress: Progress) -> None:
        usage = progress.usage
        if usage.prompt_tokens or progress.finished or not progress.HasField("end"):
            self._record(usage)
        else:  # It ended before this engine read any of it.
            self.ticket.record_seconds(self._earlier_thread_seconds + usage.thread_seconds)
        self._collect(progress)
        self._waits.MergeFrom(progress.waits)
        if progress.finished:
            self._finish(progress.finished)
        elif progress.HasField("refused"):
            self.end(_refusal_error(progress.refused))
        elif progress.timed_out:
            self.end(RequestError(Reason.DEADLINE_PASSED, "the RPC's deadline passed."))
        elif progress.cancelled:
            self.end(self.stop_cause or EngineLost())

    def end(self, cause: Exception) -> None:
        if isinstance(cause, OutOfTime):
            cause = RequestError(Reason.RUNTIME_LIMIT, self._explain_lateness())
        self.spans.end(cause.reason.value if isinstance(cause, RequestError) else tracing.CANCELLED)
        if self.ticket.queued:  # It never started. Leaving it out would hide the longest waits.
            self._note_queue_wait()
        self.fail(cause)

    def fail(self, cause: Exception) -> None:
        """Gives the caller an error. It records nothing, so it cannot raise."""
        self._error = cause
        self.ended.set()

    def explain_loss(self) -> RequestError:
        """The caller's error when the job's engine is lost and no other takes over."""
        return RequestError(Reason.NO_ENGINE, "the engine went away. Retry.")

    def log_fields(self) -> dict[str, object]:
        usage = self.ticket.usage
        fields: dict[str, object] = {
            "prompt_tokens": usage.prompt_tokens,
            "thread_seconds": round(usage.thread_seconds, 4),
        }
        if self.engines > 1:
            fields["failovers"] = self.engines - 1
        if busiest := self._waits.busiest_other_tenant:
            fields["busiest_other_tenant"] = busiest
        seconds = {**self.rpc.seconds, **self._waits.seconds}
        return fields | {f"{n}_seconds": round(s, 3) for n, s in seconds.items() if n != "total"}

    def span_attributes(self) -> tracing.Attributes:
        return {**tracing.usage(self.ticket.usage), "gen_ai.response.id": self.rpc.request_id}

    @abstractmethod
    def _submission(self) -> Submission:
        """Returns a submission with the fields that are particular to this kind of job."""

    @abstractmethod
    def _collect(self, progress: Progress) -> None: ...

    @abstractmethod
    def _explain_lateness(self) -> str: ...

    async def _outcome(self) -> None:
        await self.ended.wait()
        if self._error:
            raise self._error

    def _finish(self, reason: "api.FinishReason.ValueType") -> None:
        self.spans.end()
        self.ended.set()

    def _note_queue_wait(self) -> None:
        seconds = time.monotonic() - self.rpc.arrived
        metrics.note_queue_wait(self.ticket.lane, self.model, seconds)

    def _record(self, reported: api.Usage) -> None:
        usage = api.Usage()
        usage.CopyFrom(reported)  # Holding on to `reported` would keep its whole message alive.
        usage.thread_seconds += self._earlier_thread_seconds
        if self._first_cached_tokens is not None:
            usage.cached_prompt_tokens = self._first_cached_tokens
        if self.ticket.queued:
            self._note_queue_wait()
        self.ticket.record(usage)
        elapsed = time.monotonic() - self.rpc.arrived
        self.rpc.seconds.setdefault("queued", elapsed)
        if usage.generated_tokens and "first_token" not in self.rpc.seconds:
            self.rpc.seconds["first_token"] = elapsed
            self.rpc.prompt_thread_seconds = usage.thread_seconds
