"""A request's way in: who sent it, which model gets it, and whether its budgets have room."""

import contextlib
from collections.abc import AsyncIterator

from warmlane.v1 import inference_pb2 as api
from warmlane_common.telemetry import tracing
from warmlane_router.admission.accounts import Account, Ticket
from warmlane_router.admission.estimates import Estimate
from warmlane_router.admission.shared_limits import SharedLimits
from warmlane_router.api.rpc_scope import Context, bearer_key
from warmlane_router.engines.pool import Pool
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.live_config import LiveConfig
from warmlane_router.policy.tenants import Tenant

Request = api.GenerateRequest | api.TokenizeRequest | api.EmbedRequest


class Gate:
    def __init__(self, live: LiveConfig, pool: Pool, shared_limits: SharedLimits) -> None:
        self._live = live
        self._pool = pool
        self._shared_limits = shared_limits

    def authenticate(self, rpc: Rpc, context: Context) -> Tenant:
        tenant = self._live.policy.authenticate(bearer_key(context))
        rpc.log_fields["tenant"] = tenant.name
        rpc.account = self._live.admission.accounts[tenant.name]
        return tenant

    def route(self, rpc: Rpc, tenant: Tenant, request: Request) -> str:
        """Sets the call's model, and returns the name that led to it."""
        policy, embeds = self._live.policy, isinstance(request, api.EmbedRequest)
        name = request.model or policy.default_for(tenant, embeds, self._pool.embeds)
        rpc.model = policy.resolve(tenant, name, request.routing_key or rpc.request_id)
        rpc.log_fields["model"] = rpc.model
        rpc.span.set_attribute("gen_ai.request.model", name)
        return name

    def limits(self, tenant: Tenant, model: str) -> Estimate:
        """The most that a request can cost."""
        described = self._pool.models.get(model, api.Model())
        return Estimate(
            prompt_tokens=tenant.settings.max_input_length or described.max_input_length,
            answer_tokens=tenant.settings.max_new_tokens or described.max_total_tokens,
        )

    @contextlib.asynccontextmanager
    async def admit(
        self, rpc: Rpc, tenant: Tenant, cost: Estimate | None, batch_priority: bool = False
    ) -> AsyncIterator[Ticket]:
        """A request with no `cost` takes no step, and so has no wait to predict."""
        loads = [link.load for link in self._pool.serving(rpc.model)] if cost else []
        async with contextlib.AsyncExitStack() as held:
            admission, cost = self._live.admission, cost or Estimate()
            standing = _standing(admission.accounts[tenant.name], batch_priority)
            with tracing.scope(tracing.child(rpc.span, "admission", standing)):
                local = admission.admit(tenant.name, rpc.model, cost, loads, batch_priority)
                ticket = held.enter_context(local)
                await held.enter_async_context(self._shared_limits.hold(ticket, rpc.request_id))
            yield ticket


def _standing(account: Account, batch_priority: bool) -> tracing.Attributes:
    """A tenant's budget, and what a newcomer finds ahead of it."""
    settings = account.settings
    return {
        "warmlane.priority": "batch" if batch_priority else settings.priority,
        "warmlane.threads": settings.threads,
        "warmlane.streams": account.streams,
        "warmlane.queued_streams": account.queued_streams,
        **({"warmlane.max_threads": settings.max_threads} if settings.max_threads else {}),
    }
