"""Predicts how long a call takes, and learns from every call that was made."""

import bisect
from collections.abc import Callable
from typing import NamedTuple, Self

from warmlane_engine.scheduling.plan import Call, Chunk

# Repacked weights multiply this many tokens at once. Those left over take a slower kernel.
ROW_TOKENS = 4
# From this many tokens up, attention multiplies whole tiles. That is much faster for one prompt,
# and much slower for unrelated sequences, since a tile reads the cells of all its rows.
# If a call's chunks are all of one length, attention takes each by itself.
TILE_TOKENS = 64

_LEARNING_RATE = 0.4
_LARGEST_SURPRISE = 2  # A descheduled thread says little about the next call.


class Terms(NamedTuple):
    """What a call consists of: either how many of each, or the seconds that one costs."""

    call: float  # Streaming the weights from memory.
    token: float
    odd_token: float  # On top of `token`, for each that does not fill a row.
    logits: float
    cell: float  # One token attending to one cell.
    tiled_cell: float
    masked_cell: float  # One token skipping a cell of another sequence in its call.


class CostModel:
    def __init__(self, seconds: Terms) -> None:
        self.seconds = seconds
        self._floors = [term / 100 for term in seconds]

    @classmethod
    def calibrate(cls, time_call: Callable[[int], float], max_tokens: int) -> Self:
        """Times two sizes of call. The other terms start from typical ratios, and are learned."""
        few, many = min(ROW_TOKENS, max_tokens - 1), min(8 * ROW_TOKENS, max_tokens)
        slow, quick = time_call(many), min(time_call(few), time_call(few))
        token = max((min(slow, time_call(many)) - quick) / (many - few), quick / 100)
        call = max(quick - few * token, quick / 10)
        cell = token / 400
        return cls(Terms(call, token, token / 2, token / 8, cell, cell / 5, cell / 40))

    def call_seconds(self, call: Call) -> float:
        return sum(count * cost for count, cost in zip(_count(call), self.seconds, strict=True))

    def chunk_seconds(self, start: int, tokens: int) -> float:
        """What a chunk adds to a call that suits its size."""
        cost = self.seconds
        if tokens < TILE_TOKENS:
            attention = cost.cell * _cells(start, tokens)
        else:
            attention = cost.tiled_cell * _tiled_cells(start, tokens)
        return cost.token * tokens + cost.logits + attention

    def tokens_within(self, seconds: float, start: int, at_most: int) -> int:
        """The longest chunk that `seconds` pay for."""
        for sizes in range(TILE_TOKENS, at_most + 1), range(1, min(at_most + 1, TILE_TOKENS)):
            if fitting := bisect.bisect(sizes, seconds, key=lambda n: self.chunk_seconds(start, n)):
                return sizes[fitting - 1]
        return 0

    def split_into_calls(self, chunks: list[Chunk]) -> list[Call]:
        """The quickest way to compute `chunks`."""
        if len({len(chunk.tokens) for chunk in chunks}) <= 1:
            return [chunks] if chunks else []
        long = [chunk for chunk in chunks if len(chunk.tokens) >= TILE_TOKENS]
        short = [chunk for chunk in chunks if len(chunk.tokens) < TILE_TOKENS]
        decodes = [chunk for chunk in chunks if len(chunk.tokens) == 1]
        prompts = [chunk for chunk in chunks if len(chunk.tokens) > 1]
        ways = (
            [chunks],
            [decodes, prompts],
            [*_under_a_tile(short), long],
            [decodes, *_under_a_tile([chunk for chunk in short if len(chunk.tokens) > 1]), long],
        )
        return min(
            ([call for call in way if call] for way in ways),
            key=lambda calls: sum(map(self.call_seconds, calls)),
        )

    def learn(self, call: Call, seconds: float) -> None:
        """Scales each term by the error, in proportion to its part in the prediction."""
        parts = [count * cost for count, cost in zip(_count(call), self.seconds, strict=True)]
        predicted = sum(parts)
        error = min(max(seconds / predicted, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
        self.seconds = Terms._make(
            max(floor, cost * error ** (_LEARNING_RATE * part / predicted))
            for cost, part, floor in zip(self.seconds, parts, self._floors, strict=True)
        )


def _count(call: Call) -> Terms:
    spans = [(chunk.start, len(chunk.tokens)) for chunk in call]
    tokens = sum(length for _, length in spans)
    apart = len({length for _, length in spans}) == 1
    tiled = (spans[0][1] if apart else tokens) >= TILE_TOKENS
    return Terms(
        call=1,
        token=tokens,
        odd_token=tokens % ROW_TOKENS,
        logits=sum(chunk.logits for chunk in call),
        cell=0 if tiled else sum(_cells(*span) for span in spans),
        tiled_cell=sum(_tiled_cells(*span) for span in spans) if tiled else 0,
        masked_cell=0 if apart else sum((tokens - n) * (start + n) for start, n in spans),
    )


def _cells(start: int, tokens: int) -> float:
    return tokens * (start + tokens / 2)


def _tiled_cells(start: int, tokens: int) -> float:
    return -(-tokens // TILE_TOKENS) * TILE_TOKENS * (start + tokens / 2)


def _under_a_tile(chunks: list[Chunk]) -> list[Call]:
    calls: list[Call] = []
    room = 0
    for chunk in chunks:
        if len(chunk.tokens) > room:
            calls.append([])
            room = TILE_TOKENS - ROW_TOKENS
        calls[-1].append(chunk)
        room -= len(chunk.tokens)
    return calls
