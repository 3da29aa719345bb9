"""Packs whole inputs of an embedding model into steps, shared fairly among tenants."""

import bisect
import heapq
import itertools
import math
import weakref
from collections import deque
from collections.abc import Iterator

from warmlane.internal.v1.engine_pb2 import Load
from warmlane_engine.data.plan import Chunk, Pass, Plan, Result
from warmlane_engine.data.sequence import Sequence
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.fair_queue import FairQueue
from warmlane_engine.scheduling.lanes import Lane

# A token costs the same in any step of 64 to 512, and small steps keep queries waiting less.
_STEP_TOKENS_PER_THREAD = 128
_LONGEST_STEP_SECONDS = 0.5


class Packer(FairQueue):
    """A sequence is all the inputs of one request.

    Several steps may be planned before the first is committed. Commit them in order. A sequence
    may be removed while it is in such a step.
    """

    def __init__(self, limits: Limits, token_thread_seconds: float, threads: int) -> None:
        super().__init__(threads)
        self.fewest_threads = limits.contexts
        self._limits = limits
        self._token_thread_seconds = token_thread_seconds
        self._planned: dict[Sequence, int] = {}  # How many tokens of each are in steps so far.
        # For each open step: the seconds that it prepaid for a token, and each chunk's lane.
        self._open: deque[tuple[float, list[Lane]]] = deque()
        self._shortest_next: weakref.WeakSet[Lane] = weakref.WeakSet()  # See `_inputs`.
        self._batch_sequences = 0

    def plan(self, now: float, cores_idle: bool = True) -> Plan:
        if not (ready := [lane for lane in self._wanting() if lane.capped_until <= now]):
            return Plan()
        self._line_up(ready)
        chunks = self._pack(ready)
        token_seconds, lanes = self._token_thread_seconds / self.threads, []
        for sequence_id, _, start, tokens, *_ in chunks:
            sequence = self.sequences[sequence_id]
            lanes.append(lane := self.lanes[sequence.lane])
            # Lanes pay in advance, or the one whose turn it is would get every open step.
            lane.charge(token_seconds * len(tokens), self.threads, now, now)
            if sequence not in self._planned:
                lane.waiting.remove(sequence)
                lane.running.append(sequence)
            self._planned[sequence] = start + len(tokens)
        self._open.append((token_seconds, lanes))
        self._shortest_next ^= set(lanes)
        return Plan(passes=[chunks])

    def commit(self, plan: Plan, result: Result, now: float) -> None:
        (chunks,), (seconds,) = plan.passes, result.pass_seconds
        prepaid_seconds, lanes = self._open.popleft()
        self._batch_sequences = len(chunks)
        _, step_threads = self._limits.divide(self.threads)
        cost = seconds * step_threads / sum(len(chunk.tokens) for chunk in chunks)
        self._token_thread_seconds += (cost - self._token_thread_seconds) / 8
        owed_seconds = cost / self.threads - prepaid_seconds
        for (sequence_id, _, _, tokens, *_), lane in zip(chunks, lanes, strict=True):
            lane.charge(owed_seconds * len(tokens), self.threads, -math.inf, now)
            if sequence := self.sequences.get(sequence_id):
                sequence.computed += len(tokens)
                sequence.thread_seconds += cost * len(tokens)
                sequence.engine_seconds += cost * len(tokens) / self.threads

    def wake_at(self, now: float) -> float | None:
        return min((lane.capped_until for lane in self._wanting()), default=None)

    def load(self) -> Load:
        return Load(
            threads=self.threads,
            running_sequences=len(self._planned),
            waiting_sequences=sum(len(lane.waiting) for lane in self.lanes.values()),
            max_sequences=self._limits.max_sequences,
            token_thread_seconds=self._token_thread_seconds,
            batch_sequences=self._batch_sequences if self._planned else 0,
        )

    def _release(self, lane: Lane, sequence: Sequence) -> None:
        (lane.running if self._planned.pop(sequence, 0) else lane.waiting).remove(sequence)

    def _wanting(self) -> list[Lane]:
        lanes = self.lanes.values()
        return [lane for lane in lanes if lane.waiting or any(map(self._unplanned, lane.running))]

    def _unplanned(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self._planned.get(sequence, sequence.computed)

    def _pack(self, ready: list[Lane]) -> Pass:
        """Takes inputs in their lanes' turns, up to the first that does not fit."""
        _, step_threads = self._limits.divide(self.threads)
        room = min(
            self._limits.max_batch_prefill_tokens,
            step_threads * _STEP_TOKENS_PER_THREAD,
            step_threads * _LONGEST_STEP_SECONDS / self._token_thread_seconds,
        )
        inputs = heapq.merge(*map(self._inputs, ready), key=lambda entry: entry[0])
        bounds: dict[Sequence, list[int]] = {}
        for _, sequence, start, end in itertools.islice(inputs, self._limits.max_sequences):
            if (room := room - (end - start)) < 0 and bounds:
                break
            bounds.setdefault(sequence, [start]).append(end)
        return list(itertools.starmap(_chunk, bounds.items()))

    def _inputs(self, lane: Lane) -> Iterator[tuple[float, Sequence, int, int]]:
        """The lane's unplanned inputs, each with the turn that the lane will have by then.

        Every other step begins with the oldest request, so that all of them end, and the rest with
        the shortest, so that a query need not wait for a corpus.
        """
        turn, sequences = lane.turn, [*lane.running, *lane.waiting]
        token_turn = self._token_thread_seconds / self.threads / lane.share.weight
        if lane in self._shortest_next:
            sequences.sort(key=self._unplanned)
        for sequence in sequences:
            start, ends = self._planned.get(sequence, sequence.computed), sequence.input_ends
            for end in itertools.islice(ends, bisect.bisect(ends, start), None):
                yield turn, sequence, start, end
                turn += (end - start) * token_turn
                start = end


def _chunk(sequence: Sequence, bounds: list[int]) -> Chunk:
    lengths = tuple(end - start for start, end in itertools.pairwise(bounds))
    tokens = sequence.tokens[bounds[0] : bounds[-1]]
    return Chunk(sequence.id, 0, bounds[0], tokens, logits=1, input_lengths=lengths)
