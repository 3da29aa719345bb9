"""Predicts how long a call takes, and learns from every call that was made."""

import bisect
import operator
from collections.abc import Callable
from typing import NamedTuple, Self

from warmlane_engine.scheduling.plan import Call, Chunk

# Repacked weights multiply this many tokens at once. Those left over take a slower kernel.
ROW_TOKENS = 4
# From this many tokens up, attention multiplies whole tiles. That is much faster for one prompt,
# and much slower for unrelated sequences, since a tile reads the cells of all its rows.
# If a call's chunks are all of one length, attention takes each by itself.
# With native/attention.cpp both differences are smaller, and the terms are learned accordingly.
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
        return cls(Terms(call, token, token / 2, token / 8, cell, cell / 3, cell / 40))

    def call_seconds(self, call: Call) -> float:
        return float(sum(map(operator.mul, _count(call), self.seconds)))

    def token_seconds(self, position: int) -> float:
        """For a prompt's token outside a tile."""
        return self.seconds.token + self.seconds.cell * position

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
        parts: list[float] = list(map(operator.mul, _count(call), self.seconds))
        predicted = sum(parts)
        error = min(max(seconds / predicted, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
        self.seconds = Terms._make(
            max(floor, cost * error ** (_LEARNING_RATE * part / predicted))
            for cost, part, floor in zip(self.seconds, parts, self._floors, strict=True)
        )


def _count(call: Call) -> Terms:
    tokens = logits = 0
    cells = tiled_cells = distinct_cells = 0.0
    apart = True
    for chunk in call:
        length = len(chunk.tokens)
        tokens += length
        logits += chunk.logits
        cells += _cells(chunk.start, length)
        tiled_cells += _tiled_cells(chunk.start, length)
        distinct_cells += chunk.start + length / 2 - chunk.shared_cells
        apart = apart and length == len(call[0].tokens)
    masked_cells = 0 if apart else max(0, tokens * distinct_cells - cells)
    if (len(call[0].tokens) if apart else tokens) < TILE_TOKENS:
        tiled_cells = 0
    else:
        cells, tiled_cells = 0, min(tiled_cells, _whole_tiles(tokens) * distinct_cells)
    return Terms(1, tokens, tokens % ROW_TOKENS, logits, cells, tiled_cells, masked_cells)


def _cells(start: int, tokens: int) -> float:
    return tokens * (start + tokens / 2)


def _tiled_cells(start: int, tokens: int) -> float:
    return _whole_tiles(tokens) * (start + tokens / 2)


def _whole_tiles(tokens: int) -> int:
    return -(-tokens // TILE_TOKENS) * TILE_TOKENS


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
