"""A failed HTTP request: its status, and its body as each API would write it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import grpc

from warmlane.client import WarmlaneError
from warmlane_common.errors import Reason
from warmlane_common.rpc.router_address import OVERSIZED, is_oversized

Json = dict[str, Any]

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.UNPROCESSABLE_ENTITY,
    grpc.StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    grpc.StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    grpc.StatusCode.FAILED_PRECONDITION: HTTPStatus.CONFLICT,
    grpc.StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    grpc.StatusCode.ABORTED: HTTPStatus.BAD_GATEWAY,
    grpc.StatusCode.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}
_WORTH_RETRYING = 408, 429, 502, 503, 504
_TGI_TYPES = {
    401: "authentication",
    403: "permission",
    404: "not_found",
    429: "overloaded",
    502: "incomplete_generation",
    503: "overloaded",
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
# In a router's message, these are the caller's text, a config key and what a grammar's fault is.
_VERBATIM = r'"[^"]*"|\(\w+\)|cannot be enforced: .*'
# Any other word is a field if it comes first or after "set", or if it is spelled like no word.
_PATH = r"[a-z]\w*(?:\[\d+\]|\.\w+)*"
_FIELD = re.compile(rf"{_VERBATIM}|(?P<field>(?:^|(?<=set )|\b(?=[a-z]+(?:_|\[|\.\w))){_PATH})")
_NO_FIELDS = None, "the", "this"
# Where OpenAI has a code that its callers match on. Others are our reason, in lower case.
_OPENAI_CODES: dict[str, str] = {
    Reason.INVALID_KEY: "invalid_api_key",
    Reason.PROMPT_TOO_LONG: "context_length_exceeded",
    Reason.BUDGET_SPENT: "insufficient_quota",
    Reason.REQUEST_RATE_LIMIT: "rate_limit_exceeded",
    Reason.TOKEN_RATE_LIMIT: "rate_limit_exceeded",
}


@dataclass(eq=False)
class HttpError(Exception):
    status: int
    reason: str  # The router's, or else one of the gateway's own. Logs and spans get only this.
    message: str
    parameter: str | None = None
    retry_seconds: float | None = None
    request_id: str = ""  # Set if the router has seen the request, and so has logged it.
    never_fits: bool = False  # It asks for more at once than its budget can ever admit.

    @property
    def headers(self) -> dict[str, str]:
        is_hopeless = self.never_fits or self.reason == Reason.BUDGET_SPENT
        if is_hopeless or self.status not in _WORTH_RETRYING:
            # OpenAI's and Anthropic's SDKs obey this. Without it, they repeat a 429 or a 500 twice.
            challenge = {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
            return {"x-should-retry": "false", **challenge}
        if self.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
            return {"Retry-After": str(math.ceil(self.retry_seconds or 1))}
        return {}


def invalid(parameter: str, fault: str) -> HttpError:
    message = f"{parameter or 'the body'} {fault}."
    return HttpError(
        HTTPStatus.UNPROCESSABLE_ENTITY, Reason.INVALID_FIELD, message, parameter or None
    )


def too_large(message: str) -> HttpError:
    return HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, Reason.REQUEST_TOO_LARGE, message)


def from_router(
    error: WarmlaneError, rpcs: int = 1, name_of: Callable[[str], str] = str
) -> HttpError:
    """`rpcs` is how many the HTTP request made at once. `name_of` gives the caller's names."""
    if is_oversized(error):
        return too_large(OVERSIZED)
    if not error.reason:  # gRPC's own message would tell the caller our addresses.
        message = "the gateway cannot reach its router. Retry."
        return HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "NO_ROUTER", message)
    status = _STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
    message = error.message.replace("ListModels", "GET /v1/models")
    parameter = "model" if error.reason.startswith("MODEL_") else None
    if error.code is grpc.StatusCode.INVALID_ARGUMENT:
        first = _FIELD.match(message)
        if error.reason == Reason.INVALID_FIELD and first and first["field"] not in _NO_FIELDS:
            parameter = name_of(first["field"])
        message = _FIELD.sub(lambda m: name_of(m[0]) if m["field"] else m[0], message)
    return HttpError(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE if error.reason == Reason.REQUEST_TOO_LARGE else status,
        error.reason,
        message,
        parameter,
        retry_seconds=error.retry_after_seconds,
        request_id=error.request_id,
        never_fits=0 < error.limit < rpcs,
    )


def as_tgi(error: HttpError) -> tuple[int, Json]:
    kind = _TGI_TYPES.get(error.status, "validation" if error.status < 500 else "generation")
    return error.status, {"error": error.message, "error_type": kind}


def as_openai(error: HttpError) -> tuple[int, Json]:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    details = {
        "message": _worded(error, too_long="this model's maximum context length is exceeded"),
        "type": _OPENAI_TYPES.get(error.status, usual),
        "param": error.parameter,
        "code": _OPENAI_CODES.get(error.reason, error.reason.lower()),
    }
    if error.reason == Reason.BUDGET_SPENT:
        details["type"] = details["code"]
    return _without_422(error.status), {"error": details}


def as_anthropic(error: HttpError) -> tuple[int, Json]:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    details: Json = {
        "type": _ANTHROPIC_TYPES.get(error.status, usual),
        "message": _worded(error, too_long="prompt is too long"),
    }
    if error.parameter == "thread":  # The SDK's tool runner then sends whole conversations.
        details["details"] = {"error_code": "thread_unsupported_request"}
    return _without_422(error.status), {"type": "error", "error": details}


def _worded(error: HttpError, too_long: str) -> str:
    """Clients such as LiteLLM look for those words, and then fall back to a longer context."""
    is_too_long = error.reason == Reason.PROMPT_TOO_LONG
    return f"{too_long}: {error.message}" if is_too_long else error.message


def _without_422(status: int) -> int:
    return HTTPStatus.BAD_REQUEST if status == HTTPStatus.UNPROCESSABLE_ENTITY else status
