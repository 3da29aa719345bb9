"""A tenant's thread budget, as each engine is told it."""

from warmlane.internal.v1.engine_pb2 import Share
from warmlane_common.config import TenantSettings

# Small enough to leave interactive work nearly all, and above 0 so that batch work never starves.
_BATCH_WEIGHT = 0.05
_INTER_TOKEN_SECONDS = {"interactive": 0.1, "batch": 0.5}


def weight(settings: TenantSettings) -> float:
    return settings.threads * (_BATCH_WEIGHT if settings.priority == "batch" else 1)


def share(tenant: str, settings: TenantSettings, engines: int) -> Share:
    """Its share of each of the `engines` on which it has streams."""
    return Share(
        tenant=tenant,
        weight=weight(settings) / engines,
        max_threads=settings.max_threads and settings.max_threads / engines,
        inter_token_seconds=settings.inter_token_target or _INTER_TOKEN_SECONDS[settings.priority],
        yields_to_bursts=settings.inter_token_target is None,
    )
