"""Where a sequence's time went, as plain numbers. Spans are made from them on another thread."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


class Stage(Enum):
    QUEUE = "queue"
    CACHE_LOOKUP = "cache lookup"
    PREFILL = "prefill"
    DECODE = "decode"
    PREEMPTED = "preempted"


class Mark(NamedTuple):
    """Time used so far. The difference of two marks says who had the engine between them."""

    at: float
    lane_seconds: dict[str, float]
    own_seconds: float
    capped_seconds: float


@dataclass
class Phase:
    stage: Stage
    start: Mark
    tokens: int = 0  # Found by a lookup, or else computed.
    steps: int = 0
    step_sequences: int = 0
    longest_pause_seconds: float = 0


@dataclass
class Timeline:
    """Each phase lasts until the next begins, and the last until `end`."""

    phases: list[Phase] = field(default_factory=list)
    end: Mark | None = None
    preemptions: int = 0
    threads: int = 0
    stepped_at: float = 0


def seconds_by_lane(start: Mark, end: Mark) -> Counter[str]:
    """Leaves out the lanes that used no time."""
    return Counter(end.lane_seconds) - Counter(start.lane_seconds)
