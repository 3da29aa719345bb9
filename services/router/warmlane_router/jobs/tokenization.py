"""The router's record of one Tokenize or Detokenize request."""

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_router.admission.accounts import Ticket
from warmlane_router.jobs.job import RESPONSE_COPIES, Job
from warmlane_router.jobs.rpc import Rpc

_USUAL_GROWTH = 3  # A response is this many times its request, unless tokens are single bytes.


class Tokenization(Job):
    def __init__(
        self, rpc: Rpc, ticket: Ticket, request: api.TokenizeRequest | api.DetokenizeRequest
    ) -> None:
        super().__init__(rpc, ticket)
        rpc.fit_answer(RESPONSE_COPIES * _USUAL_GROWTH * request.ByteSize())
        self._request = request
        self._response = b""

    @property
    def results(self) -> int:
        return 0

    async def response(self) -> bytes:
        await self._outcome()
        return self._response

    def log_fields(self) -> dict[str, object]:
        return {"thread_seconds": super().log_fields()["thread_seconds"]}

    def _submission(self) -> Submission:
        if isinstance(self._request, api.DetokenizeRequest):
            return Submission(detokenize=self._request)
        return Submission(tokenize=self._request)

    def _collect(self, progress: Progress) -> None:
        self.rpc.fit_answer(RESPONSE_COPIES * len(tokenized := progress.tokenized))
        self._response = tokenized

    def _note_queue_wait(self) -> None:
        """That metric is for requests that wait for a step."""

    def _explain_lateness(self) -> str:
        return (
            f"the input was not tokenized within the {self.settings.max_runtime:g} s of tenant "
            f'"{self.tenant}" (max_runtime). Send fewer at once.'
        )
