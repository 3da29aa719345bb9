"""What a request is told when an exception ends it."""

import structlog

from warmlane.internal.v1.engine_pb2 import Refusal
from warmlane_common.errors import RequestError, drop_frames, internal_error

log = structlog.get_logger()


def refusal_for(error: Exception, stage: str = "") -> Refusal:
    """Any exception but a RequestError is a bug, and is logged. `stage` is what failed."""
    refusal = error if isinstance(error, RequestError) else internal_error()
    if refusal is not error:
        if stage:
            log.exception("intake failed", job=stage, exc_info=error)
        else:
            log.exception("request failed", exc_info=error)
    drop_frames(error)
    return Refusal(reason=refusal.reason, message=str(refusal))
