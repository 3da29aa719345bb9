"""The steps that every request takes before it is dispatched: authenticate, bound, admit, validate.

Each step is dearer than the one before, and the two that can be dear are the tenant's side work.
"""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from google.protobuf.message import Message

from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason, RequestError
from warmlane_common.requests import Request, check_size
from warmlane_common.side_work import SMALL_BYTES, SideWork
from warmlane_common.telemetry import tracing
from warmlane_router.admission.accounts import Account, Ticket
from warmlane_router.admission.estimates import Estimate, estimate
from warmlane_router.admission.shared_limits import SharedLimits
from warmlane_router.admission.workers import Hold
from warmlane_router.api import reading
from warmlane_router.api.metering import must_yield
from warmlane_router.api.reading import Context
from warmlane_router.api.rpc_scope import bearer_key
from warmlane_router.api.validation import check_keys, count_items, validate
from warmlane_router.engines.pool import Pool
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.jobs.spans import admission_attributes, operation_name
from warmlane_router.live_config import LiveConfig
from warmlane_router.policy.defaults import apply_defaults
from warmlane_router.policy.tasks import task_for
from warmlane_router.policy.tenants import Tenant
from warmlane_router.usage.ledger import Ledger

Kind = TypeVar("Kind", bound=Request)
Small = TypeVar("Small", bound=Message)
Result = TypeVar("Result")

# What an open request holds at most: gRPC's state, its own copies on the way to an engine, and a
# parsed record for each of its items.
_RPC_BYTES, _COPIES, _ITEM_BYTES = 2**15, 5, 200
# A message's size is unknown until it has arrived. Usually that takes no time, so each tenant may
# await a few on one worker each.
_TRUSTED_READS = 16


