"""The router's record of one answer: what the engine has sent and the caller has yet to read."""

import asyncio
import time
from datetime import timedelta

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason, RequestError
from warmlane_router.calls import Call


class EngineLost(Exception):
    """The link broke before the answer ended."""


class Generation:
    """Unread tokens pile up in one message, so a slow reader costs at most its own answer."""

    def __init__(self, call: Call, model: str, request: api.GenerateRequest) -> None:
        self.model = model
        self._call = call
        self._request = request
        self._unread = api.GenerateStreamResponse(request_id=call.request_id, model=model)
        self._news = asyncio.Event()
        self._error: Exception | None = None
        self._usage = api.Usage()
        self._reason = api.FINISH_REASON_UNSPECIFIED
        self._seconds: dict[str, float] = {}  # By the names of the fields of Timings.

    def submission(self) -> Submission:
        submission = Submission(request=self._request)
        if self._call.deadline is not None:
            submission.timeout_seconds = self._call.deadline - time.monotonic()
        return submission

    def receive(self, progress: Progress) -> None:
        elapsed = time.monotonic() - self._call.arrived
        self._usage.CopyFrom(progress.usage)
        self._seconds.setdefault("queued", elapsed)
        if progress.usage.generated_tokens:
            self._seconds.setdefault("first_token", elapsed)
        self._unread.tokens.extend(progress.tokens)
        if progress.finished:
            self._reason, self._seconds["total"] = progress.finished, elapsed
            self._unread.finish.CopyFrom(self._finish())
        elif progress.HasField("refused"):
            self.fail(RequestError(Reason(progress.refused.reason), progress.refused.message))
        elif progress.timed_out:
            self.fail(RequestError(Reason.DEADLINE_PASSED, "the call's deadline passed."))
        if progress.tokens or progress.finished:
            self._news.set()

    def fail(self, error: Exception) -> None:
        self._error = error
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
        fields: dict[str, object] = {
            "prompt_tokens": self._usage.prompt_tokens,
            "generated_tokens": self._usage.generated_tokens,
        }
        if self._reason:
            fields["finish"] = api.FinishReason.Name(self._reason).removeprefix("FINISH_REASON_")
        return fields | {
            f"{name}_seconds": round(s, 3) for name, s in self._seconds.items() if name != "total"
        }

    def _finish(self) -> api.Finish:
        timings = api.Timings()
        for name, seconds in self._seconds.items():
            getattr(timings, name).FromTimedelta(timedelta(seconds=seconds))
        seed = self._request.sampling.seed
        return api.Finish(reason=self._reason, seed=seed, timings=timings, usage=self._usage)
