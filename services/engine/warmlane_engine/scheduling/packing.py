"""Packs whole inputs of an embedding model into steps, shared fairly among tenants."""

import bisect
import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator

from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.fair_queue import Load, Turns
from warmlane_engine.scheduling.lanes import Lane
from warmlane_engine.scheduling.plan import Call, Chunk, Plan, Sequence

# A token costs the same in any step of 64 to 512, and small steps keep queries waiting less.
_STEP_TOKENS_PER_THREAD = 128
_LONGEST_STEP_SECONDS = 0.5


class Packer(Turns):
    """A sequence is all the inputs of one request.

    Several steps may be planned before the first is committed. Commit them in order.
    """

    def __init__(self, limits: Limits, token_thread_seconds: float, threads: int) -> None:
        super().__init__(threads)
        self.fewest_threads = limits.contexts
        self._limits = limits
        self._token_thread_seconds = token_thread_seconds
        self._planned: dict[Sequence, int] = {}  # The leading tokens of each that runs.
        self._advances: deque[float] = deque()  # What each open step has charged for a token.
        self._shortest_next: set[Lane] = set()
        self._batch_sequences = 0

    def remove(self, sequence: Sequence) -> None:
        lane = self._lanes[sequence.lane]
        (lane.running if self._planned.pop(sequence, 0) else lane.waiting).remove(sequence)

    def forget(self, tenant: str) -> None:
        """Nothing outlasts its step."""

    def plan(self, now: float, cores_idle: bool = True) -> Plan:
        if not (ready := [lane for lane in self._wanting() if lane.capped_until <= now]):
            return Plan()
        self._line_up(ready)
        call = self._pack(ready)
        # Lanes pay in advance, or the one whose turn it is would get every open step.
        self._advances.append(token_seconds := self._token_thread_seconds / self.threads)
        for sequence, _, start, tokens, *_ in call:
            lane = self._lanes[sequence.lane]
            lane.charge(token_seconds * len(tokens), self.threads, now, now)
            if sequence not in self._planned:
                lane.waiting.remove(sequence)
                lane.running.append(sequence)
            self._planned[sequence] = start + len(tokens)
        self._shortest_next ^= {self._lanes[chunk.sequence.lane] for chunk in call}
        return Plan(calls=[call])

    def commit(self, plan: Plan, call_seconds: list[float], now: float) -> None:
        (call,), (seconds,) = plan.calls, call_seconds
        self._step += 1
        self._batch_sequences = len(call)
        _, step_threads = self._limits.divide(self.threads)
        cost = seconds * step_threads / sum(len(chunk.tokens) for chunk in call)
        self._token_thread_seconds += (cost - self._token_thread_seconds) / 8
        owed_seconds = cost / self.threads - self._advances.popleft()
        for sequence, _, _, tokens, *_ in call:
            lane = self._lanes[sequence.lane]
            lane.charge(owed_seconds * len(tokens), self.threads, -math.inf, now)
            sequence.last_step = self._step
            sequence.computed += len(tokens)
            sequence.thread_seconds += cost * len(tokens)
            sequence.engine_seconds += cost * len(tokens) / self.threads

    def wake_at(self, now: float) -> float | None:
        return min((lane.capped_until for lane in self._wanting()), default=None)

    def load(self) -> Load:
        return Load(
            threads=self.threads,
            running_sequences=len(self._planned),
            waiting_sequences=sum(len(lane.waiting) for lane in self._lanes.values()),
            max_sequences=self._limits.max_sequences,
            token_thread_seconds=self._token_thread_seconds,
            batch_sequences=self._batch_sequences if self._planned else 0,
        )

    def _wanting(self) -> list[Lane]:
        lanes = self._lanes.values()
        return [lane for lane in lanes if lane.waiting or any(map(self._unplanned, lane.running))]

    def _unplanned(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self._planned.get(sequence, sequence.computed)

    def _pack(self, ready: list[Lane]) -> Call:
        """Takes inputs in their lanes' turns, up to the first that does not fit."""
        _, step_threads = self._limits.divide(self.threads)
        room = min(
            self._limits.max_batch_prefill_tokens,
            step_threads * _STEP_TOKENS_PER_THREAD,
            step_threads * _LONGEST_STEP_SECONDS / self._token_thread_seconds,
        )
        inputs = heapq.merge(*map(self._inputs, ready), key=lambda entry: entry[0])
        chunks: dict[Sequence, Chunk] = {}
        for _, sequence, start, end in itertools.islice(inputs, self._limits.max_sequences):
            if (room := room - (end - start)) < 0 and chunks:
                break
            chunk = chunks.setdefault(sequence, Chunk(sequence, 0, start, tokens=[], logits=1))
            chunk.tokens.extend(sequence.tokens[start:end])
        return list(chunks.values())

    def _inputs(self, lane: Lane) -> Iterator[tuple[float, Sequence, int, int]]:
        """Each with the turn that its lane will have when it is next.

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
