"""A tenant's thread budget, as each engine is told it."""

from collections.abc import Mapping

from warmlane.internal.v1.engine_pb2 import Share
from warmlane_common.config.schema import TenantSettings
from warmlane_router.admission.accounts import Lane

# Small enough to leave interactive work nearly all, and above 0 so that batch work never starves.
_BATCH_WEIGHT = 0.05
_INTER_TOKEN_SECONDS = {"interactive": 0.1, "batch": 0.5}


def weight(lane: Lane) -> float:
    return lane.account.settings.threads * (_BATCH_WEIGHT if lane.priority == "batch" else 1)


def guaranteed_threads(settings: TenantSettings) -> float:
    threads = settings.threads * (_BATCH_WEIGHT if settings.priority == "batch" else 1)
    return min(threads, settings.max_threads or threads)


def inter_token_seconds(lane: Lane) -> float:
    configured = None if lane.lowered else lane.account.settings.inter_token_target
    return configured or _INTER_TOKEN_SECONDS[lane.priority]


def share(lane: Lane, engines: Mapping[Lane, int]) -> Share:
    """The lane's share of one engine. `engines` counts the engines that each lane is using."""
    settings = lane.account.settings
    cap_part = weight(lane) / sum(map(weight, engines))
    return Share(
        lane=lane.name,
        weight=weight(lane) / engines[lane],
        max_threads=settings.max_threads and settings.max_threads * cap_part / engines[lane],
        inter_token_seconds=inter_token_seconds(lane),
        yields_to_bursts=settings.inter_token_target is None,
    )
