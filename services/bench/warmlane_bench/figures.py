"""Statistics over replies, as docs/benchmarking.md defines them, and the search for the limit."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from warmlane_bench.targets import Reply

MAX_USERS = 4096


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Summary:
    """None stands for a figure that the replies do not give."""

    finished: int
    refused: int
    failed: int
    errors: dict[str, int]
    prompt_tokens: int
    generated_tokens: int
    seconds: float
    mean_open_requests: float
    tp_tokens_per_second: float
    is_tokens_per_second: float | None
    first_token_seconds: Percentiles | None
    pause_seconds: Percentiles | None
    cache_hit_rate: float | None
    share_at_slo: float | None
    meets_slo: bool


def summarize(replies: Sequence[Reply], slo: float) -> Summary:
    """A reply that we cancelled counts for its tokens and pauses, but has no speed."""
    served = [reply for reply in replies if reply.arrivals and not reply.failure]
    finished = [reply for reply in served if reply.finished]
    failures = [reply.failure for reply in replies if reply.failure]
    speeds = [speed(reply) for reply in finished]
    judged, fast = len(speeds) + len(failures), sum(each >= slo for each in speeds)
    seconds = _span_seconds(replies)
    open_seconds = sum(reply.arrivals[-1] - reply.sent for reply in served)
    return Summary(
        finished=len(finished),
        refused=sum(failure.refused for failure in failures),
        failed=sum(not failure.refused for failure in failures),
        errors=dict(Counter(failure.status for failure in failures)),
        prompt_tokens=sum(reply.prompt_tokens for reply in served),
        generated_tokens=sum(reply.generated_tokens for reply in served),
        seconds=seconds,
        mean_open_requests=open_seconds / seconds if seconds else 0,
        tp_tokens_per_second=throughput(replies),
        is_tokens_per_second=statistics.mean(speeds) if speeds else None,
        first_token_seconds=percentiles(reply.first_token_seconds for reply in served),
        pause_seconds=percentiles(b - a for r in served for a, b in itertools.pairwise(r.arrivals)),
        cache_hit_rate=_cache_hit_rate(finished),
        share_at_slo=fast / judged if judged else None,
        meets_slo=judged > 0 and judged - fast <= allowed_misses(judged),
    )


def allowed_misses(requests: int) -> int:
    """The SLO holds while 90% of requests get it."""
    return requests // 10


def speed(reply: Reply) -> float:
    """IS: tokens per second from sending to the last token, so waiting counts."""
    return reply.generated_tokens / (reply.arrivals[-1] - reply.sent)


def throughput(replies: Sequence[Reply]) -> float:
    """TP: tokens per second over all users. The tokens of a failed answer do not count."""
    seconds = _span_seconds(replies)
    return sum(r.generated_tokens for r in replies if not r.failure) / seconds if seconds else 0


def percentiles(values: Iterable[float]) -> Percentiles | None:
    """Uses the nearest rank, so each percentile is a value that was measured."""
    if not (ranked := sorted(values)):
        return None
    return Percentiles(*(ranked[math.ceil(len(ranked) * p / 100) - 1] for p in (50, 90, 99, 100)))


def worst_pause_seconds(replies: Iterable[Reply], start: float, end: float) -> float:
    """The longest pause that overlaps the period, at its whole length."""
    pauses = (pause for reply in replies for pause in itertools.pairwise(reply.arrivals))
    return max(b - a for a, b in pauses if b > start and a < end)


def next_users(verdicts: Mapping[int, bool], guess: int = 1, stride: int = 1) -> int | None:
    """The number of users to try next, or None once the answer is known.

    The search moves away from `guess` in strides that double until the verdict changes, and then
    bisects. A right guess therefore takes two trials.
    """
    if not verdicts:
        return max(guess, 1)
    low = max((users for users, passed in verdicts.items() if passed), default=0)
    high = min((users for users, passed in verdicts.items() if not passed), default=MAX_USERS + 1)
    if high - low <= 1:
        return None
    step = stride << (len(verdicts) - 1)
    if all(verdicts.values()):
        return min(low + step, MAX_USERS)
    if not any(verdicts.values()):
        return max(high - step, 1)
    return (low + high) // 2


def highest_passing(verdicts: Iterable[tuple[float, bool]]) -> float:
    """The highest load below the first that failed, or 0. A success above a failure is ignored."""
    passing = itertools.takewhile(lambda verdict: verdict[1], sorted(verdicts))
    return max((load for load, _ in passing), default=0)


def _span_seconds(replies: Sequence[Reply]) -> float:
    ends = [reply.arrivals[-1] for reply in replies if reply.arrivals]
    return max(ends) - min(reply.sent for reply in replies) if ends else 0


def _cache_hit_rate(replies: Sequence[Reply]) -> float | None:
    """Some servers leave the count out when it is 0, so one reply that has it is enough."""
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    return sum(cached) / prompt_tokens if cached and prompt_tokens else None
