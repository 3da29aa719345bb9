"""The KV cells under one cache key, as a radix tree over token ids.

A node is a run of physical cells, and exists for as long as a slot holds it. Equal tokens that
were computed twice are different cells, so siblings may begin with the same tokens.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from warmlane_engine.data.origins import Origin, common_length

_HALF_LIFE_SECONDS = 600
SEVERAL = 3  # A prefix that this many different requests share counts as common text.


@dataclass(eq=False, repr=False)
class Node:
    parent: "Node | None" = None
    start: int = 0
    tokens: list[int] = field(default_factory=list)
    children: list["Node"] = field(default_factory=list)
    holders: set[int] = field(default_factory=set)  # The slots whose paths include this node.
    pins: int = 0  # Holders that are running sequences.
    origins: list[Origin] = field(default_factory=list)  # Different requests that came through.
    reused: bool = False  # If so it no longer grows, so that its heat and origins stay true.
    _heat: float = 0
    _heated_at: float = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_common(self) -> bool:
        """Whether the prompts of several different requests go on beyond it."""
        return sum(origin.prompt_tokens > self.end for origin in self.origins) >= SEVERAL

    def heat(self, now: float) -> float:
        """Its uses, each counting half as much with every ten minutes that pass."""
        return self._heat * math.exp2(min(0, self._heated_at - now) / _HALF_LIFE_SECONDS)

    def raise_heat(self, at_least: float, now: float) -> None:
        self._heat, self._heated_at = max(at_least, self.heat(now)), now

    def path(self) -> Iterator["Node"]:
        """Itself and its ancestors, but not the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def prefix(self) -> list[int]:
        return [token for node in reversed(list(self.path())) for token in node.tokens]

    def note_origin(self, origin: Origin) -> None:
        for index, known in enumerate(self.origins):
            if known.continues(origin):
                return
            if origin.continues(known):
                self.origins[index] = origin
                return
        if len(self.origins) < SEVERAL:
            self.origins.append(origin)


class Tree:
    def __init__(self) -> None:
        self.root = Node()
        self.cells = 0

    def match(self, tokens: list[int], at_most: int) -> tuple[Node, int]:
        """The longest prefix of `tokens` that it has: the node where it ends, and its length."""
        best, best_length = self.root, 0
        open_nodes = [self.root]
        while open_nodes:
            node = open_nodes.pop()
            wanted = tokens[node.start : min(node.end, at_most)]
            length = node.start + common_length(node.tokens, wanted)
            if length > best_length:
                best, best_length = node, length
            if length == node.end < at_most:
                open_nodes += [c for c in node.children if c.tokens[0] == tokens[length]]
        return best, best_length

    def whole_matches(self, tokens: list[int], at_most: int) -> Iterator[Node]:
        """The nodes at whose end the path is a prefix of `tokens`."""
        open_nodes = list(self.root.children)
        while open_nodes:
            node = open_nodes.pop()
            if node.end <= at_most and node.tokens == tokens[node.start : node.end]:
                yield node
                open_nodes += node.children

    def split(self, node: Node, position: int) -> Node:
        """Returns a node that ends at `position`. `node` keeps the rest, so tips stay valid."""
        if position == node.end:
            return node
        assert node.parent and node.start < position
        head = replace(
            node,
            tokens=node.tokens[: position - node.start],
            children=[node],
            holders=set(node.holders),
            origins=list(node.origins),
        )
        node.parent.children[node.parent.children.index(node)] = head
        node.parent, node.start, node.tokens = head, position, node.tokens[len(head.tokens) :]
        return head

    def extend(self, tip: Node, slot: int, tokens: list[int]) -> Node:
        """Adds cells that a running sequence has computed, and returns its new tip."""
        self.cells += len(tokens)
        if tip.parent and not tip.reused:
            tip.tokens += tokens
            return tip
        tip.children.append(child := Node(tip, tip.end, list(tokens), holders={slot}, pins=1))
        return child

    def release(self, node: Node, slot: int) -> None:
        """Takes a slot off its tip, and removes that node if no other slot holds it."""
        assert node.parent
        node.holders.remove(slot)
        if not node.holders:
            node.parent.children.remove(node)
            self.cells -= len(node.tokens)

    def forks(self, min_tokens: int) -> Iterator[Node]:
        """The nodes where several different requests branch, at least `min_tokens` apart."""
        open_nodes = [(child, 0) for child in self.root.children]
        while open_nodes:
            node, last_fork = open_nodes.pop()
            if not node.is_common:
                continue
            if len({c.tokens[0] for c in node.children}) > 1 and node.end >= last_fork + min_tokens:
                last_fork = node.end
                yield node
            open_nodes += [(child, last_fork) for child in node.children]
