"""The hot set: cached prefixes from which several different requests have branched."""

from collections.abc import Mapping
from typing import NamedTuple

from warmlane_engine.cache.origins import Origin
from warmlane_engine.cache.tree import Tree

MIN_TOKENS = 32
_PER_TENANT = 16


class Prefix(NamedTuple):
    tenant: str
    tokens: list[int]
    origins: list[Origin]
    heat: float


def hot_prefixes(trees: Mapping[str, Tree], now: float) -> list[Prefix]:
    """Hottest first."""
    prefixes = [
        Prefix(tenant, node.prefix(), list(node.origins), node.heat(now))
        for tenant, tree in trees.items()
        for node in sorted(tree.forks(MIN_TOKENS), key=lambda n: -n.heat(now))[:_PER_TENANT]
    ]
    return sorted(prefixes, key=lambda prefix: -prefix.heat)
