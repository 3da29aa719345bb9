"""What a failed RPC means: wait and try again, record an error, or stop the job."""

import math
from enum import Enum, auto

from grpc import StatusCode

from warmlane.client import WarmlaneError
from warmlane_common.errors import Reason

MAX_OUTAGE_SECONDS = 300  # A router that restarts may have a large model to load and warm.
_SEPARATE_OUTAGES_SECONDS = 60
_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 15
# Waiting behind others may have used up max_runtime, or the prompt may always take too long.
_RUNTIME_ATTEMPTS = 3


class Verdict(Enum):
    BUSY = auto()  # Retried for as long as it takes.
    UNAVAILABLE = auto()  # Retried for MAX_OUTAGE_SECONDS.
    BAD_LINE = auto()
    FATAL = auto()


def judge(error: WarmlaneError, runtime_limits: int = 0) -> Verdict:
    """`runtime_limits` counts the times that this request has failed with RUNTIME_LIMIT."""
    if error.code in (StatusCode.UNAUTHENTICATED, StatusCode.UNIMPLEMENTED):
        return Verdict.FATAL
    if error.reason == Reason.BUDGET_SPENT:  # It may last for weeks. The job can be resumed.
        return Verdict.FATAL
    # An error with no reason is from the network or a proxy, and says nothing about the line.
    if not error.reason or error.code in (StatusCode.UNAVAILABLE, StatusCode.ABORTED):
        return Verdict.UNAVAILABLE
    if error.code is StatusCode.RESOURCE_EXHAUSTED:
        return Verdict.BUSY
    if error.reason == Reason.RUNTIME_LIMIT and runtime_limits < _RUNTIME_ATTEMPTS:
        return Verdict.BUSY
    return Verdict.BAD_LINE


def wait_seconds(error: WarmlaneError, attempt: int, draw: float) -> float:
    """Exponential backoff. `draw` is the jitter, from 0 to 1."""
    backoff = min(_LONGEST_WAIT_SECONDS, _FIRST_WAIT_SECONDS * 2.0 ** min(attempt, 16))
    return (error.retry_after_seconds or 0) + draw * backoff


class Outage:
    """Times a series of failures. An answer, or a long gap between failures, ends it."""

    def __init__(self) -> None:
        self._first = self._last = -math.inf

    def note_failure(self, now: float) -> float:
        """Returns how many seconds the outage has lasted."""
        if now - self._last > _SEPARATE_OUTAGES_SECONDS:
            self._first = now
        self._last = now
        return now - self._first

    def note_answer(self) -> None:
        self._last = -math.inf
