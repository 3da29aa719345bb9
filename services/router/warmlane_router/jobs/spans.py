"""The router's spans for one job: one for each engine that had it, and one for each failover.

A killed engine never exports its own spans, so these are the only record of its part.
"""

from opentelemetry.trace import INVALID_SPAN, Span, SpanKind

from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason
from warmlane_common.requests import Request
from warmlane_common.telemetry import tracing
from warmlane_router.admission.accounts import Lane

_CONVENTIONAL_SAMPLING = {"temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty"}


class JobSpans:
    def __init__(self, rpc_span: Span) -> None:
        self.span: Span = INVALID_SPAN
        self._rpc_span = rpc_span

    def dispatch(self, engine: str, resumed_tokens: int) -> None:
        self.end()
        attributes: tracing.Attributes = {
            "warmlane.engine": engine,
            "warmlane.resumed_tokens": resumed_tokens,
        }
        self.span = tracing.child(self._rpc_span, "dispatch", attributes, SpanKind.CLIENT)

    def lose_engine(self) -> None:
        tracing.fail(self.span, Reason.ENGINE_LOST.value, our_fault=True)
        self.end()
        self.span = tracing.child(self._rpc_span, "failover")

    def end(self, error_type: str = "") -> None:
        if error_type:
            tracing.fail(self.span, error_type, our_fault=False)
        self.span.end()
        self.span = INVALID_SPAN


def operation_name(request: Request) -> str:
    """As OpenTelemetry's GenAI conventions name it, or "" for a request that runs no model."""
    if isinstance(request, api.GenerateRequest):
        return "chat" if request.messages else "text_completion"
    if isinstance(request, api.RerankRequest):
        return "rerank"  # The conventions have no name for it.
    return "embeddings" if isinstance(request, api.EmbedRequest) else ""


def admission_attributes(lane: Lane) -> tracing.Attributes:
    """The tenant's budget, and the requests that are ahead of this one."""
    account, settings = lane.account, lane.account.settings
    return {
        "warmlane.priority": lane.priority,
        "warmlane.threads": settings.threads,
        "warmlane.streams": account.streams,
        "warmlane.queued_streams": account.queued_streams,
        **({"warmlane.max_threads": settings.max_threads} if settings.max_threads else {}),
    }


def request_attributes(request: api.GenerateRequest, streamed: bool) -> tracing.Attributes:
    attributes: dict[str, float] = {"gen_ai.request.stream": streamed}
    if request.HasField("max_new_tokens"):
        attributes["gen_ai.request.max_tokens"] = request.max_new_tokens
    for field, value in request.sampling.ListFields():
        if field.name in _CONVENTIONAL_SAMPLING:
            attributes[f"gen_ai.request.{field.name}"] = value
    return attributes
