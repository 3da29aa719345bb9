"""A `PrefixCache` on radix trees. A sequence's cells stay cached until their room is needed."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from warmlane_engine.cache import eviction
from warmlane_engine.cache.cache import MIN_HOT_TOKENS, NoRoom, Prefix
from warmlane_engine.cache.eviction import Holding
from warmlane_engine.cache.tree import Node, Tree
from warmlane_engine.data.plan import Copy, Drop, Edit
from warmlane_engine.data.sequence import CacheKey, Purpose, Sequence
from warmlane_engine.limits import Limits

_UNUSED_HEAT = 0.25  # Most of what is computed is never asked for again.
WARMED_HEAT = 1
_SHORT_QUESTION_TOKENS = 32
MOST_HOT = 16  # Prefixes listed for each key.


class RadixCache:
    def __init__(self, limits: Limits, policy: eviction.Policy) -> None:
        self.cells = self.pinned_cells = 0
        self._limits = limits
        self._policy = policy
        self._trees: defaultdict[CacheKey, Tree] = defaultdict(Tree)
        self._running: dict[Sequence, Holding] = {}
        self._parked: list[Holding] = []  # Slots whose sequences have left.
        self._free_slots = list(reversed(range(limits.slots)))
        self._edits: list[Edit] = []

    def take_edits(self) -> list[Edit]:
        edits, self._edits = self._edits, []
        return edits

    def cells_to_pin(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - _pinned_length(*self._match(sequence, self._tree(sequence)))

    def cells_held(self, sequences: Iterable[Sequence]) -> int:
        nodes = {node for sequence in sequences for node in self._running[sequence].tip.path()}
        return sum(len(node.tokens) for node in nodes)

    def has_cold_room(self, sequence: Sequence, now: float) -> bool:
        _, length = self._match(sequence, self._tree(sequence))
        return self._has_cold_cells(len(sequence.tokens) - length, now)

    def open(self, sequence: Sequence, now: float) -> None:
        tree = self._tree(sequence)
        slot = self._take_slot(now, spare_hot=sequence.purpose is not Purpose.LIVE)
        self._running[sequence] = Holding(slot, sequence.tenant, tree, tree.root)
        sequence.slot = slot
        self.catch_up(sequence, now)

    def catch_up(self, sequence: Sequence, now: float) -> None:
        holding = self._running[sequence]
        node, length = self._match(sequence, holding.tree)
        if length > sequence.computed:
            self._share(holding, node, length)
            self._note_hit(sequence, holding.tip, now)

    def make_room(self, cells: int, now: float, spare_hot: bool) -> None:
        while self.cells + cells > self._limits.max_batch_total_tokens:
            holding = self._policy.for_cells(self._parked, now, spare_hot)
            parent = holding.tip.parent
            assert parent
            if parent.holders == {holding.slot}:
                self._rewind(holding, parent)
            else:
                self._drop(holding)

    def extend(self, sequence: Sequence, start: int, written: int, now: float) -> None:
        holding, end = self._running[sequence], sequence.computed
        self._append(holding, sequence.tokens[start:end])
        heat = WARMED_HEAT if sequence.purpose is Purpose.WARM_UP else _UNUSED_HEAT
        holding.tip.raise_heat(heat, now)
        if end < start + written:
            self._edits.append(Drop(holding.slot, end))
        if (origin := sequence.origin) and start < origin.prompt_tokens <= end:
            for node in holding.tip.path():
                node.note_origin(origin)

    def close(self, sequence: Sequence) -> None:
        sequence.slot, sequence.computed = None, 0
        self._park(self._running.pop(sequence), keep=not sequence.uncached)

    def forget(self, tenant: str) -> None:
        for key in [key for key in self._trees if key.tenant == tenant]:
            del self._trees[key]
        for holding in [parked for parked in self._parked if parked.tenant == tenant]:
            self._drop(holding)

    def refresh_if_warm(self, shadow: Sequence, now: float) -> bool:
        tip, length = self._match(shadow, tree := self._tree(shadow))
        if len(shadow.tokens) - length > min(length, _SHORT_QUESTION_TOKENS):
            return False
        self._note_hit(shadow, tree.split(tip, length), now)
        return True

    def hot_prefixes(self, now: float) -> list[Prefix]:
        prefixes = [
            Prefix(key, node.prefix(), list(node.origins), node.heat(now))
            for key, tree in self._trees.items()
            for node in sorted(tree.forks(MIN_HOT_TOKENS), key=lambda n: -n.heat(now))[:MOST_HOT]
        ]
        return sorted(prefixes, key=lambda prefix: -prefix.heat)

    def holder(self, key: CacheKey, tokens: list[int]) -> int | None:
        node, length = self._trees.get(key, Tree()).match(tokens, len(tokens))
        return next(iter(node.holders), None) if length == len(tokens) else None

    def restored_tokens(self, key: CacheKey, tokens: list[int]) -> int:
        return self._trees.get(key, Tree()).match(tokens, len(tokens))[1]

    @contextlib.contextmanager
    def restore(
        self, key: CacheKey, tokens: list[int], piece: range, free_cells: int, now: float
    ) -> Iterator[tuple[int, int]]:
        tree, start, end = self._trees[key], piece.start, piece.stop
        node, length = tree.match(tokens, end)
        needed = end - _pinned_length(node, length) + end - start
        if needed > free_cells or not self._has_cold_cells(end - length, now):
            raise NoRoom
        holding = Holding(self._take_slot(now, spare_hot=True), key.tenant, tree, tree.root)
        try:
            node, length = tree.match(tokens, end)  # Taking a slot may have evicted some of it.
            if length < start:
                raise NoRoom
            if length:
                self._share(holding, node, length)
            self.make_room(end - start, now, spare_hot=True)
            yield holding.slot, length
            self._append(holding, tokens[length:end])
            for node in holding.tip.path():
                node.raise_heat(WARMED_HEAT, now)
        finally:
            self._park(holding, keep=True)

    def _tree(self, sequence: Sequence) -> Tree:
        return Tree() if sequence.uncached else self._trees[sequence.cache_key]

    def _match(self, sequence: Sequence, tree: Tree) -> tuple[Node, int]:
        return tree.match(sequence.tokens, at_most=sequence.skippable)

    def _has_cold_cells(self, needed: int, now: float) -> bool:
        room = self._limits.max_batch_total_tokens - self.cells + self._cold_cells(now)
        return needed <= room and self._has_cold_slot(now)

    def _cold_cells(self, now: float) -> int:
        return sum(
            eviction.cold_cells(holding, now) for holding in eviction.cold(self._parked, now)
        )

    def _has_cold_slot(self, now: float) -> bool:
        return bool(self._free_slots or eviction.cold(self._parked, now))

    def _take_slot(self, now: float, spare_hot: bool) -> int:
        if not self._free_slots:
            self._drop(self._policy.for_a_slot(self._parked, now, spare_hot))
        return self._free_slots.pop()

    def _share(self, holding: Holding, node: Node, length: int, source: int | None = None) -> None:
        """Replaces the holding's cells with the first `length` cells on the path to `node`."""
        tip = holding.tree.split(node, length)
        source = next(iter(tip.holders)) if source is None else source
        self._pin(holding.tip, -1)
        self._rewind(holding, holding.tree.root)
        for node in tip.path():
            node.holders.add(holding.slot)
            node.reused = True
        holding.tip = tip
        self._pin(tip, +1)
        self._edits.append(Copy(source, holding.slot, length))

    def _append(self, holding: Holding, tokens: list[int]) -> None:
        holding.tip = holding.tree.extend(holding.tip, holding.slot, tokens)
        self.cells += len(tokens)
        self.pinned_cells += len(tokens)

    def _park(self, holding: Holding, keep: bool) -> None:
        self._pin(holding.tip, -1)
        self._parked.append(holding)
        if not keep:
            self._drop(holding)
        self._drop_redundant()

    def _unpark(self, holding: Holding) -> None:
        self._parked.remove(holding)

    def _drop_redundant(self) -> None:
        for parked in [parked for parked in self._parked if parked.redundant]:
            if parked.redundant:  # Checked again, so that one of two equal holdings stays.
                self._drop(parked)

    def _note_hit(self, sequence: Sequence, tip: Node, now: float) -> None:
        for node in tip.path():
            if sequence.purpose is Purpose.WARM_UP:
                node.raise_heat(WARMED_HEAT, now)
            elif node.end > sequence.paid:
                node.raise_heat(node.heat(now) + 1, now)
        sequence.cached_tokens += max(0, tip.end - sequence.paid)
        sequence.computed, sequence.paid = tip.end, max(sequence.paid, tip.end)

    def _pin(self, tip: Node, change: int) -> None:
        for node in tip.path():
            self.pinned_cells += (bool(node.pins + change) - bool(node.pins)) * len(node.tokens)
            node.pins += change

    def _rewind(self, holding: Holding, ancestor: Node) -> None:
        if holding.tip is not ancestor:
            self._edits.append(Drop(holding.slot, ancestor.end))
        self.cells -= holding.tree.cells
        while holding.tip is not ancestor and holding.tip.parent:
            holding.tree.release(holding.tip, holding.slot)
            holding.tip = holding.tip.parent
        self.cells += holding.tree.cells

    def _drop(self, holding: Holding) -> None:
        self._unpark(holding)
        self._rewind(holding, holding.tree.root)
        self._free_slots.append(holding.slot)


def _pinned_length(node: Node, length: int) -> int:
    """How many of the first `length` cells on the path to `node` are pinned."""
    return next((min(n.end, length) for n in node.path() if n.pins), 0)
