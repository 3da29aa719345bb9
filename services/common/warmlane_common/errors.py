"""Errors that a person can act on. Any other exception is a bug."""

from enum import StrEnum


class UserError(Exception):
    """A fault in what the operator gave us. The command line prints it as one line."""


class Reason(StrEnum):
    """The `ErrorInfo.reason` of a failed request. Callers match on these, so never rename one."""

    INVALID_FIELD = "INVALID_FIELD"
    MALFORMED_REQUEST = "MALFORMED_REQUEST"
    SLOW_REQUEST = "SLOW_REQUEST"
    REQUEST_TOO_LARGE = "REQUEST_TOO_LARGE"
    PROMPT_TOO_LONG = "PROMPT_TOO_LONG"
    TEMPLATE_REFUSED = "TEMPLATE_REFUSED"
    INVALID_KEY = "INVALID_KEY"
    MODEL_NOT_ALLOWED = "MODEL_NOT_ALLOWED"
    MODEL_NOT_FOUND = "MODEL_NOT_FOUND"
    STREAM_LIMIT = "STREAM_LIMIT"
    ROUTER_FULL = "ROUTER_FULL"
    REQUEST_RATE_LIMIT = "REQUEST_RATE_LIMIT"
    TOKEN_RATE_LIMIT = "TOKEN_RATE_LIMIT"
    QUEUE_WAIT_LIMIT = "QUEUE_WAIT_LIMIT"
    BUDGET_SPENT = "BUDGET_SPENT"
    RUNTIME_LIMIT = "RUNTIME_LIMIT"
    NO_ENGINE = "NO_ENGINE"
    SHUTTING_DOWN = "SHUTTING_DOWN"
    FORGET_INCOMPLETE = "FORGET_INCOMPLETE"
    LEDGER_UNAVAILABLE = "LEDGER_UNAVAILABLE"
    LEDGER_OFF = "LEDGER_OFF"
    REQUEST_NOT_FOUND = "REQUEST_NOT_FOUND"
    ENGINE_LOST = "ENGINE_LOST"
    DEADLINE_PASSED = "DEADLINE_PASSED"
    REQUEST_KILLS_ENGINES = "REQUEST_KILLS_ENGINES"
    INTERNAL_ERROR = "INTERNAL_ERROR"


class RequestError(Exception):
    """Ends one request. The router maps its reason to a gRPC status."""

    def __init__(
        self, reason: Reason, message: str, retry_seconds: float | None = None, limit: int = 0
    ) -> None:
        """`limit` is how many requests a budget that is full can ever admit at once."""
        super().__init__(message)
        self.reason = reason
        self.retry_seconds = retry_seconds
        self.limit = limit


def invalid(message: str) -> RequestError:
    return RequestError(Reason.INVALID_FIELD, message)


def internal_error() -> RequestError:
    """For an exception that no code expected. It omits that one's text, which may hold a prompt."""
    return RequestError(Reason.INTERNAL_ERROR, "a bug in warmlane failed this request.")


def drop_frames(error: BaseException | None) -> None:
    """Frees the request that a handled exception's frames hold, without the cycle collector."""
    while error is not None:
        error.__traceback__ = error.__cause__ = None
        error = error.__context__


def quote(text: str, limit: int = 80) -> str:
    """Quotes a user's text for a message: on one line, and short enough for gRPC's trailers."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])
    return f'"{shown}..."' if len(text) > limit else f'"{shown}"'
