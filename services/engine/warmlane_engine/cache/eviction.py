"""Chooses what leaves the cache: the least loss, from the tenant furthest over its share."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from warmlane_engine.cache.tree import Node, Tree

# Above the heat of a prefix that was computed once, and below that of one reused or warmed.
_COLD_HEAT = 0.5


@dataclass(eq=False)
class Holding:
    """A slot, and the cells that it holds: those from the tree's root to `tip`."""

    slot: int
    tenant: str
    tree: Tree
    tip: Node

    @property
    def redundant(self) -> bool:
        return len(self.tip.holders) != 1

    def own_nodes(self) -> Iterator[Node]:
        """The nodes that no other slot holds, from the tip up."""
        return itertools.takewhile(lambda node: len(node.holders) == 1, self.tip.path())


@dataclass(frozen=True)
class Policy:
    """Chooses a parked holding to evict. With `spare_hot` it chooses a cold one, if any is."""

    recompute_seconds: Callable[[int], float]  # Of a tile of tokens that starts at a position.
    weight: Callable[[str], float]  # By tenant.

    def for_a_slot(self, parked: list[Holding], now: float, spare_hot: bool) -> Holding:
        slots = Counter(holding.tenant for holding in parked)
        return min(
            self._most_over_share(parked, now, spare_hot, lambda holding: slots[holding.tenant]),
            key=lambda h: sum(self._loss(n, now) * len(n.tokens) for n in h.own_nodes()),
        )

    def for_a_checkpoint(
        self,
        parked: list[Holding],
        saved_tokens: Mapping[Holding, int],
        now: float,
        spare_hot: bool,
    ) -> Holding:
        """As `for_a_slot`, where a slot saves work even if others hold all of its cells."""
        slots = Counter(holding.tenant for holding in parked)
        return min(
            self._most_over_share(parked, now, spare_hot, lambda holding: slots[holding.tenant]),
            key=lambda holding: self._loss(holding.tip, now) * saved_tokens[holding],
        )

    def for_cells(self, parked: list[Holding], now: float, spare_hot: bool) -> Holding:
        return min(
            self._most_over_share(parked, now, spare_hot, lambda holding: holding.tree.cells),
            key=lambda holding: 0 if holding.redundant else self._loss(holding.tip, now),
        )

    def _most_over_share(
        self, parked: list[Holding], now: float, spare_hot: bool, held: Callable[[Holding], int]
    ) -> list[Holding]:
        choice = (spare_hot and cold(parked, now)) or parked
        tenant = max(choice, key=lambda holding: held(holding) / self.weight(holding.tenant)).tenant
        return [holding for holding in choice if holding.tenant == tenant]

    def _loss(self, node: Node, now: float) -> float:
        """For each of its cells: how often it is wanted, times the cost of computing it again."""
        return node.heat(now) * self.recompute_seconds(node.start)


def is_cold(node: Node, now: float) -> bool:
    return node.heat(now) < _COLD_HEAT


def cold(parked: list[Holding], now: float) -> list[Holding]:
    return [holding for holding in parked if is_cold(holding.tip, now)]


def cold_cells(holding: Holding, now: float) -> int:
    return sum(len(node.tokens) for node in holding.own_nodes() if is_cold(node, now))
