"""Decides which prefixes and snapshots are kept."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from warmlane_common.config.schema import Config
from warmlane_warmer.storage.prefixes import Prefix
from warmlane_warmer.tenants import cache_of

MAX_PREFIXES = 32  # For each tenant and model.


class Snapshot(NamedTuple):
    prefix_id: str
    layout_tag: str
    tokens_tag: str
    size_bytes: int
    saved_at: float


def kept(prefixes: Iterable[Prefix], config: Config, now: float) -> list[Prefix]:
    """The prefixes that `config` allows and that have not expired, hottest first."""
    counts: Counter[tuple[str, str]] = Counter()
    survivors = []
    for prefix in sorted(prefixes, key=lambda prefix: -prefix.rank):
        tenant, model, _ = prefix.key
        if cache_of(config, tenant) != "off" and now < prefix.used_at + config.warming.retention:
            counts[tenant, model] += 1
            if counts[tenant, model] <= MAX_PREFIXES:
                survivors.append(prefix)
    return survivors


def over_budget(
    snapshots: Iterable[Snapshot], ranks: Mapping[str, float], budget_bytes: int
) -> list[Snapshot]:
    """The snapshots to delete: those without a ranked prefix, then the coldest until all fit."""
    ordered = sorted(snapshots, key=lambda s: (ranks.get(s.prefix_id, -math.inf), s.saved_at))
    excess_bytes = sum(snapshot.size_bytes for snapshot in ordered) - budget_bytes
    victims = []
    for snapshot in ordered:
        if excess_bytes > 0 or snapshot.prefix_id not in ranks:
            victims.append(snapshot)
            excess_bytes -= snapshot.size_bytes
    return victims


def room_for(
    new: Snapshot,
    snapshots: Iterable[Snapshot],
    ranks: Mapping[str, float],
    served_layout_tags: Set[str],
    budget_bytes: int,
) -> list[Snapshot] | None:
    """The snapshots to delete so that `new` fits, or None if they are worth more than `new`."""
    snapshots = list(snapshots)
    victims = [s for s in snapshots if s[:2] == new[:2]]  # It replaces this one.
    others = [s for s in snapshots if s not in victims]
    excess_bytes = sum(s.size_bytes for s in others) + new.size_bytes - budget_bytes

    def worth(snapshot: Snapshot) -> float:
        return ranks[snapshot.prefix_id] if snapshot.layout_tag in served_layout_tags else -math.inf

    for snapshot in sorted(others, key=lambda s: (worth(s), ranks[s.prefix_id])):
        # `new` needs twice the heat, or two similar prefixes would keep evicting each other.
        if excess_bytes <= 0 or worth(snapshot) > ranks[new.prefix_id] - 1:
            break
        victims.append(snapshot)
        excess_bytes -= snapshot.size_bytes
    return victims if excess_bytes <= 0 else None
