"""The router's record of one Rerank request: the logits that engines have sent so far."""

import math

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_common.telemetry import tracing
from warmlane_router.admission.accounts import Ticket
from warmlane_router.jobs.job import Job
from warmlane_router.jobs.rpc import Rpc


class Reranking(Job):
    def __init__(self, rpc: Rpc, ticket: Ticket, request: api.RerankRequest) -> None:
        super().__init__(rpc, ticket)
        self._request = request
        self._logits: list[float] = []

    @property
    def results(self) -> int:
        return len(self._logits)

    async def response(self) -> bytes:
        await self._outcome()
        ranked = sorted(enumerate(self._logits), key=lambda scored: -scored[1])
        results = [
            api.RerankResult(index=index, logit=logit, score=_logistic(logit))
            for index, logit in ranked[: self._request.top_n or None]
        ]
        return api.RerankResponse(
            results=results,
            usage=self.ticket.usage,
            request_id=self.rpc.request_id,
            model=self.model,
        ).SerializeToString()

    def log_fields(self) -> dict[str, object]:
        return super().log_fields() | {"inputs": len(self._request.documents)}

    def span_attributes(self) -> tracing.Attributes:
        return {**super().span_attributes(), "warmlane.inputs": len(self._request.documents)}

    def _submission(self) -> Submission:
        return Submission(rerank=self._request, embedded_inputs=self.results)

    def _collect(self, progress: Progress) -> None:
        self._logits += (vector.values[0] for vector in progress.embeddings)

    def _explain_lateness(self) -> str:
        return (
            f"{self.results:,} of {len(self._request.documents):,} documents were scored within "
            f'the {self.settings.max_runtime:g} s of tenant "{self.tenant}" (max_runtime). '
            "Send fewer at once."
        )


def _logistic(logit: float) -> float:
    odds = math.exp(-abs(logit))  # It cannot overflow.
    return (1 if logit > 0 else odds) / (1 + odds)
