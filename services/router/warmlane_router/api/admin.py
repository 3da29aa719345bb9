"""The operator's gRPC service."""

import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from warmlane.v1 import admin_pb2 as admin
from warmlane_common.config import keys
from warmlane_common.config.values import Name
from warmlane_common.errors import Reason, RequestError, quote
from warmlane_router.admission.accounts import Account
from warmlane_router.admission.shared_limits import SharedLimits
from warmlane_router.api.entrance import Entrance, Small
from warmlane_router.api.forgetting import forget_everywhere
from warmlane_router.api.reading import Context, parse, read
from warmlane_router.api.rpc_scope import bearer_key
from warmlane_router.api.usage import UsageService, budget_statuses
from warmlane_router.engines.link import Link
from warmlane_router.engines.pool import Pool
from warmlane_router.engines.selection import EngineSelector
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.live_config import LiveConfig
from warmlane_router.policy.tenants import Tenant
from warmlane_router.usage.ledger import Ledger
from warmlane_router.warming.client import WarmerClient


@dataclass
class AdminService:
    _live: LiveConfig
    _pool: Pool
    _selector: EngineSelector
    _warmer: WarmerClient | None
    _shared_limits: SharedLimits
    _ledger: Ledger | None
    _entrance: Entrance
    _usage: UsageService

    async def GetStatus(self, rpc: Rpc, context: Context) -> None:
        self._authenticate(bearer_key(context))
        parse(admin.GetStatusRequest, await read(context))
        warmer = await self._warmer.describe() if self._warmer else None
        admission = self._live.admission
        status = admin.GetStatusResponse(
            workers=admission.workers.total,
            used_workers=admission.workers.used,
            tenants=[self._tenant(account) for _, account in sorted(admission.accounts.items())],
            engines=sorted([*map(_engine, self._pool.links), *_unloaded(self._pool)], key=_order),
            config_problems=self._live.problems(),
            warmer=warmer,
            limits_shared=self._shared_limits.shared,
            ledger=_ledger(self._ledger) if self._ledger else None,
        )
        await context.write(status.SerializeToString())

    async def ForgetTenant(self, rpc: Rpc, context: Context) -> None:
        self._authenticate(bearer_key(context))
        tenant = parse(admin.ForgetTenantRequest, await read(context)).tenant
        _check_name(tenant)
        rpc.log_fields["tenant"] = tenant
        self._selector.forget(tenant)
        response = await forget_everywhere(tenant, self._pool, self._warmer, self._ledger)
        await context.write(response.SerializeToString())

    async def GetUsage(self, rpc: Rpc, context: Context) -> None:
        await self._report(admin.GetUsageRequest, self._usage.report, rpc, context)

    async def CompareAlias(self, rpc: Rpc, context: Context) -> None:
        await self._report(admin.CompareAliasRequest, self._usage.compare, rpc, context)

    async def _report(
        self,
        kind: type[Small],
        answer: Callable[[Rpc, Small, Tenant | None], Awaitable[bytes]],
        rpc: Rpc,
        context: Context,
    ) -> None:
        """With no tenants, any key would pass as a tenant's, so only an admin key is taken."""
        key = bearer_key(context)
        if self._is_admin(key) or not self._live.policy.config.tenants:
            self._authenticate(key)
            await context.write(await answer(rpc, parse(kind, await read(context)), None))
            return
        async with self._entrance.unmetered(kind, rpc, context) as (request, tenant):
            await context.write(await answer(rpc, request, tenant))

    def _tenant(self, account: Account) -> admin.TenantStatus:
        status, shared_uses = _tenant(account), self._ledger.last_uses if self._ledger else {}
        for name, expires in sorted(
            {(k.name, k.expires) for k in account.settings.api_keys.values()}
        ):
            key = status.keys.add(name=name, expires=expires)
            if used := max(account.key_uses.get(name, 0), shared_uses.get((account.name, name), 0)):
                key.last_use_time.FromSeconds(int(used))
        if self._ledger:
            status.budgets.extend(budget_statuses(self._ledger, self._live, account.name))
        return status

    def _is_admin(self, key: str) -> bool:
        own_key = os.environ.get(keys.ADMIN_VARIABLE, "").strip()
        known = [*self._live.policy.config.admin_keys, keys.digest(own_key)]
        return bool(key) and keys.digest(key) in known

    def _authenticate(self, key: str) -> None:
        if not self._is_admin(key):
            raise RequestError(
                Reason.INVALID_KEY,
                f"this RPC needs an admin key: one of admin_keys, or the {keys.ADMIN_VARIABLE} "
                "that the router was started with.",
            )


def _check_name(tenant: str) -> None:
    try:
        TypeAdapter(Name).validate_python(tenant)
    except ValidationError:
        message = f"tenant is {quote(tenant)}, which no tenant can be called."
        raise RequestError(Reason.INVALID_FIELD, message) from None


def _tenant(account: Account) -> admin.TenantStatus:
    threads, max_threads = account.settings.threads, account.settings.max_threads
    return admin.TenantStatus(
        name=account.name,
        streams=account.streams,
        max_streams=account.max_streams,
        queued_streams=account.queued_streams,
        used_threads=account.thread_seconds.rate(time.monotonic()),
        threads=min(threads, max_threads or threads),
        max_threads=max_threads,
        thread_seconds=account.thread_seconds.total,
        refusals=account.refusals,
        prompt_tokens=account.prompt_tokens,
        cached_prompt_tokens=account.cached_prompt_tokens,
    )


def _ledger(ledger: Ledger) -> admin.LedgerStatus:
    return admin.LedgerStatus(
        shared=ledger.database.is_shared,
        waiting_records=ledger.waiting,
        dropped_records=ledger.dropped,
        problems=ledger.problems(),
    )


def _engine(link: Link) -> admin.EngineStatus:
    return admin.EngineStatus(
        address=link.address,
        model=link.model.name,
        state=link.state,
        threads=link.load.threads,
        batch_sequences=link.load.batch_sequences,
        running_sequences=link.load.running_sequences,
        waiting_sequences=link.load.waiting_sequences,
        max_sequences=link.load.max_sequences,
        used_cells=link.load.used_cells,
        total_cells=link.load.total_cells,
        cached_cells=link.load.cached_cells,
        kernels=link.kernels,
        adapters=sorted(link.models.keys() - {link.model.name}),
    )


def _unloaded(pool: Pool) -> list[admin.EngineStatus]:
    state, waiting = admin.ENGINE_STATE_UNLOADED, pool.demand.open
    bases = {pool.demand.bases[name] for name in pool.unloaded}
    return [admin.EngineStatus(model=m, state=state, waiting_sequences=waiting[m]) for m in bases]


def _order(engine: admin.EngineStatus) -> tuple[str, str]:
    return engine.model, engine.address
