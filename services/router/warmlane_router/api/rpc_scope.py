"""The scope of one RPC: however it ends, it gets one status, one log line and one span."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Mapping

import grpc
import structlog
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from opentelemetry import trace
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind

from warmlane_common.errors import Reason, RequestError, drop_frames, internal_error
from warmlane_common.requests import caller_request_id
from warmlane_common.telemetry import tracing
from warmlane_router.api.metering import note_end
from warmlane_router.api.reading import Context
from warmlane_router.api.statuses import CODES, to_status
from warmlane_router.jobs import metrics
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.usage.ledger import Ledger

Handler = Callable[[Rpc, Context], Awaitable[None]]
log = structlog.get_logger()

_POLLED = {"GetStatus"}  # Traced only as part of a caller's own trace.
# OpenTelemetry's conventions count only a server's own faults as errors of its span.
_OUR_FAULTS = {"ABORTED", "DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE"}


class RpcScopes:
    def __init__(self, ledger: Ledger | None) -> None:
        self._ledger = ledger
        self._open = 0
        self._draining = False

    def handlers(self, service: ServiceDescriptor, servicer: object) -> grpc.GenericRpcHandler:
        """Serves each method as a stream of bytes, so that no message is read before the key."""
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method.name: grpc.stream_stream_rpc_method_handler(
                functools.partial(self._serve, method, getattr(servicer, method.name))
            )
            for method in service.methods
        }
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    async def drain(self) -> None:
        """Refuses new RPCs, and waits for the open ones."""
        self._draining = True
        while self._open:
            await asyncio.sleep(0.02)

    async def _serve(
        self, method: MethodDescriptor, handle: Handler, _: object, context: Context
    ) -> None:
        remaining = context.time_remaining()
        rpc = Rpc(deadline=None if remaining is None else time.monotonic() + remaining)
        sent = {name: v for name, v in context.invocation_metadata() or () if isinstance(v, str)}
        rpc.span = _start_span(method, rpc, sent)
        if own_id := caller_request_id(sent):
            rpc.log_fields["caller_request_id"] = own_id
            rpc.span.set_attribute("warmlane.caller_request_id", own_id)
        code, error = grpc.StatusCode.CANCELLED, None
        self._open += 1
        with (
            trace.use_span(rpc.span, True, record_exception=False, set_status_on_exception=False),
            structlog.contextvars.bound_contextvars(request_id=rpc.request_id),
        ):
            try:
                if self._draining:
                    raise RequestError(Reason.SHUTTING_DOWN, "this router is shutting down. Retry.")
                await handle(rpc, context)
                code = grpc.StatusCode.OK
            except RequestError as refusal:
                drop_frames(error := refusal)
            except (asyncio.CancelledError, grpc.aio.InternalError) as hang_up:  # A write can fail.
                drop_frames(hang_up)
                raise asyncio.CancelledError from None
            except Exception as bug:
                log.exception("request failed")
                drop_frames(bug)
                error = internal_error()
            finally:
                self._open -= 1
                reason = error.reason.value if error else ""
                _end(method.name, rpc, ending := _status(rpc, code, error), reason)
                note_end(self._ledger, method.name, rpc, outcome=reason or ending)
        # A trailer, since gRPC's retry policies give up on an RPC once it has sent headers.
        trailers: list[tuple[str, str | bytes]] = [("x-request-id", rpc.request_id)]
        if error:
            status = to_status(error, rpc.request_id)
            code, trailers = status.code, [*status.trailing_metadata, *trailers]
            context.set_details(status.details)
        context.set_code(code)
        context.set_trailing_metadata(tuple(trailers))


def bearer_key(context: Context) -> str:
    """The key that the caller sent, or "" if it sent none."""
    for name, value in context.invocation_metadata() or ():
        if name == "authorization":
            scheme, _, key = str(value).strip().partition(" ")
            return key.strip() if scheme.lower() == "bearer" else ""
    return ""


def _start_span(method: MethodDescriptor, rpc: Rpc, sent: Mapping[str, str]) -> Span:
    parent = tracing.extract(sent)
    if method.name in _POLLED and not parent:
        return INVALID_SPAN
    name = f"{method.containing_service.full_name}/{method.name}"
    attributes = {
        "rpc.system.name": "grpc",
        "rpc.method": name,
        "warmlane.request_id": rpc.request_id,
    }
    return tracing.tracer.start_span(name, parent, SpanKind.SERVER, attributes)


def _status(rpc: Rpc, code: grpc.StatusCode, error: RequestError | None) -> str:
    if error:
        return CODES[error.reason].name
    # gRPC reports a passed deadline as a cancellation, and the caller's clock runs a little ahead.
    late = rpc.deadline and time.monotonic() > rpc.deadline - 0.02
    return "DEADLINE_EXCEEDED" if code is grpc.StatusCode.CANCELLED and late else code.name


def _end(method: str, rpc: Rpc, status: str, reason: str) -> None:
    seconds = time.monotonic() - rpc.arrived
    error_type = "" if status == "OK" else reason or status
    if reason:
        rpc.log_fields["reason"] = reason
    log.info(
        "request finished",
        rpc=method,
        status=status,
        **rpc.log_fields,
        total_seconds=round(seconds, 3),
    )
    rpc.span.set_attributes({"rpc.status_code": status, **rpc.gen_ai})
    if error_type:
        tracing.fail(rpc.span, error_type, our_fault=status in _OUR_FAULTS)
    if account := rpc.account:
        rpc.span.set_attribute("warmlane.tenant", account.name)
        account.statuses[status] += 1
        if rpc.operation:
            metrics.note_duration(account, rpc.gen_ai, seconds, error_type)
    elif error_type:
        metrics.statuses_without_tenant[status] += 1
