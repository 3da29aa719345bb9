"""Divides a machine's cores among engines."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from warmlane_common.machine import Core, Topology

Item = TypeVar("Item")


@dataclass(frozen=True)
class Placement:
    """One engine's part of the cores. Without `cpus` it is not pinned."""

    threads: int
    cpus: frozenset[int] = frozenset()
    nodes: frozenset[int] = frozenset()  # Indexes into Topology.nodes.


class Wish(NamedTuple):
    threads: int | None = None  # None for an equal part of the cores that nobody wishes for.
    sharded: bool = False  # It wants equally many cores of each node.


def place(
    topology: Topology, homes: Sequence[Placement | None], wishes: Sequence[Wish] = ()
) -> list[Placement]:
    """Places each engine. `homes` says where each one loaded, or has None if it is new.

    If the wishes would leave some engine no core, all get equal parts, or less if they wish.
    """
    wishes = wishes or [Wish()] * len(homes)
    if len(homes) > 1 and (granted := _grant(topology, homes, wishes)):
        return granted
    return [
        replace(each, threads=min(each.threads, wish.threads or each.threads))
        for each, wish in zip(_place_equally(topology, homes), wishes, strict=True)
    ]


def _grant(
    topology: Topology, homes: Sequence[Placement | None], wishes: Sequence[Wish]
) -> list[Placement] | None:
    """Takes the cores that are wished for, and divides the rest among the other engines."""
    free, taken = [list(cores) for cores in topology.nodes], {}
    for index, (home, wish) in enumerate(zip(homes, wishes, strict=True)):
        threads = wish.threads or topology.cores // len(homes)
        if wish.sharded and 1 < len(free) <= threads:
            most = dict.fromkeys(range(len(free)), threads // len(free))
            taken[index] = _take(free, most, sum(most.values()))
        elif wish.threads:
            near = home.nodes if home else ()
            order = sorted(range(len(free)), key=lambda node: (node not in near, -len(free[node])))
            taken[index] = _take(free, dict.fromkeys(order, threads), threads)
    others = [home for index, home in enumerate(homes) if index not in taken]
    left_cores = topology.cores - sum(placement.threads for placement in taken.values())
    is_short = bool(free) and left_cores != sum(map(len, free))  # Some node had too few.
    if not taken or left_cores < len(others) or is_short:
        return None
    nodes = [node for node, cores in enumerate(free) if cores]
    rest = Topology(left_cores, tuple(tuple(free[node]) for node in nodes))
    if len(others) == 1 and nodes:  # Alone it would not be pinned, and so would use their cores.
        parts = [_placement([core for cores in rest.nodes for core in cores], range(len(nodes)))]
    else:
        parts = _place_equally(rest, others)
    renumbered = (replace(p, nodes=frozenset(nodes[node] for node in p.nodes)) for p in parts)
    return [taken.get(index) or next(renumbered) for index in range(len(homes))]


def _take(free: list[list[Core]], most_by_node: dict[int, int], threads: int) -> Placement:
    cores: list[Core] = []
    nodes = []
    for node, most in most_by_node.items():
        if count := min(most, threads - len(cores), len(free[node])):
            cores += free[node][:count]
            del free[node][:count]
            nodes.append(node)
    return replace(_placement(cores, nodes), threads=threads)


def _place_equally(topology: Topology, homes: Sequence[Placement | None]) -> list[Placement]:
    """A loaded engine stays as near to its memory as it can. New ones alternate between nodes, so
    that the engines of one model end up on different ones."""
    free = _divide_cores(topology, len(homes)) if homes else []
    taken = {}
    for index, home in enumerate(homes):
        if home and home.cpus:
            taken[index] = _nearest(free, home)
            free.remove(taken[index])
    return [taken.get(index) or free.pop(0) for index in range(len(homes))]


def share_cores(topology: Topology, engines: int) -> bool:
    return engines > topology.cores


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
