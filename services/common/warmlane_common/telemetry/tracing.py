"""Spans as every service makes them. Until `telemetry` installs an SDK, they do nothing.

A span never gets an error's message, which may quote a prompt. It gets the error's type.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence

import grpc
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from warmlane.v1.inference_pb2 import Usage
from warmlane_common.errors import RequestError

Attributes = Mapping[str, str | bool | int | float | Sequence[str]]

CANCELLED = "CANCELLED"
tracer = trace.get_tracer("warmlane")
_W3C = TraceContextTextMapPropagator()


def extract(carrier: Mapping[str, str]) -> Context:
    """The context that `traceparent` and `tracestate` name, or an empty one."""
    return _W3C.extract(carrier)


def carrier(span: Span) -> dict[str, str]:
    """The W3C headers for a span. An unsampled one has them too, to pass that decision on."""
    fields: dict[str, str] = {}
    _W3C.inject(fields, trace.set_span_in_context(span))
    return fields


def links_to(carrier: Mapping[str, str]) -> list[Link]:
    context = trace.get_current_span(extract(carrier)).get_span_context()
    return [Link(context)] if context.is_valid else []


def epoch_ns(monotonic_seconds: float) -> int:
    return time.time_ns() + round((monotonic_seconds - time.monotonic()) * 1e9)


def child(
    parent: Span,
    name: str,
    attributes: Attributes | None = None,
    kind: SpanKind = SpanKind.INTERNAL,
    start_ns: int | None = None,
) -> Span:
    """Starts a child span. An unsampled parent is returned itself, which costs nothing."""
    if not parent.is_recording() and not parent.get_span_context().trace_flags.sampled:
        return parent
    context = trace.set_span_in_context(parent)
    return tracer.start_span(name, context, kind, attributes, start_time=start_ns)


def usage(used: Usage) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": used.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": used.cached_prompt_tokens,
        "gen_ai.usage.output_tokens": used.generated_tokens,
        "warmlane.thread_seconds": round(used.thread_seconds, 4),
    }


def fail(span: Span, error_type: str, our_fault: bool) -> None:
    span.set_attribute("error.type", error_type)
    if our_fault:
        span.set_status(StatusCode.ERROR)


@contextlib.contextmanager
def scope(span: Span) -> Iterator[Span]:
    """Makes `span` current, so log lines get its trace id. Records any error, and ends it."""
    with trace.use_span(
        span, end_on_exit=True, record_exception=False, set_status_on_exception=False
    ):
        try:
            yield span
        except asyncio.CancelledError:
            span.set_attribute("error.type", CANCELLED)
            raise
        except RequestError as error:
            fail(span, error.reason.value, our_fault=False)  # The RPC's span assigns the blame.
            raise
        except grpc.aio.AioRpcError as error:
            fail(span, error.code().name, our_fault=True)
            raise
        except Exception as error:
            fail(span, type(error).__name__, our_fault=True)
            raise
