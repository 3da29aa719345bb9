"""Divides a machine's cores and memory among engines."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from warmlane_common.machine import Core, Topology

Item = TypeVar("Item")


@dataclass(frozen=True)
class Placement:
    """One engine's part of the cores. Without `cpus` it is not pinned."""

    threads: int
    cpus: frozenset[int] = frozenset()
    nodes: frozenset[int] = frozenset()  # Indexes into Topology.nodes.


def place(topology: Topology, homes: Sequence[Placement | None]) -> list[Placement]:
    """Places each engine. `homes` says where each one loaded, or has None if it is new.

    A loaded engine stays as near to its memory as it can. New ones alternate between nodes,
    so that the engines of one model end up on different ones.
    """
    free = _divide_cores(topology, len(homes)) if homes else []
    taken = {}
    for index, home in enumerate(homes):
        if home and home.cpus:
            taken[index] = _nearest(free, home)
            free.remove(taken[index])
    return [taken.get(index) or free.pop(0) for index in range(len(homes))]


def share_cores(topology: Topology, engines: int) -> bool:
    return engines > topology.cores


def divide_memory(
    room_bytes: int, weights_bytes: Sequence[int], useful_bytes: Sequence[int | None] = ()
) -> list[int]:
    """Each engine gets room for its weights, and an equal part of the rest.

    An engine gets at most its `useful_bytes`. The surplus goes to those without such a limit.
    """
    spare_bytes = room_bytes - sum(weights_bytes)
    parts = [max(1, weights + spare_bytes // len(weights_bytes)) for weights in weights_bytes]
    if takers := useful_bytes.count(None):
        pairs = list(zip(parts, useful_bytes, strict=True))
        surplus = sum(max(0, part - useful) for part, useful in pairs if useful)
        return [min(part, useful) if useful else part + surplus // takers for part, useful in pairs]
    return parts


def _divide_cores(topology: Topology, engines: int) -> list[Placement]:
    nodes = topology.nodes
    if share_cores(topology, engines):  # The OS shares cores better than fixed masks would.
        return [Placement(threads=1)] * engines
    if engines == 1 or not nodes:
        return [Placement(threads=len(part)) for part in _split(range(topology.cores), engines)]
    if engines <= len(nodes):
        return [
            _placement([core for node in group for core in nodes[node]], group)
            for group in _split(range(len(nodes)), engines)
        ]
    counts = [1] * len(nodes)
    for _ in range(engines - len(nodes)):
        roomiest = max(range(len(nodes)), key=lambda node: len(nodes[node]) / (counts[node] + 1))
        counts[roomiest] += 1
    by_node = [
        [_placement(cores, [node]) for cores in _split(nodes[node], count)]
        for node, count in enumerate(counts)
    ]
    return list(filter(None, itertools.chain(*itertools.zip_longest(*by_node))))


def _placement(cores: Sequence[Core], nodes: Sequence[int]) -> Placement:
    return Placement(len(cores), frozenset().union(*cores), frozenset(nodes))


def _nearest(placements: Sequence[Placement], home: Placement) -> Placement:
    return max(placements, key=lambda p: (len(p.nodes & home.nodes), len(p.cpus & home.cpus)))


def _split(items: Sequence[Item], parts: int) -> list[Sequence[Item]]:
    """Splits into consecutive parts whose lengths differ by at most one."""
    bounds = [len(items) * part // parts for part in range(parts + 1)]
    return [items[start:end] for start, end in itertools.pairwise(bounds)]
