"""Keeps a draft model's own KV cells in step with the sequences that it guesses for.

A slot keeps its tokens after its sequence has ended, for a later one that begins the same way.
"""

from dataclasses import dataclass, field
from typing import Protocol

from warmlane_engine.data.origins import common_length
from warmlane_engine.data.plan import Chunk, Drop, Logits, Output, Plan
from warmlane_engine.data.sequence import Sequence
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.costs import CostModel

_LAST_TOKENS = 24  # So few are read in the pass that makes the first guess.


class Backend(Protocol):
    def run(self, plan: Plan) -> Output: ...


@dataclass(eq=False)
class _Slot:
    number: int
    tenant: str = ""
    tokens: list[int] = field(default_factory=list)
    owner: int | None = None  # A sequence's id.


class DraftCache:
    def __init__(self, backend: Backend, limits: Limits, costs: CostModel, token_ids: int) -> None:
        """`token_ids` is how many both models have. One of the two may have spare ones."""
        self._backend = backend
        self._limits = limits
        self._costs = costs
        self._token_ids = token_ids
        self._slots = [_Slot(number) for number in range(limits.slots)]  # The oldest use first.

    def token_seconds(self, sequence: Sequence) -> float:
        return self._costs.pass_seconds([Chunk(0, 0, sequence.computed, [0], 1)])

    def reading_seconds(self, sequence: Sequence) -> float:
        _, known = self._best_slot(sequence)
        return self._costs.chunk_seconds(known, len(sequence.tokens) - 1 - known)

    def read(self, sequence: Sequence, seconds: float, spare_cells: int) -> bool:
        """Reads as much as `seconds` pay for. Returns whether `predict` can do the rest."""
        slot, known = self._best_slot(sequence)
        self._cut(slot, known)
        slot.tenant, slot.owner = sequence.tenant, sequence.id
        self._slots.append(self._slots.pop(self._slots.index(slot)))
        if not self._make_room(slot, len(sequence.tokens) + spare_cells):
            return False
        if (unread := len(sequence.tokens) - known) > _LAST_TOKENS:
            most = min(unread - 1, self._limits.max_batch_prefill_tokens)
            count = max(min(_LAST_TOKENS, most), self._costs.tokens_within(seconds, known, most))
            self._run([self._extend(slot, sequence.tokens[known : known + count], logits=0)])
        return len(sequence.tokens) - len(slot.tokens) <= _LAST_TOKENS

    def predict(self, guessed: dict[Sequence, list[int]]) -> dict[Sequence, Logits]:
        """The logits after each sequence and its guesses, which may only grow between calls."""
        slots = {s: next(slot for slot in self._slots if slot.owner == s.id) for s in guessed}
        unread = {s: (s.tokens + guessed[s])[len(slots[s].tokens) :] for s in guessed}
        rows = self._run([self._extend(slots[s], unread[s], logits=1) for s in guessed]).rows
        return {s: rows[slots[s].number][0, : self._token_ids] for s in guessed}

    def release(self, sequence: Sequence) -> None:
        for slot in self._slots:
            if slot.owner == sequence.id:
                slot.owner = None
                self._cut(slot, 0 if sequence.uncached else len(slot.tokens))

    def forget(self, tenant: str) -> None:
        for slot in self._slots:
            self._cut(slot, 0 if slot.tenant == tenant else len(slot.tokens))

    def _best_slot(self, sequence: Sequence) -> tuple[_Slot, int]:
        """Also how many of its tokens, before the last, the slot has."""

        def known(slot: _Slot) -> int:
            is_usable = slot.tenant == sequence.tenant and not sequence.uncached
            if not (is_usable or slot.owner == sequence.id):
                return 0
            return min(common_length(slot.tokens, sequence.tokens), len(sequence.tokens) - 1)

        own = [slot for slot in self._slots if slot.owner == sequence.id]
        free = [slot for slot in self._slots if slot.owner is None]
        best = max(own or free or self._slots[:1], key=known)
        if not own and free and 2 * known(best) < len(best.tokens):  # It is worth more to another.
            best = free[0]
        return best, known(best)

    def _make_room(self, slot: _Slot, cells: int) -> bool:
        """Leaves room for a few tokens more of every other sequence in the step."""
        others = [other for other in self._slots if other is not slot]
        room = (
            self._limits.max_batch_total_tokens
            - cells
            - 2 * _LAST_TOKENS * self._limits.max_sequences
        )
        for other in others:
            if other.owner is None and sum(len(each.tokens) for each in others) > room:
                self._cut(other, 0)
        fits = sum(len(other.tokens) for other in others) <= room
        return fits and cells <= self._limits.max_total_tokens

    def _cut(self, slot: _Slot, length: int) -> None:
        if length < len(slot.tokens):
            del slot.tokens[length:]
            self._backend.run(Plan([Drop(slot.number, length)]))

    def _extend(self, slot: _Slot, tokens: list[int], logits: int) -> Chunk:
        start, readable = len(slot.tokens), [min(token, self._token_ids - 1) for token in tokens]
        slot.tokens += tokens
        return Chunk(slot.number, slot.number, start, readable, logits)

    def _run(self, chunks: list[Chunk]) -> Output:
        output = self._backend.run(Plan(passes=[chunks]))
        self._costs.learn(chunks, output.pass_seconds[0])
        return output
