"""Joins requests to the ledger: a tenant's budgets before each, and its record after it."""

import time

from warmlane.v1.inference_pb2 import Usage
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.policy.tenants import Tenant
from warmlane_router.usage.budgets import longest_spent, refusal
from warmlane_router.usage.ledger import Ledger
from warmlane_router.usage.records import Record


def must_yield(ledger: Ledger | None, tenant: Tenant) -> bool:
    """Whether a spent budget lowers the tenant's requests. Raises RequestError if it stops them."""
    if not (ledger and tenant.settings.budgets):
        return False
    spent = longest_spent(ledger.budgets(tenant.name, tenant.settings))
    if spent and tenant.settings.over_budget == "refuse":
        raise refusal(tenant.name, spent, ledger.now())
    return spent is not None


def note_end(ledger: Ledger | None, method: str, rpc: Rpc, outcome: str) -> None:
    if not (ledger and rpc.is_metered and rpc.account):
        return
    now = ledger.now()
    usage = rpc.ticket.usage if rpc.ticket else Usage()
    ledger.add(
        Record(
            request_id=rpc.request_id,
            time=now.timestamp(),
            day=now.date().isoformat(),
            tenant=rpc.account.name,
            key=rpc.key_name,
            alias=rpc.alias,
            model=rpc.model,
            adapter=rpc.adapter,
            user=rpc.user.replace("\0", "\ufffd"),  # PostgreSQL's text cannot hold it.
            rpc=method,
            outcome=outcome,
            prompt_tokens=usage.prompt_tokens,
            cached_prompt_tokens=usage.cached_prompt_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            generated_tokens=usage.generated_tokens,
            thread_seconds=max(usage.thread_seconds, rpc.thread_seconds),
            prompt_thread_seconds=rpc.prompt_thread_seconds,
            queued_seconds=rpc.seconds.get("queued"),
            first_token_seconds=rpc.seconds.get("first_token"),
            total_seconds=rpc.seconds.get("total") or time.monotonic() - rpc.arrived,
        )
    )
