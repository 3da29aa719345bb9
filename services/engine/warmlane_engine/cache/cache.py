"""Owns every slot and KV cell. What a sequence leaves behind stays until its room is needed."""

from collections import defaultdict
from collections.abc import Callable

from warmlane_engine.cache import eviction
from warmlane_engine.cache.eviction import Holding
from warmlane_engine.cache.tree import Node, Tree
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.costs import CostModel
from warmlane_engine.scheduling.plan import Copy, Drop, Edit, Purpose, Sequence

_UNUSED_HEAT = 0.25  # Most of what is computed is never asked for again.
_SHORT_QUESTION_TOKENS = 32


class PrefixCache:
    """It changes no cell itself. The backend must apply `take_edits` before it computes."""

    def __init__(self, limits: Limits, costs: CostModel, weight: Callable[[str], float]) -> None:
        self.trees: defaultdict[str, Tree] = defaultdict(Tree)
        self.cells = 0
        self.pinned_cells = 0  # Those that running sequences hold.
        self._limits = limits
        self._policy = eviction.Policy(costs, weight)
        self._running: dict[Sequence, Holding] = {}
        self._parked: list[Holding] = []
        self._free_slots = list(reversed(range(limits.slots)))
        self._edits: list[Edit] = []

    def take_edits(self) -> list[Edit]:
        edits, self._edits = self._edits, []
        return edits

    def cells_to_pin(self, sequence: Sequence) -> int:
        """How many more cells would be pinned with all of a waiting sequence computed."""
        node, length = self._match(sequence, self._tree(sequence))
        return len(sequence.tokens) - next((min(n.end, length) for n in node.path() if n.pins), 0)

    def has_cold_room(self, sequence: Sequence, now: float) -> bool:
        """Whether a waiting sequence fits without evicting anything that is in use."""
        cold = eviction.cold(self._parked, now)
        room = self._limits.max_batch_total_tokens - self.cells
        room += sum(eviction.cold_cells(holding, now) for holding in cold)
        needed = len(sequence.tokens) - self._match(sequence, self._tree(sequence))[1]
        return needed <= room and bool(self._free_slots or cold)

    def refresh_if_warm(self, shadow: Sequence, now: float) -> bool:
        """Counts a hit in place of a shadow that would add only a short question to the cache."""
        tip, length = self._match(shadow, tree := self._tree(shadow))
        if len(shadow.tokens) - length > min(length, _SHORT_QUESTION_TOKENS):
            return False
        self._note_hit(shadow, tree.split(tip, length), now)
        return True

    def open(self, sequence: Sequence, now: float) -> None:
        """Gives it a slot that holds the longest cached prefix of its tokens."""
        tree = self._tree(sequence)
        tip, _ = self._match(sequence, tree)
        if tip.parent and not self._limits.partial_hits:
            holding = next(parked for parked in self._parked if parked.tip is tip)
            self._parked.remove(holding)
            self._pin(tip, +1)
            self._note_hit(sequence, tip, now)
        else:
            if not self._free_slots:
                spare_hot = sequence.purpose is not Purpose.LIVE
                self._drop(self._policy.for_a_slot(self._parked, now, spare_hot))
            holding = Holding(self._free_slots.pop(), sequence.tenant, tree, tree.root)
        self._running[sequence], sequence.slot = holding, holding.slot
        self.catch_up(sequence, now)

    def catch_up(self, sequence: Sequence, now: float) -> None:
        """Skips whatever of a running sequence's tokens others have computed meanwhile."""
        holding = self._running[sequence]
        node, length = self._match(sequence, holding.tree)
        if length <= sequence.computed or not self._limits.partial_hits:
            return
        tip = holding.tree.split(node, length)
        source = next(iter(tip.holders))
        self._pin(holding.tip, -1)
        self._rewind(holding, holding.tree.root)
        for node in tip.path():
            node.holders.add(holding.slot)
            node.reused = True
        holding.tip = tip
        self._pin(tip, +1)
        self._edits.append(Copy(source, holding.slot, length))
        self._note_hit(sequence, tip, now)

    def extend(self, sequence: Sequence, count: int, now: float) -> None:
        """Records that its next `count` tokens now have cells."""
        holding, start = self._running[sequence], sequence.computed
        tip = holding.tree.extend(holding.tip, holding.slot, sequence.tokens[start : start + count])
        heat = 1 if sequence.purpose is Purpose.WARM_UP else _UNUSED_HEAT
        tip.set_heat(max(heat, tip.heat(now)), now)
        holding.tip = tip
        self.cells += count
        self.pinned_cells += count
        sequence.computed += count
        if (origin := sequence.origin) and start < origin.prompt_tokens <= sequence.computed:
            for node in tip.path():
                node.note_origin(origin)

    def drop_draft(self, sequence: Sequence) -> None:
        """Frees the cells that a wrong draft has left behind what was recorded."""
        self._edits.append(Drop(self._running[sequence].slot, sequence.computed))

    def close(self, sequence: Sequence) -> None:
        """Its cells stay cached, unless it is uncached."""
        holding = self._running.pop(sequence)
        sequence.slot, sequence.computed = None, 0
        self._pin(holding.tip, -1)
        self._parked.append(holding)
        if sequence.uncached:
            self._drop(holding)
        for parked in [parked for parked in self._parked if parked.redundant]:
            if parked.redundant:  # Of two equal ones, one stays.
                self._drop(parked)

    def make_room(self, cells: int, now: float, spare_hot: bool) -> None:
        """Evicts until that many are free. They must not be more than the pinned ones leave."""
        while self.cells + cells > self._limits.max_batch_total_tokens:
            holding = self._policy.for_cells(self._parked, now, spare_hot)
            parent = holding.tip.parent
            assert parent
            if self._limits.partial_hits and parent.holders == {holding.slot}:
                self._rewind(holding, parent)
            else:
                self._drop(holding)

    def holder(self, tenant: str, tokens: list[int]) -> int | None:
        """A slot that begins with `tokens`."""
        node, length = self.trees.get(tenant, Tree()).match(tokens, len(tokens))
        return next(iter(node.holders), None) if length == len(tokens) else None

    def forget(self, tenant: str) -> None:
        """The caller must mark the tenant's open sequences as uncached."""
        self.trees.pop(tenant, None)
        for holding in [parked for parked in self._parked if parked.tenant == tenant]:
            self._drop(holding)

    def _tree(self, sequence: Sequence) -> Tree:
        return Tree() if sequence.uncached else self.trees[sequence.tenant]

    def _match(self, sequence: Sequence, tree: Tree) -> tuple[Node, int]:
        # The last token is always computed: sampling needs its logits.
        node, length = tree.match(sequence.tokens, at_most=len(sequence.tokens) - 1)
        if self._limits.partial_hits or (length == node.end and not node.pins):
            return node, length
        return tree.root, 0

    def _note_hit(self, sequence: Sequence, tip: Node, now: float) -> None:
        for node in tip.path():
            if sequence.purpose is Purpose.WARM_UP:
                node.set_heat(max(1, node.heat(now)), now)
            elif node.end > sequence.paid:
                node.set_heat(node.heat(now) + 1, now)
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
            holding.tree.let_go(holding.tip, holding.slot)
            holding.tip = holding.tip.parent
        self.cells += holding.tree.cells

    def _drop(self, holding: Holding) -> None:
        self._rewind(holding, holding.tree.root)
        self._parked.remove(holding)
        self._free_slots.append(holding.slot)
