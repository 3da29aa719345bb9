"""The one place where a request's error becomes a gRPC status."""

import math

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from warmlane_common.errors import Reason, RequestError

ERROR_DOMAIN = "warmlane"

CODES = {
    Reason.INVALID_FIELD: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.MALFORMED_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.REQUEST_TOO_LARGE: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.PROMPT_TOO_LONG: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.TEMPLATE_REFUSED: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.INVALID_KEY: grpc.StatusCode.UNAUTHENTICATED,
    Reason.MODEL_NOT_ALLOWED: grpc.StatusCode.PERMISSION_DENIED,
    Reason.MODEL_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.STREAM_LIMIT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.ROUTER_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.REQUEST_RATE_LIMIT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.TOKEN_RATE_LIMIT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.QUEUE_WAIT_LIMIT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.BUDGET_SPENT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.REQUEST_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.LEDGER_OFF: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.LEDGER_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.NO_ENGINE: grpc.StatusCode.UNAVAILABLE,
    Reason.SHUTTING_DOWN: grpc.StatusCode.UNAVAILABLE,
    Reason.FORGET_INCOMPLETE: grpc.StatusCode.UNAVAILABLE,
    Reason.ENGINE_LOST: grpc.StatusCode.ABORTED,
    Reason.DEADLINE_PASSED: grpc.StatusCode.DEADLINE_EXCEEDED,
    Reason.SLOW_REQUEST: grpc.StatusCode.DEADLINE_EXCEEDED,
    Reason.RUNTIME_LIMIT: grpc.StatusCode.DEADLINE_EXCEEDED,
    Reason.REQUEST_KILLS_ENGINES: grpc.StatusCode.INTERNAL,
    Reason.INTERNAL_ERROR: grpc.StatusCode.INTERNAL,
}


def to_status(error: RequestError, request_id: str) -> grpc.Status:
    status = status_pb2.Status(code=CODES[error.reason].value[0], message=str(error))
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN)
    info.metadata["request_id"] = request_id
    if error.limit:
        info.metadata["limit"] = str(error.limit)
    status.details.add().Pack(info)
    if error.retry_seconds is not None:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(math.ceil(error.retry_seconds * 1000))
        status.details.add().Pack(retry)
    return rpc_status.to_status(status)
