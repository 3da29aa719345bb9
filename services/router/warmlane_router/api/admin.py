"""The operator's gRPC service."""

import asyncio
import os
import time
from collections.abc import Collection
from typing import cast

import grpc
from pydantic import TypeAdapter, ValidationError

from warmlane.internal.v1 import warming_pb2
from warmlane.internal.v1 import warming_pb2_grpc as stubs
from warmlane.v1 import admin_pb2 as admin
from warmlane_common.config import keys
from warmlane_common.config.schema import Name
from warmlane_common.errors import Reason, RequestError, quote
from warmlane_common.rpc.grpc_channel import internal_channel
from warmlane_router.admission.accounts import Account
from warmlane_router.admission.shared_limits import SharedLimits
from warmlane_router.api.reading import Context, parse, read
from warmlane_router.api.rpc_scope import bearer_key
from warmlane_router.engines.link import Link
from warmlane_router.engines.pool import Pool
from warmlane_router.engines.selection import EngineSelector
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.live_config import LiveConfig
from warmlane_router.warming.client import WarmerClient

_ENGINE_SECONDS = 15.0
_LISTED_FAULTS = 8


class AdminService:
    def __init__(
        self,
        live: LiveConfig,
        pool: Pool,
        selector: EngineSelector,
        warmer: WarmerClient | None,
        shared_limits: SharedLimits,
    ) -> None:
        self._live = live
        self._pool = pool
        self._selector = selector
        self._warmer = warmer
        self._shared_limits = shared_limits

    async def GetStatus(self, rpc: Rpc, context: Context) -> None:
        self._authenticate(bearer_key(context))
        parse(admin.GetStatusRequest, await read(context))
        warmer = await self._warmer.describe() if self._warmer else None
        admission = self._live.admission
        links = sorted(self._pool.links, key=lambda link: (link.model.name, link.address))
        status = admin.GetStatusResponse(
            workers=admission.workers.total,
            used_workers=admission.workers.used,
            tenants=[_tenant(account) for _, account in sorted(admission.accounts.items())],
            engines=[_engine(link) for link in links],
            config_problems=self._live.problems(),
            warmer=warmer,
            limits_shared=self._shared_limits.shared,
        )
        await context.write(status.SerializeToString())

    async def ForgetTenant(self, rpc: Rpc, context: Context) -> None:
        self._authenticate(bearer_key(context))
        tenant = parse(admin.ForgetTenantRequest, await read(context)).tenant
        _check_name(tenant)
        rpc.log_fields["tenant"] = tenant
        self._selector.forget(tenant)
        response = await forget_everywhere(tenant, self._pool, self._warmer)
        await context.write(response.SerializeToString())

    def _authenticate(self, key: str) -> None:
        own_key = os.environ.get(keys.ADMIN_VARIABLE, "").strip()
        known = [*self._live.policy.config.admin_keys, keys.digest(own_key)]
        if not (key and keys.digest(key) in known):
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
    )


async def forget_everywhere(
    tenant: str, pool: Pool, warmer: WarmerClient | None
) -> admin.ForgetTenantResponse:
    """Deletes a tenant's prompts from every engine and warmer that answers, even if some do not.

    Engines and the warmer refill each other. So the engines are cleared first, which leaves the
    warmer nothing to learn again, and once more at the end, for what it gave them in between.
    """
    cleared, stored_prefixes = {link.address for link in pool.links}, 0
    faults = await _clear_engines(tenant, cleared)
    if warmer:
        try:
            stored_prefixes = await warmer.erase(tenant)
        except grpc.aio.AioRpcError as error:
            faults = {"the warmer": _cause(error)} | faults
        cleared |= (addresses := {link.address for link in pool.links})
        faults |= await _clear_engines(tenant, addresses)
    if faults:
        parts = [f"{part} ({cause})" for part, cause in faults.items()]
        more = f" and {len(parts) - _LISTED_FAULTS} more" * (len(parts) > _LISTED_FAULTS)
        raise RequestError(
            Reason.FORGET_INCOMPLETE,
            f'prompts of tenant "{tenant}" may be left in {", ".join(parts[:_LISTED_FAULTS])}'
            f"{more}. Retry.",
        )
    return admin.ForgetTenantResponse(engines=len(cleared), stored_prefixes=stored_prefixes)


async def _clear_engines(tenant: str, addresses: Collection[str]) -> dict[str, str]:
    """Returns the causes of failure, by engine."""
    causes = await asyncio.gather(*(_clear_engine(tenant, address) for address in addresses))
    return {f"engine {a}": cause for a, cause in zip(addresses, causes, strict=True) if cause}


async def _clear_engine(tenant: str, address: str) -> str:
    # Not on its link's channel, which closes as soon as a retired engine has no stream left.
    async with internal_channel(address) as channel:
        stub = cast("stubs.WarmingServiceAsyncStub", stubs.WarmingServiceStub(channel))
        request = warming_pb2.ForgetRequest(tenant=tenant)
        try:
            await stub.Forget(request, timeout=_ENGINE_SECONDS)
        except grpc.aio.AioRpcError as error:
            return _cause(error)
    return ""


def _cause(error: grpc.aio.AioRpcError) -> str:
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return "it does not answer"
    return (error.details() or error.code().name)[:300].rstrip(".")
