"""A `PrefixCache` for models whose state cannot be rewound: windowed, hybrid and recurrent ones.

Such a state is good only at the position where its slot ends. So a hit needs a *checkpoint*: a
parked slot that ends exactly there. It shares its cells with the sequence that it was copied from,
and llama.cpp keeps the window and the recurrent state of every slot.
"""

import contextlib
from collections.abc import Iterator

from warmlane_engine.cache import eviction
from warmlane_engine.cache.cache import MIN_HOT_TOKENS, NoRoom, Prefix, PrefixCache
from warmlane_engine.cache.eviction import Holding
from warmlane_engine.cache.radix import MOST_HOT, WARMED_HEAT, RadixCache
from warmlane_engine.cache.tree import Node, Tree
from warmlane_engine.data.origins import common_length, shared_tools, shared_turns
from warmlane_engine.data.plan import Copy
from warmlane_engine.data.sequence import CacheKey, Purpose, Sequence
from warmlane_engine.limits import Limits

LEAST_GAP_TOKENS = (
    16  # A checkpoint costs a slot and cuts a chunk short, so it must save this much.
)


def new_cache(limits: Limits, policy: eviction.Policy) -> PrefixCache:
    return (RadixCache if limits.partial_hits else CheckpointCache)(limits, policy)


class CheckpointCache(RadixCache):
    """Each parked holding is a checkpoint, a leftover or a snapshot that is being loaded."""

    def __init__(self, limits: Limits, policy: eviction.Policy) -> None:
        super().__init__(limits, policy)
        self._checkpoints: dict[Node, Holding] = {}
        # Where sequences ended. The next to go on from one takes its slot and does not copy it:
        # llama.cpp would copy a state without the rollback of its last draft.
        self._leftovers: dict[Node, Holding] = {}
        self._loading: dict[Holding, list[int]] = {}  # With all the tokens of its snapshot.

    def open(self, sequence: Sequence, now: float) -> None:
        tree = self._tree(sequence)
        tip, _ = self._match(sequence, tree)
        if leftover := self._leftovers.get(tip):
            self._take_over(sequence, leftover, now)
        else:
            slot = self._take_slot(now, sequence.purpose is not Purpose.LIVE, but_not_at=tip)
            self._running[sequence] = Holding(slot, sequence.tenant, tree, tree.root)
            sequence.slot = slot
            self.catch_up(sequence, now)
        if not sequence.uncached:
            self._plan_stops(sequence, tree)

    def catch_up(self, sequence: Sequence, now: float) -> None:
        holding = self._running[sequence]
        tip, length = self._match(sequence, holding.tree)
        if length <= sequence.computed:
            return
        if leftover := self._leftovers.get(tip):
            super()._park(holding, keep=False)
            self._take_over(sequence, leftover, now)
        else:
            self._share(holding, tip, length, self._checkpoints[tip].slot)
            self._note_hit(sequence, tip, now)
        sequence.stops = [stop for stop in sequence.stops if stop > length]

    def make_room(self, cells: int, now: float, spare_hot: bool) -> None:
        while self.cells + cells > self._limits.max_batch_total_tokens:
            leaves = [holding for holding in self._parked if not holding.redundant]
            self._drop(self._policy.for_cells(leaves, now, spare_hot))

    def extend(self, sequence: Sequence, start: int, written: int, now: float) -> None:
        super().extend(sequence, start, written, now)
        if sequence.computed in sequence.stops:
            sequence.stops.remove(sequence.computed)
            self._save_checkpoint(sequence, now)

    def close(self, sequence: Sequence) -> None:
        sequence.stops = []
        super().close(sequence)

    def hot_prefixes(self, now: float) -> list[Prefix]:
        prefixes = []
        for key, tree in self._trees.items():
            nodes = [node for node, holding in self._checkpoints.items() if holding.tree is tree]
            own = [
                Prefix(key, last.prefix(), list(last.origins), first.heat(now), self._ends(last))
                for first, last in _common_runs(nodes).items()
            ]
            prefixes += sorted(own, key=lambda prefix: -prefix.heat)[:MOST_HOT]
        return sorted(prefixes, key=lambda prefix: -prefix.heat)

    def holder(self, key: CacheKey, tokens: list[int]) -> int | None:
        nodes = self._trees.get(key, Tree()).whole_matches(tokens, len(tokens))
        found = (self._checkpoints.get(node) for node in nodes if node.end == len(tokens))
        return next((holding.slot for holding in found if holding), None)

    def restored_tokens(self, key: CacheKey, tokens: list[int]) -> int:
        if self.holder(key, tokens) is not None:
            return len(tokens)
        holding = self._begun(key, tokens)
        return holding.tip.end if holding else 0

    @contextlib.contextmanager
    def restore(
        self, key: CacheKey, tokens: list[int], piece: range, free_cells: int, now: float
    ) -> Iterator[tuple[int, int]]:
        """Shares no cached cells, since a slot that holds them may have lost their window."""
        tree, needed = self._trees[key], len(tokens) - piece.start
        holding = self._begun(key, tokens)
        length = holding.tip.end if holding else 0
        if length + needed > free_cells or not self._has_cold_cells(needed, now):
            raise NoRoom
        if holding:
            self._unpark(holding)
        else:
            holding = Holding(self._take_slot(now, spare_hot=True), key.tenant, tree, tree.root)
        self._pin(holding.tip, +1)
        try:
            self.make_room(len(piece), now, spare_hot=True)
            yield holding.slot, length
        except BaseException:
            super()._park(holding, keep=False)
            raise
        self._append(holding, tokens[length : piece.stop])
        holding.tip.raise_heat(WARMED_HEAT, now)
        super()._park(holding, keep=True)
        if piece.stop < len(tokens):
            self._loading[holding] = tokens
        else:
            self._checkpoints[holding.tip] = holding

    def _match(self, sequence: Sequence, tree: Tree) -> tuple[Node, int]:
        nodes = tree.whole_matches(sequence.tokens, at_most=sequence.skippable)
        usable = filter(self._can_resume_at, nodes)
        # Of two at one position, the checkpoint: it stays for the next sequence too.
        tip = max(usable, key=lambda n: (n.end, n in self._checkpoints), default=tree.root)
        return tip, tip.end

    def _can_resume_at(self, node: Node) -> bool:
        return node in self._checkpoints or node in self._leftovers

    def _plan_stops(self, sequence: Sequence, tree: Tree) -> None:
        """Stops at its branch points, and where it parts from a prompt that was seen before."""
        tokens = sequence.tokens[:-1]
        first = sequence.computed + LEAST_GAP_TOKENS
        sequence.stops = [point for point in sequence.branch_points if point >= first]
        _add_stop(sequence, tree.match(tokens, len(tokens))[1])
        for other, holding in self._running.items():
            if other is not sequence and holding.tree is tree and other.pending > 1:
                # It will get there first, and this one can wait for its checkpoint.
                _add_stop(other, common_length(other.tokens[:-1], tokens))

    def _save_checkpoint(self, sequence: Sequence, now: float) -> None:
        running = self._running[sequence]
        if sequence.uncached or self.holder(sequence.cache_key, running.tip.prefix()) is not None:
            return
        if sequence.purpose is Purpose.SHADOW and not self._has_cold_slot(now):
            return
        slot = self._take_slot(now, spare_hot=sequence.purpose is not Purpose.LIVE)
        holding = Holding(slot, running.tenant, running.tree, running.tip)
        for node in holding.tip.path():
            node.holders.add(slot)
            node.reused = True
        self._parked.append(holding)
        self._checkpoints[holding.tip] = holding
        self._edits.append(Copy(running.slot, slot, holding.tip.end))

    def _take_over(self, sequence: Sequence, leftover: Holding, now: float) -> None:
        self._unpark(leftover)
        self._pin(leftover.tip, +1)
        self._running[sequence], sequence.slot = leftover, leftover.slot
        self._note_hit(sequence, leftover.tip, now)
        leftover.tip.reused = True

    def _take_slot(self, now: float, spare_hot: bool, but_not_at: Node | None = None) -> int:
        if not self._free_slots:
            choice = [holding for holding in self._parked if holding.tip is not but_not_at]
            saved_tokens = self._saved_tokens()
            self._drop(self._policy.for_a_checkpoint(choice, saved_tokens, now, spare_hot))
        return self._free_slots.pop()

    def _saved_tokens(self) -> dict[Holding, int]:
        """How many more tokens the next hit on each parked holding would compute without it."""
        saved = {}
        for holding in self._parked:
            earlier = (end for end in self._ends(holding.tip) if end < holding.tip.end)
            saved[holding] = holding.tip.end - max(earlier, default=0)
        # One conversation that has moved on to a later checkpoint seldom comes back. Its first
        # checkpoint is spared, since other conversations may begin with it.
        for tip in self._checkpoints:
            for node in [node for node in tip.path() if node in self._checkpoints][1:-1]:
                if len(node.origins) == 1:
                    saved[self._checkpoints[node]] = 0
        return saved

    def _ends(self, tip: Node) -> tuple[int, ...]:
        return tuple(node.end for node in tip.path() if node in self._checkpoints)

    def _begun(self, key: CacheKey, tokens: list[int]) -> Holding | None:
        tree = self._trees.get(key)
        return next((h for h, t in self._loading.items() if h.tree is tree and t == tokens), None)

    def _cold_cells(self, now: float) -> int:
        nodes = {node for holding in self._parked for node in holding.tip.path() if not node.pins}
        return sum(len(node.tokens) for node in nodes if eviction.is_cold(node, now))

    def _park(self, holding: Holding, keep: bool) -> None:
        keep = keep and holding.tip.end > 0 and not self._can_resume_at(holding.tip)
        super()._park(holding, keep)
        if keep:
            self._leftovers[holding.tip] = holding

    def _drop_redundant(self) -> None:
        """None is: each holds a state of its own."""

    def _unpark(self, holding: Holding) -> None:
        super()._unpark(holding)
        self._loading.pop(holding, None)
        for by_tip in self._checkpoints, self._leftovers:
            if by_tip.get(holding.tip) is holding:
                del by_tip[holding.tip]


def _add_stop(sequence: Sequence, position: int) -> None:
    earlier = max([sequence.computed, *(stop for stop in sequence.stops if stop <= position)])
    if position >= earlier + LEAST_GAP_TOKENS:
        sequence.stops = sorted([*sequence.stops, position])


def _common_runs(checkpoints: list[Node]) -> dict[Node, Node]:
    """The first and the last of each line of checkpoints that requests share for the same text."""
    texts = {
        node: (shared_turns(node.origins)[:1], shared_tools(node.origins))
        for node in sorted(checkpoints, key=lambda node: node.end)
        if node.is_common and node.end >= MIN_HOT_TOKENS
    }
    return {
        [above for above in node.path() if texts.get(above) == text][-1]: node
        for node, text in texts.items()
    }
