"""The operator's gRPC service."""

import os
import time

from pydantic import TypeAdapter, ValidationError

from warmlane.v1 import admin_pb2 as admin
from warmlane.v1.admin_pb2_grpc import AdminServiceServicer
from warmlane_common import keys
from warmlane_common.config import Name
from warmlane_common.errors import Reason, RequestError, quote
from warmlane_router.accounts import Account
from warmlane_router.calls import Calls, Context, bearer_key
from warmlane_router.forgetting import forget_everywhere
from warmlane_router.link import Link
from warmlane_router.live_config import LiveConfig
from warmlane_router.pool import Pool
from warmlane_router.quotas import Quotas
from warmlane_router.steering import Steering
from warmlane_router.warmer import Warmer


class AdminService(AdminServiceServicer):
    def __init__(
        self,
        live: LiveConfig,
        calls: Calls,
        pool: Pool,
        steering: Steering,
        warmer: Warmer | None,
        quotas: Quotas,
    ) -> None:
        self._live = live
        self._calls = calls
        self._pool = pool
        self._steering = steering
        self._warmer = warmer
        self._quotas = quotas

    async def GetStatus(
        self, request: admin.GetStatusRequest, context: Context
    ) -> admin.GetStatusResponse:
        async with self._calls.open("GetStatus", context):
            self._authenticate(bearer_key(context))
            warmer = await self._warmer.describe() if self._warmer else None
            admission = self._live.admission
            links = sorted(self._pool.links, key=lambda link: (link.model.name, link.address))
            return admin.GetStatusResponse(
                workers=admission.workers,
                used_workers=admission.used_workers,
                tenants=[_tenant(account) for _, account in sorted(admission.accounts.items())],
                engines=[_engine(link) for link in links],
                config_problems=self._live.problems(),
                warmer=warmer,
                limits_shared=self._quotas.shared,
            )

    async def ForgetTenant(
        self, request: admin.ForgetTenantRequest, context: Context
    ) -> admin.ForgetTenantResponse:
        async with self._calls.open("ForgetTenant", context) as call:
            self._authenticate(bearer_key(context))
            _check_name(request.tenant)
            call.log_fields["tenant"] = request.tenant
            self._steering.forget(request.tenant)
            return await forget_everywhere(request.tenant, self._pool, self._warmer)

    def _authenticate(self, key: str) -> None:
        own_key = os.environ.get(keys.ADMIN_VARIABLE, "").strip()
        known = [*self._live.policy.config.admin_keys, keys.digest(own_key)]
        if not (key and keys.is_among(keys.digest(key), known)):
            raise RequestError(
                Reason.INVALID_KEY,
                f"this call needs an admin key: one of admin_keys, or the {keys.ADMIN_VARIABLE} "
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
