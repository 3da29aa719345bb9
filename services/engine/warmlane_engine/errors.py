"""What a request is told when an exception ends it."""

import structlog

from warmlane.internal.v1.engine_pb2 import Refusal
from warmlane_common.errors import RequestError, internal_error

log = structlog.get_logger()


def refusal_for(error: Exception, stage: str = "") -> Refusal:
    """Any exception but a RequestError is a bug, and is logged. `stage` is what failed."""
    if not isinstance(error, RequestError):
        if stage:
            log.exception("intake failed", job=stage, exc_info=error)
        else:
            log.exception("request failed", exc_info=error)
        error = internal_error()
    return Refusal(reason=error.reason, message=str(error))
