"""Continuous batching, with no prefill phase and no decode phase."""

from collections import deque

from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.plan import Chunk, Plan, Sequence


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # Oldest first.
        self._free_slots = list(reversed(range(limits.max_sequences)))
        self._cleared_slots: list[int] = []

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._running

    @property
    def free_cells(self) -> int:
        """A running sequence reserves a cell for each of its tokens, computed or not."""
        return self._limits.max_batch_total_tokens - sum(len(s.tokens) for s in self._running)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is None:
            self._waiting.remove(sequence)
        else:
            self._release(sequence)

    def plan(self) -> Plan:
        while self.free_cells < 0:
            youngest = self._running[-1]
            self._release(youngest)
            self._waiting.appendleft(youngest)
        self._admit()
        plan = Plan(self._cleared_slots, self._choose_chunks())
        self._cleared_slots = []
        return plan

    def commit(self, plan: Plan) -> None:
        for chunk in plan.chunks:
            chunk.sequence.computed += len(chunk.tokens)

    def _admit(self) -> None:
        free_cells = self.free_cells
        while self._waiting and self._free_slots:
            free_cells -= len(self._waiting[0].tokens)
            # Without room for the others to grow, a newcomer would be preempted at once.
            if free_cells < 16 * len(self._running):
                return
            sequence = self._waiting.popleft()
            sequence.slot = self._free_slots.pop()
            self._running.append(sequence)

    def _choose_chunks(self) -> list[Chunk]:
        chunks = [_chunk(s, 1) for s in self._running if s.pending == 1]
        prompts = [s for s in self._running if s.pending > 1]
        prompts.sort(key=lambda s: s.steps_left_out < self._limits.max_waiting_tokens)
        budget = self._limits.max_batch_prefill_tokens
        for sequence in prompts:
            count = min(sequence.pending, budget)
            budget -= count
            sequence.steps_left_out = 0 if count else sequence.steps_left_out + 1
            if count:
                chunks.append(_chunk(sequence, count))
        return chunks

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self._cleared_slots.append(sequence.slot)
        sequence.slot, sequence.computed = None, 0


def _chunk(sequence: Sequence, count: int) -> Chunk:
    assert sequence.slot is not None
    start = sequence.computed
    tokens = sequence.tokens[start : start + count]
    return Chunk(sequence, sequence.slot, start, tokens, yields_logits=count == sequence.pending)
