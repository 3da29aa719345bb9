"""Admits a request within this router's limits, or says at once which budget is full."""

import contextlib
from collections.abc import Iterator, Sequence

from warmlane.internal.v1.engine_pb2 import Load
from warmlane_common.errors import Reason, RequestError
from warmlane_router.admission import estimates
from warmlane_router.admission.accounts import Account, Clock, Lane, Ticket
from warmlane_router.admission.thread_shares import weight
from warmlane_router.admission.workers import RETRY_SECONDS, Hold, Workers
from warmlane_router.policy.tenants import Policy

_EXTRA_RPCS = 16  # Beyond max_streams: those that are still being read, or need no engine.


class Admission:
    def __init__(self, policy: Policy, clock: Clock) -> None:
        self.accounts: dict[str, Account] = {}
        self.workers = Workers()
        self._clock = clock
        self.configure(policy)

    def configure(self, policy: Policy) -> None:
        self._configured = set(policy.tenants)
        for name, tenant in policy.tenants.items():
            account = self.accounts.setdefault(name, Account(name, tenant.settings))
            account.settings = settings = tenant.settings
            account.requests.set_limit(settings.requests_per_minute, self._clock())
            account.tokens.set_limit(settings.tokens_per_minute, self._clock())
        config, tenants = policy.config, [self.accounts[name] for name in policy.tenants]
        removed = [self.accounts[name] for name in self.accounts.keys() - self._configured]
        self.workers.divide(config.workers, config.request_memory_limit, tenants, removed)
        for account in removed:
            self._close_if_removed(account)

    def lane(self, tenant: str, batch_priority: bool = False) -> Lane:
        account = self.accounts[tenant]
        return Lane(account, lowered=batch_priority and account.settings.priority != "batch")

    @contextlib.contextmanager
    def hold(self, account: Account, needs_engine: bool = True) -> Iterator[Hold]:
        """Holds an RPC's workers for the scope, and counts any refusal within it."""
        try:
            most_rpcs = min(account.max_streams + _EXTRA_RPCS, account.max_workers)
            if account.rpcs >= most_rpcs + (0 if needs_engine else _EXTRA_RPCS):
                raise too_many_streams(Lane(account), account.rpcs, account.max_streams)
            hold = Hold(self.workers, account, may_use_spare=not needs_engine)
            account.rpcs += 1
            try:
                yield hold
            finally:
                account.rpcs -= 1
                hold.release()
                self._close_if_removed(account)
        except RequestError as error:
            if error.retry_seconds is not None:
                account.refusals[error.reason] += 1
            raise

    @contextlib.contextmanager
    def admit(
        self, lane: Lane, model: str, estimate: estimates.Estimate, engines: Sequence[Load]
    ) -> Iterator[Ticket]:
        """Holds a stream for the scope. With no `engines`, no wait is predicted."""
        account = lane.account
        if account.streams >= (limit := lane.stream_limit(account.max_streams)):
            raise too_many_streams(lane, account.streams, limit)
        self.check_rates(account, estimate)
        self._check_wait(lane, model, engines)
        ticket = Ticket(lane, model, estimate, self._clock)
        try:
            yield ticket
        finally:
            ticket.release()

    def count_refused(self, account: Account) -> None:
        """For a request that was parsed, but refused before it could be admitted."""
        if not account.requests.wait_seconds(1, now := self._clock()):
            account.requests.take(1, now)

    def check_rates(self, account: Account, estimate: estimates.Estimate) -> None:
        now = self._clock()
        request_wait = account.requests.wait_seconds(1, now)
        token_wait = account.tokens.wait_seconds(estimate.tokens, now) if estimate.tokens else 0
        if request_wait or token_wait:
            raise too_fast(account, request_wait, token_wait)

    def _close_if_removed(self, account: Account) -> None:
        if account.name not in self._configured and not account.rpcs:
            del self.accounts[account.name]

    def _check_wait(self, lane: Lane, model: str, engines: Sequence[Load]) -> None:
        account, settings = lane.account, lane.account.settings
        if not (backlog := account.backlogs.get((lane, model))):
            return
        busy = (key for other in self.accounts.values() for key in other.backlogs)
        fraction = weight(lane) / sum(weight(other) for other, used in busy if used == model)
        wait = estimates.wait_seconds(backlog, engines, fraction, settings.max_threads)
        limit = min(settings.max_queue_wait, settings.max_runtime)
        if wait > limit:
            budget = "max_queue_wait" if limit == settings.max_queue_wait else "max_runtime"
            raise RequestError(
                Reason.QUEUE_WAIT_LIMIT,
                f"this request would wait about {wait:,.1f} s behind the others of tenant "
                f'"{account.name}"; its limit is {limit:g} s ({budget}). Retry later.',
                max(RETRY_SECONDS, wait - limit),
            )


def too_many_streams(lane: Lane, streams: int, limit: int) -> RequestError:
    budget = "3/4 of max_streams, for batch_priority" if lane.lowered else "max_streams"
    return RequestError(
        Reason.STREAM_LIMIT,
        f'tenant "{lane.account.name}" has {streams:,} requests open; its limit is {limit:,} '
        f"({budget}). Retry when one ends.",
        RETRY_SECONDS,
        limit,
    )


def too_fast(account: Account, request_wait: float, token_wait: float) -> RequestError:
    """Names the rate that takes longer to have room."""
    settings, wait = account.settings, max(request_wait, token_wait)
    reason, unit, limit = (
        (Reason.REQUEST_RATE_LIMIT, "requests", settings.requests_per_minute)
        if wait == request_wait
        else (Reason.TOKEN_RATE_LIMIT, "tokens", settings.tokens_per_minute)
    )
    return RequestError(
        reason,
        f'tenant "{account.name}" would pass its {limit:,} {unit} a minute '
        f"({unit}_per_minute). Retry in {wait:.1f} s.",
        wait,
        settings.requests_per_minute or 0,
    )


def waited_too_long(tenant: str, limit_seconds: float) -> RequestError:
    """For a request whose wait was longer than predicted."""
    return RequestError(
        Reason.QUEUE_WAIT_LIMIT,
        f'this request did not start within the {limit_seconds:g} s of tenant "{tenant}" '
        "(max_queue_wait). Retry later.",
        RETRY_SECONDS,
    )
