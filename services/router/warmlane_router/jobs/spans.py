"""The router's spans for one answer: one for each engine that had it, and one for each gap.

An engine that is killed takes its own spans with it, so these tell that part too.
"""

from opentelemetry.trace import INVALID_SPAN, Span, SpanKind

from warmlane_common.errors import Reason
from warmlane_common.telemetry import tracing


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
