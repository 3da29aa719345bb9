"""Answers the RPCs that read the ledger or score a request, once their caller is known."""

import asyncio
import calendar
import contextlib
import re
import time
import weakref
from collections.abc import AsyncIterator, Callable
from datetime import date

from warmlane.v1 import admin_pb2 as admin
from warmlane.v1.inference_pb2 import FeedbackRequest
from warmlane_common.errors import Reason, RequestError, invalid, quote
from warmlane_common.requests import check_count
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.live_config import LiveConfig
from warmlane_router.policy.tenants import Tenant
from warmlane_router.usage import comparison, reports, writes
from warmlane_router.usage.connection import LedgerError
from warmlane_router.usage.ledger import DELIVERY_SECONDS, Ledger
from warmlane_router.usage.reports import Scope
from warmlane_router.usage.schema import GROUPS
from warmlane_router.usage.worker import Worker

_REPORT_SECONDS = 100
_MAX_SCORE = 10**9
# The HTTP APIs put a word before the id.
_REQUEST_ID = re.compile(r"(?:[a-z]{1,10}[-_])?([0-9a-f]{32})")


class UsageService:
    """Tenants take turns on one thread, with one job each. Operators have another thread."""

    def __init__(self, live: LiveConfig, ledger: Ledger | None) -> None:
        self._live = live
        self._ledger = ledger
        self._for_tenants, self._for_operators = Worker("tenant reports"), Worker("reports")
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def report(
        self, rpc: Rpc, request: admin.GetUsageRequest, caller: Tenant | None
    ) -> bytes:
        """`caller` is None for an operator."""
        groups = _groups(request)
        async with self._turn(caller) as ledger:
            scope = _scope(request, caller, ledger.now().date())
            config = self._live.policy.config
            await ledger.flush()
            response = admin.GetUsageResponse(
                first_day=scope.first_day,
                last_day=scope.last_day,
                time_zone=config.usage.time_zone,
                thread_hour_price=config.usage.thread_hour_price,
            )
            for name in config.budgeted_tenants:
                if scope.tenant in ("", name):
                    response.budgets.extend(budget_statuses(ledger, self._live, name))

            def fill() -> bytes:
                response.rows.extend(reports.usage(ledger.database, scope, groups))
                return response.SerializeToString()

            return await self._read(rpc, caller, fill)

    async def compare(
        self, rpc: Rpc, request: admin.CompareAliasRequest, caller: Tenant | None
    ) -> bytes:
        if not (request.alias and request.alias.isprintable() and len(request.alias) <= 128):
            raise invalid(f"alias is {quote(request.alias)}, which no alias can be called.")
        async with self._turn(caller) as ledger:
            scope = _scope(request, caller, ledger.now().date())
            await ledger.flush()
            response = admin.CompareAliasResponse(
                first_day=scope.first_day,
                last_day=scope.last_day,
                thread_hour_price=self._live.policy.config.usage.thread_hour_price,
            )

            def fill() -> bytes:
                response.sides.extend(comparison.compare(ledger.database, scope, request.alias))
                return response.SerializeToString()

            return await self._read(rpc, caller, fill)

    async def score(self, request: FeedbackRequest, caller: Tenant) -> None:
        if not request.HasField("score") or not abs(request.score) <= _MAX_SCORE:
            raise invalid(f"score must be a number from -{_MAX_SCORE:,} to {_MAX_SCORE:,}.")
        if not (given := _REQUEST_ID.fullmatch(request.request_id)):
            raise invalid(f"request_id is {quote(request.request_id)}, which is no id of ours.")
        # A request that has just ended is still on its way, perhaps from another router.
        for pause_seconds in 0, *[DELIVERY_SECONDS] * 3:
            await asyncio.sleep(pause_seconds)
            async with self._turn(caller) as ledger:
                arguments = ledger.database, caller.name, given[1], request.score
                if await ledger.writer.run(writes.score, *arguments):
                    return
        raise RequestError(
            Reason.REQUEST_NOT_FOUND,
            f'the ledger has no request "{given[1]}" of tenant "{caller.name}". '
            "It gets a request when that ends, and keeps it for usage.retention.",
        )

    @contextlib.asynccontextmanager
    async def _turn(self, caller: Tenant | None) -> AsyncIterator[Ledger]:
        if not (ledger := self._ledger):
            raise RequestError(Reason.LEDGER_OFF, 'there is no ledger, as usage.database is "off".')
        try:
            if ledger.fault:
                raise LedgerError(ledger.fault)
            turn = self._turns.setdefault(caller.name if caller else "", asyncio.Lock())
            async with asyncio.timeout(_REPORT_SECONDS), turn:
                yield ledger
        except (LedgerError, TimeoutError) as error:
            cause = "" if caller else f": {str(error) or 'it does not answer'}"
            message = f"the usage database fails{cause}. Retry."
            raise RequestError(Reason.LEDGER_UNAVAILABLE, message) from None

    async def _read(self, rpc: Rpc, caller: Tenant | None, job: Callable[[], bytes]) -> bytes:
        if not caller:
            return await self._for_operators.run(job)
        seconds = 0.0

        def timed() -> bytes:
            nonlocal seconds
            started = time.monotonic()
            try:
                return job()
            finally:
                seconds = time.monotonic() - started

        outcome = self._for_tenants.run(timed)
        try:
            response = await asyncio.shield(outcome)
        finally:  # It keeps its turn even if it hangs up, or it could queue any number of jobs.
            await asyncio.gather(outcome, return_exceptions=True)
            rpc.bill(seconds)
        rpc.fit_answer(2 * len(response))
        return response


def budget_statuses(ledger: Ledger, live: LiveConfig, tenant: str) -> list[admin.Budget]:
    settings = live.policy.config.tenants.get(tenant)
    statuses = []
    for budget in ledger.budgets(tenant, settings) if settings else ():
        status = admin.Budget(tenant=tenant, name=budget.name, limit=budget.limit)
        status.spent = budget.spent
        status.reset_time.FromDatetime(budget.resets)
        statuses.append(status)
    return statuses


def _groups(request: admin.GetUsageRequest) -> list[str]:
    known = [*GROUPS, "user"]
    check_count("group_by", len(request.group_by), len(known))
    for name in request.group_by:
        if name not in known:
            raise invalid(f"group_by has {quote(name)}; it may have {', '.join(known)}.")
    return list(dict.fromkeys(request.group_by)) or ["tenant"]


def _scope(
    request: admin.GetUsageRequest | admin.CompareAliasRequest, caller: Tenant | None, today: date
) -> Scope:
    if caller and request.tenant not in ("", caller.name):
        raise RequestError(Reason.INVALID_KEY, "only an admin key reads another tenant's usage.")
    if not request.tenant.isprintable() or len(request.tenant) > 64:
        raise invalid(f"tenant is {quote(request.tenant)}, which no tenant can be called.")
    month_end = today.replace(day=calendar.monthrange(today.year, today.month)[1])
    last = _day("last_day", request.last_day, month_end)
    first = _day("first_day", request.first_day, last.replace(day=1))
    if first > last:
        raise invalid(f"first_day is {first}, which is after last_day, {last}.")
    return Scope(first.isoformat(), last.isoformat(), caller.name if caller else request.tenant)


def _day(field: str, text: str, default: date) -> date:
    try:
        return date.fromisoformat(text) if text else default
    except ValueError:
        raise invalid(f"{field} is {quote(text)}; it must be a day, as YYYY-MM-DD.") from None