class Entrance:
    def __init__(
        self, live: LiveConfig, pool: Pool, shared_limits: SharedLimits, ledger: Ledger | None
    ) -> None:
        self._live = live
        self._pool = pool
        self._shared_limits = shared_limits
        self._ledger = ledger
        self._side_work = SideWork[Account]()

    @contextlib.asynccontextmanager
    async def admitted(
        self, kind: type[Kind], rpc: Rpc, context: Context
    ) -> AsyncIterator[tuple[Kind, Ticket]]:
        """The request holds its budgets within the scope, and is settled on leaving it."""
        async with contextlib.AsyncExitStack() as held:
            rpc.is_metered = True
            tenant, account = self._authenticate(rpc, context)
            hold = held.enter_context(self._live.admission.hold(account))
            is_over_budget = must_yield(self._ledger, tenant)
            rpc.fit_answer = hold.fit_answer
            request, size_bytes = await self._receive(kind, rpc, account, hold, context)
            tenant, _ = self._authenticate(rpc, context)  # The config may have changed meanwhile.
            rpc.operation = operation_name(request)
            self._route(rpc, tenant, request)
            rpc.ticket = ticket = await self._admit(rpc, tenant, request, is_over_budget, held)
            await self._work(rpc, account, size_bytes, functools.partial(validate, request, tenant))
            ticket.usage.thread_seconds = rpc.thread_seconds
            apply_defaults(request, self._live.policy.config.models.get(rpc.model), tenant)
            try:
                yield request, ticket
            except RequestError as error:
                if error.reason is Reason.NO_ENGINE:  # Our fault, so it costs no request.
                    ticket.refund()
                raise

    @contextlib.asynccontextmanager
    async def unmetered(
        self, kind: type[Small], rpc: Rpc, context: Context
    ) -> AsyncIterator[tuple[Small, Tenant]]:
        """For an RPC that needs no engine. It counts toward no limit of its tenant but memory."""
        _, account = self._authenticate(rpc, context)
        with self._live.admission.hold(account, needs_engine=False) as hold:
            rpc.fit_answer = hold.fit_answer
            data = await self._read(account, hold, context)
            if kind is not api.ListModelsRequest:  # That one has no field to parse.
                check_size(len(data), SMALL_BYTES)
            yield reading.parse(kind, data), self._authenticate(rpc, context)[0]

    def _authenticate(self, rpc: Rpc, context: Context) -> tuple[Tenant, Account]:
        tenant, label = self._live.policy.identify(bearer_key(context))
        account, now = self._live.admission.accounts[tenant.name], time.time()
        rpc.log_fields["tenant"] = tenant.name
        if label.name:
            rpc.log_fields["key"] = rpc.key_name = label.name
            rpc.span.set_attribute("warmlane.key", label.name)
            account.key_uses[label.name] = now  # Also once it has expired: someone still has it.
        self._live.policy.check_expiry(label, now)
        rpc.account = account
        return tenant, account

    async def _read(self, account: Account, hold: Hold, context: Context) -> bytes:
        if account.reads >= _TRUSTED_READS:
            hold.fit_request(reading.MAX_MESSAGE_BYTES)
        account.reads += 1
        try:
            data = await reading.read(context)
        finally:
            account.reads -= 1
        check_size(len(data), self._live.policy.config.request_memory_limit)
        return data

    async def _receive(
        self, kind: type[Kind], rpc: Rpc, account: Account, hold: Hold, context: Context
    ) -> tuple[Kind, int]:
        """Returns the request and its size."""
        data = await self._read(account, hold, context)
        if len(data) > SMALL_BYTES:
            self._live.admission.check_rates(account, Estimate())
        system_bytes = len(account.settings.system_prompt.encode())
        hold.fit_request(held_bytes := _RPC_BYTES + _COPIES * (len(data) + system_bytes))

        def bounded() -> tuple[Kind, int]:
            return (request := reading.parse(kind, data)), count_items(request)

        try:
            request, items = await self._work(rpc, account, len(data), bounded)
        except RequestError:
            self._live.admission.count_refused(account)
            raise
        hold.fit_request(held_bytes + _ITEM_BYTES * items)
        return request, len(data)

    async def _work(
        self, rpc: Rpc, account: Account, size_bytes: int, job: Callable[[], Result]
    ) -> Result:
        if size_bytes <= SMALL_BYTES:
            return job()

        def threads() -> float:
            return min(self._side_work.fair_threads(), account.settings.max_threads or 1)

        return await self._side_work.run(account, job, threads, rpc.bill)

    def _route(self, rpc: Rpc, tenant: Tenant, request: Request) -> None:
        """Chooses the model, from the name or alias in the request or from the tenant's default."""
        check_keys(request)
        rpc.user, request.user = request.user, ""  # It goes to the ledger, and to no other service.
        policy = self._live.policy
        name = request.model or policy.default_for(tenant, task_for(request), self._pool.tasks)
        rpc.model = policy.resolve(tenant, name, request.routing_key or rpc.user or rpc.request_id)
        rpc.alias = name if name != rpc.model else ""
        rpc.standbys = policy.standbys(tenant, name)
        rpc.log_fields["model"] = rpc.model
        rpc.span.set_attribute("gen_ai.request.model", name)

    async def _admit(
        self,
        rpc: Rpc,
        tenant: Tenant,
        request: Request,
        is_over_budget: bool,
        held: contextlib.AsyncExitStack,
    ) -> Ticket:
        admission = self._live.admission
        if isinstance(request, api.TokenizeRequest | api.DetokenizeRequest):  # They need no step.
            lane, cost, loads = admission.lane(tenant.name), Estimate(), []
        else:
            lane = admission.lane(tenant.name, request.batch_priority or is_over_budget)
            model = self._pool.models.get(rpc.model, api.Model())
            cost = estimate(request, tenant, model, lane.account.usual_answer_tokens)
            loads = [link.load for link in self._pool.serving(rpc.model)]
        with tracing.scope(tracing.child(rpc.span, "admission", admission_attributes(lane))):
            ticket = held.enter_context(admission.admit(lane, rpc.model, cost, loads))
            await held.enter_async_context(self._shared_limits.hold(ticket, rpc.request_id))
        return ticket
