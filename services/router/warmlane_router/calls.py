"""The scope of one RPC: however it ends, it gets one status and one log line."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import grpc
import structlog

from warmlane_common.errors import Reason, RequestError
from warmlane_router.statuses import CODES, to_status

Context = grpc.aio.ServicerContext[Any, Any]
log = structlog.get_logger()


@dataclass
class Call:
    deadline: float | None  # On the monotonic clock, like `arrived`.
    arrived: float = field(default_factory=time.monotonic)
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    log_fields: dict[str, object] = field(default_factory=dict)  # Never a caller's own text.


class Calls:
    def __init__(self) -> None:
        self._open = 0
        self._draining = False

    @contextlib.asynccontextmanager
    async def open(self, rpc: str, context: Context) -> AsyncIterator[Call]:
        remaining = context.time_remaining()
        call = Call(deadline=None if remaining is None else time.monotonic() + remaining)
        code, error = grpc.StatusCode.CANCELLED, None
        self._open += 1
        try:
            if self._draining:
                raise RequestError(Reason.SHUTTING_DOWN, "this router is shutting down. Retry.")
            yield call
            code = grpc.StatusCode.OK
        except RequestError as refusal:
            error = refusal
        except Exception:
            log.exception("request failed", request_id=call.request_id)
            error = RequestError(Reason.INTERNAL_ERROR, "a bug in warmlane failed this request.")
        finally:
            self._open -= 1
            _log_end(rpc, call, code, error)
        if error:
            await context.abort_with_status(to_status(error, call.request_id))

    async def drain(self) -> None:
        """Refuses new calls, and waits for the open ones."""
        self._draining = True
        while self._open:
            await asyncio.sleep(0.02)


def bearer_key(context: Context) -> str:
    """The key that the caller sent, or "" if it sent none."""
    for name, value in context.invocation_metadata() or ():
        if name == "authorization":
            scheme, _, key = str(value).strip().partition(" ")
            return key.strip() if scheme.lower() == "bearer" else ""
    return ""


def _log_end(rpc: str, call: Call, code: grpc.StatusCode, error: RequestError | None) -> None:
    now = time.monotonic()
    if error:
        code, call.log_fields["reason"] = CODES[error.reason], error.reason.value
    # gRPC reports a passed deadline as a cancellation, and the caller's clock runs a little ahead.
    elif code is grpc.StatusCode.CANCELLED and call.deadline and now > call.deadline - 0.02:
        code = grpc.StatusCode.DEADLINE_EXCEEDED
    log.info(
        "request finished",
        rpc=rpc,
        status=code.name,
        **call.log_fields,
        total_seconds=round(now - call.arrived, 3),
        request_id=call.request_id,
    )
