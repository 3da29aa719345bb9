"""Packs whole inputs of an embedding model into steps, shared fairly among tenants."""

import bisect
import heapq
import itertools
from collections.abc import Iterator

from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.lanes import Lane
from warmlane_engine.scheduling.plan import Call, Chunk, Plan, Sequence
from warmlane_engine.scheduling.turns import Load, Turns

# llama.cpp attends over all of a step's tokens before it masks most, which costs their square.
_STEP_TOKENS_PER_THREAD = 96
_LONGEST_STEP_SECONDS = 0.5


class Packer(Turns):
    """A sequence is all the inputs of one request, and runs from the first step that has one."""

    def __init__(self, limits: Limits, token_seconds: float, threads: int) -> None:
        super().__init__(threads)
        self._limits = limits
        self._token_seconds = token_seconds
        self._shortest_next: set[Lane] = set()
        self._batch_sequences = 0

    def remove(self, sequence: Sequence) -> None:
        lane = self._lanes[sequence.lane]
        (lane.running if sequence.last_step else lane.waiting).remove(sequence)

    def forget(self, tenant: str) -> None:
        """Nothing outlasts its step."""

    def plan(self, now: float, cores_idle: bool = True) -> Plan:
        ready = [lane for lane in self._busy_lanes() if lane.capped_until <= now]
        self._batch_sequences = 0
        if not ready:
            return Plan()
        self._line_up(ready)
        call = self._pack(ready)
        self._shortest_next ^= {self._lanes[chunk.sequence.lane] for chunk in call}
        self._batch_sequences = len(call)
        return Plan(calls=[call])

    def commit(self, plan: Plan, call_seconds: list[float], now: float) -> None:
        if not (chunks := plan.chunks):
            return
        self._step += 1
        step_seconds = sum(call_seconds)
        token_seconds = step_seconds / sum(len(chunk.tokens) for chunk in chunks)
        self._token_seconds += (token_seconds - self._token_seconds) / 8
        for sequence, _, _, tokens, *_ in chunks:
            lane, seconds = self._lanes[sequence.lane], token_seconds * len(tokens)
            lane.charge(seconds, self.threads, now - step_seconds, now)
            if not sequence.last_step:
                lane.waiting.remove(sequence)
                lane.running.append(sequence)
            sequence.last_step = self._step
            sequence.computed += len(tokens)
            sequence.engine_seconds += seconds
            sequence.thread_seconds += seconds * self.threads

    def wake_at(self, now: float) -> float | None:
        return min((lane.capped_until for lane in self._busy_lanes()), default=None)

    def load(self) -> Load:
        lanes = self._lanes.values()
        return Load(
            threads=self.threads,
            running_sequences=sum(len(lane.running) for lane in lanes),
            waiting_sequences=sum(len(lane.waiting) for lane in lanes),
            max_sequences=self._limits.max_sequences,
            token_thread_seconds=self.threads * self._token_seconds,
            batch_sequences=self._batch_sequences,
        )

    def _pack(self, ready: list[Lane]) -> Call:
        """Takes inputs in their lanes' turns, up to the first that does not fit."""
        room = min(
            self._limits.max_batch_prefill_tokens,
            _STEP_TOKENS_PER_THREAD * self.threads,
            _LONGEST_STEP_SECONDS / self._token_seconds,
        )
        inputs = heapq.merge(*map(self._inputs, ready), key=lambda entry: entry[0])
        ends: dict[Sequence, int] = {}
        for _, sequence, start, end in itertools.islice(inputs, self._limits.max_sequences):
            if (room := room - (end - start)) < 0 and ends:
                break
            ends[sequence] = end
        return [Chunk(s, 0, s.computed, s.tokens[s.computed : end], 1) for s, end in ends.items()]

    def _inputs(self, lane: Lane) -> Iterator[tuple[float, Sequence, int, int]]:
        """Each with the turn that its lane will have when it is next.

        Every other step begins with the oldest request, so that all of them end, and the rest with
        the shortest, so that a query need not wait for a corpus.
        """
        turn, sequences = lane.turn, [*lane.running, *lane.waiting]
        if lane in self._shortest_next:
            sequences.sort(key=lambda sequence: sequence.pending)
        for sequence in sequences:
            start, ends = sequence.computed, sequence.input_ends
            for end in itertools.islice(ends, bisect.bisect(ends, start), None):
                yield turn, sequence, start, end
                turn += (end - start) * self._token_seconds / lane.share.weight
                start = end
