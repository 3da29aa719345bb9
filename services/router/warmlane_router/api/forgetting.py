"""Deletes what every service keeps of a tenant."""

import asyncio
from collections.abc import Collection
from typing import cast

import grpc

from warmlane.internal.v1 import warming_pb2
from warmlane.internal.v1 import warming_pb2_grpc as stubs
from warmlane.v1 import admin_pb2 as admin
from warmlane_common.errors import Reason, RequestError
from warmlane_common.rpc.grpc_channel import internal_channel
from warmlane_router.engines.pool import Pool
from warmlane_router.usage.connection import LedgerError
from warmlane_router.usage.ledger import Ledger
from warmlane_router.warming.client import WarmerClient

_ENGINE_SECONDS = 15.0
_LISTED_FAULTS = 8


async def forget_everywhere(
    tenant: str, pool: Pool, warmer: WarmerClient | None, ledger: Ledger | None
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
    if ledger:
        try:
            await ledger.forget_users(tenant)
        except LedgerError as error:
            faults = {"the usage database": str(error)[:300]} | faults
    if faults:
        parts = [f"{part} ({cause})" for part, cause in faults.items()]
        more = f" and {len(parts) - _LISTED_FAULTS} more" * (len(parts) > _LISTED_FAULTS)
        raise RequestError(
            Reason.FORGET_INCOMPLETE,
            f'data of tenant "{tenant}" may be left in {", ".join(parts[:_LISTED_FAULTS])}'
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
