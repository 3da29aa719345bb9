"""What the router measures as requests pass. Every label's values come from the config."""

from collections import Counter
from collections.abc import Mapping

from opentelemetry import metrics

from warmlane_router.admission.accounts import Account, Lane
from warmlane_router.admission.thread_shares import inter_token_seconds

meter = metrics.get_meter("warmlane")
statuses_without_tenant = Counter[str]()

# The GenAI conventions' buckets, continued upwards: a CPU can take minutes.
_DURATIONS = [0.01 * 2**power for power in range(17)]
_FIRST_TOKENS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5]
_FIRST_TOKENS += [10, 20, 40, 80, 160]
_PAUSES = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5]
_WAITS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 120, 300]


def _histogram(name: str, description: str, buckets: list[float]) -> metrics.Histogram:
    return meter.create_histogram(
        name, "s", description, explicit_bucket_boundaries_advisory=buckets
    )


_duration = _histogram("gen_ai.server.request.duration", "From arrival to end.", _DURATIONS)
_first_token = _histogram(
    "gen_ai.server.time_to_first_token", "From arrival to the first token.", _FIRST_TOKENS
)
_per_token = _histogram(
    "gen_ai.server.time_per_output_token", "An answer's mean pause between tokens.", _PAUSES
)
_queue_wait = _histogram(
    "warmlane.tenant.queue_wait", "From arrival until a request starts or gives up.", _WAITS
)


def queue_labels(lane: Lane, model: str) -> dict[str, str]:
    return {"tenant": lane.account.name, "priority": lane.priority, "model": model}


def note_duration(
    account: Account, gen_ai: Mapping[str, str], seconds: float, error_type: str
) -> None:
    failure = {"error.type": error_type} if error_type else {}
    _duration.record(seconds, {**gen_ai, "tenant": account.name, **failure})


def note_queue_wait(lane: Lane, model: str, seconds: float) -> None:
    _queue_wait.record(seconds, queue_labels(lane, model))


def note_answer(
    lane: Lane, gen_ai: Mapping[str, str], first_seconds: float, seconds: float, tokens: int
) -> None:
    """For an answer that began, however it ended. Both times count from its arrival."""
    labels = {**gen_ai, "tenant": lane.account.name}
    _first_token.record(first_seconds, labels)
    if tokens > 1:
        pause_seconds = (seconds - first_seconds) / (tokens - 1)
        _per_token.record(pause_seconds, labels)
        if not lane.lowered:  # A batch_priority request has no target to miss.
            lane.account.slo_misses += pause_seconds > inter_token_seconds(lane)
