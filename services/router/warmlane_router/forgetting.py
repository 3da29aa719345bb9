"""Deletes a tenant's prompts from the engines and the warmer, which can each refill the other."""

import asyncio
from collections.abc import Collection
from typing import TYPE_CHECKING, cast

import grpc

from warmlane.internal.v1 import warming_pb2, warming_pb2_grpc
from warmlane.v1.admin_pb2 import ForgetTenantResponse
from warmlane_common import engine_key
from warmlane_common.errors import Reason, RequestError
from warmlane_common.grpc_channel import internal_channel
from warmlane_router.pool import Pool
from warmlane_router.warmer import Warmer

if TYPE_CHECKING:
    from warmlane.internal.v1.warming_pb2_grpc import WarmingServiceAsyncStub

_ENGINE_SECONDS = 15.0
_LISTED_FAULTS = 8


async def forget_everywhere(tenant: str, pool: Pool, warmer: Warmer | None) -> ForgetTenantResponse:
    """Clears all that it can reach, even if it then fails.

    The engines go first, so that the warmer has nothing to learn again. They also go last, for
    what the warmer gave them in between.
    """
    cleared, stored_prefixes = _addresses(pool), 0
    faults = await _clear_engines(tenant, cleared)
    if warmer:
        try:
            stored_prefixes = await warmer.erase(tenant)
        except grpc.aio.AioRpcError as error:
            faults = {"the warmer": _cause(error)} | faults
        cleared |= (addresses := _addresses(pool))
        faults |= await _clear_engines(tenant, addresses)
    if faults:
        parts = [f"{part} ({cause})" for part, cause in faults.items()]
        more = f" and {len(parts) - _LISTED_FAULTS} more" * (len(parts) > _LISTED_FAULTS)
        raise RequestError(
            Reason.FORGET_INCOMPLETE,
            f'prompts of tenant "{tenant}" may be left in {", ".join(parts[:_LISTED_FAULTS])}'
            f"{more}. Retry.",
        )
    return ForgetTenantResponse(engines=len(cleared), stored_prefixes=stored_prefixes)


def _addresses(pool: Pool) -> set[str]:
    return {link.address for link in pool.links}


async def _clear_engines(tenant: str, addresses: Collection[str]) -> dict[str, str]:
    """Returns the causes of failure, by engine."""
    causes = await asyncio.gather(*(_clear_engine(tenant, address) for address in addresses))
    return {f"engine {a}": cause for a, cause in zip(addresses, causes, strict=True) if cause}


async def _clear_engine(tenant: str, address: str) -> str:
    # Not on its link's channel, which closes as soon as a retired engine has no stream left.
    async with internal_channel(address) as channel:
        stub = cast("WarmingServiceAsyncStub", warming_pb2_grpc.WarmingServiceStub(channel))
        request = warming_pb2.ForgetRequest(tenant=tenant)
        try:
            await stub.Forget(request, timeout=_ENGINE_SECONDS, metadata=engine_key.metadata())
        except grpc.aio.AioRpcError as error:
            return _cause(error)
    return ""


def _cause(error: grpc.aio.AioRpcError) -> str:
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return "it does not answer"
    return (error.details() or error.code().name)[:300].rstrip(".")
