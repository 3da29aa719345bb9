"""What each tenant holds and has used."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from warmlane.v1.inference_pb2 import Usage
from warmlane_common.config.schema import TenantSettings
from warmlane_router.admission.estimates import Backlog, Estimate
from warmlane_router.admission.rates import Bucket, Meter

Clock = Callable[[], float]


@dataclass(eq=False)
class Account:
    """One tenant's open requests and totals. A reload replaces only its settings and limits."""

    name: str
    settings: TenantSettings
    max_streams: int = 0
    max_workers: int = 0
    reserved_workers: int = 0
    workers: int = 0
    rpcs: int = 0  # Open RPCs, whether they have been admitted yet or not.
    reads: int = 0  # Open RPCs whose message has not arrived.
    streams: int = 0  # Open RPCs that have been admitted.
    queued_since: dict["Ticket", float] = field(default_factory=dict)  # Oldest first.
    # By lane and model. An entry is deleted when its last request ends.
    backlogs: dict[tuple["Lane", str], Backlog] = field(default_factory=dict)
    requests: Bucket = field(default_factory=Bucket)
    tokens: Bucket = field(default_factory=Bucket)
    thread_seconds: Meter = field(default_factory=Meter)
    refusals: Counter[str] = field(default_factory=Counter)
    statuses: Counter[str] = field(default_factory=Counter)
    key_uses: dict[str, float] = field(default_factory=dict)  # The last, in Unix seconds.
    slo_misses: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    usual_answer_tokens: float = 256.0
    usual_cached_tokens: float = 0.0

    @property
    def queued_streams(self) -> int:
        return len(self.queued_since)


class Lane(NamedTuple):
    """One tenant's requests of one priority. `lowered` is for those that set batch_priority."""

    account: Account
    lowered: bool = False

    @property
    def name(self) -> str:
        return f"{self.account.name} (batch)" if self.lowered else self.account.name

    @property
    def priority(self) -> str:
        return "batch" if self.lowered else self.account.settings.priority

    def stream_limit(self, max_streams: int) -> int:
        """Batch work leaves a quarter of the tenant's streams to its interactive callers."""
        return max(1, 3 * max_streams // 4) if self.lowered and max_streams else max_streams


class Ticket:
    """One request's hold on its tenant's budgets, from its creation until `release`."""

    def __init__(self, lane: Lane, model: str, estimate: Estimate, clock: Clock) -> None:
        self.lane = lane
        self.account = account = lane.account
        self.model = model
        self.usage = Usage()
        self.queued = True
        self.refunded = False
        self.estimate = estimate
        self._unread_tokens = max(0, estimate.prompt_tokens - round(account.usual_cached_tokens))
        self._clock = clock
        self._counted_tokens = Counter[str]()
        self._backlog = account.backlogs.setdefault((lane, model), Backlog())
        self._count_open(+1)
        account.queued_since[self] = clock()
        self._backlog.unread_tokens += self._unread_tokens
        account.requests.take(1, clock())
        account.tokens.take(estimate.tokens, clock())
        self._charged_tokens = estimate.tokens

    @property
    def paid_tokens(self) -> int:
        usage = self.usage
        return usage.prompt_tokens - usage.cached_prompt_tokens + usage.generated_tokens

    def refund(self) -> None:
        """Takes the request off its tenant's request rate, because it never got to run."""
        self.refunded = True
        self.account.requests.take(-1, self._clock())

    def record(self, usage: Usage) -> None:
        """Records the request's total usage so far. The first record takes it off the queue."""
        self._leave_queue()
        account, before, self.usage = self.account, self.usage, usage
        account.thread_seconds.add(usage.thread_seconds - before.thread_seconds, self._clock())
        account.prompt_tokens += self._growth("prompt", usage.prompt_tokens)
        account.cached_prompt_tokens += self._growth("cached", usage.cached_prompt_tokens)
        account.generated_tokens += self._growth("generated", usage.generated_tokens)
        self._charge(max(self._charged_tokens, self.paid_tokens))

    def record_seconds(self, thread_seconds: float) -> None:
        """Records the total time of a request that ends with no more tokens to count."""
        self.account.thread_seconds.add(thread_seconds - self.usage.thread_seconds, self._clock())
        self.usage.thread_seconds = thread_seconds

    def release(self) -> None:
        self._leave_queue()
        self._count_open(-1)
        if not self._backlog.streams:
            del self.account.backlogs[self.lane, self.model]
        self._charge(self.paid_tokens)
        if generated := self.usage.generated_tokens:
            account, cached = self.account, self.usage.cached_prompt_tokens
            account.usual_answer_tokens += (generated - account.usual_answer_tokens) / 10
            account.usual_cached_tokens += (cached - account.usual_cached_tokens) / 10

    def _growth(self, kind: str, tokens: int) -> int:
        """Usage can fall on a cancel or a failover, but a Prometheus counter must never fall."""
        growth = max(0, tokens - self._counted_tokens[kind])
        self._counted_tokens[kind] += growth
        return growth

    def _leave_queue(self) -> None:
        if self.queued:
            self.queued = False
            del self.account.queued_since[self]
            self._backlog.unread_tokens -= self._unread_tokens

    def _charge(self, total_tokens: int) -> None:
        self.account.tokens.take(total_tokens - self._charged_tokens, self._clock())
        self._charged_tokens = total_tokens

    def _count_open(self, sign: int) -> None:
        self.account.streams += sign
        self._backlog.streams += sign
        self._backlog.answer_tokens += sign * self.estimate.answer_tokens
