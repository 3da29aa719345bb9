"""The router's record of one Embed request: the vectors that engines have sent so far."""

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_common.telemetry import tracing
from warmlane_router.admission.accounts import Ticket
from warmlane_router.jobs.job import RESPONSE_COPIES, Job
from warmlane_router.jobs.rpc import Rpc

_FLOAT_BYTES = 4


class Embedding(Job):
    def __init__(
        self, rpc: Rpc, ticket: Ticket, request: api.EmbedRequest, dimensions: int
    ) -> None:
        super().__init__(rpc, ticket)
        rpc.fit_answer(RESPONSE_COPIES * len(request.inputs) * dimensions * _FLOAT_BYTES)
        self._request = request
        self._response = api.EmbedResponse(request_id=rpc.request_id, model=self.model)

    @property
    def results(self) -> int:
        return len(self._response.embeddings)

    async def response(self) -> bytes:
        await self._outcome()
        self._response.usage.CopyFrom(self.ticket.usage)
        return self._response.SerializeToString()

    def log_fields(self) -> dict[str, object]:
        return super().log_fields() | {"inputs": len(self._request.inputs)}

    def span_attributes(self) -> tracing.Attributes:
        attributes = {**super().span_attributes(), "warmlane.inputs": len(self._request.inputs)}
        for first in self._response.embeddings[:1]:
            attributes["gen_ai.embeddings.dimension.count"] = len(first.values)
        return attributes

    def _submission(self) -> Submission:
        return Submission(embed=self._request, embedded_inputs=self.results)

    def _collect(self, progress: Progress) -> None:
        self._response.embeddings.extend(progress.embeddings)

    def _explain_lateness(self) -> str:
        return (
            f"{self.results:,} of {len(self._request.inputs):,} inputs were embedded within the "
            f'{self.settings.max_runtime:g} s of tenant "{self.tenant}" (max_runtime). '
            "Send fewer at once."
        )
