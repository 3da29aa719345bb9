"""Predicts how long a call takes, and learns from every call that was made."""

import bisect
import operator
from typing import NamedTuple

from warmlane_engine.scheduling.plan import Call, Chunk
from warmlane_engine.scheduling.profile import Profile, round_up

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
    def __init__(self, seconds: Terms, profile: Profile) -> None:
        self.seconds = seconds
        self.profile = profile
        self._floors = [term / 100 for term in seconds]

    def efficient_tokens(self, overhead: float) -> int:
        """The shortest chunk of a prompt to which its call adds only that fraction."""
        tokens = self.seconds.call / overhead / self.seconds.token
        return round_up(tokens, self.profile.prompt_multiple)

    def call_seconds(self, call: Call) -> float:
        return float(sum(map(operator.mul, self._count(call), self.seconds)))

    def token_seconds(self, position: int) -> float:
        """For a prompt's token outside a tile."""
        return self.seconds.token + self.seconds.cell * position

    def chunk_seconds(self, start: int, tokens: int) -> float:
        """What a chunk adds to a call that suits its size."""
        cost = self.seconds
        if tokens < self.profile.tile_tokens:
            attention = cost.cell * _cells(start, tokens)
        else:
            attention = cost.tiled_cell * self._tiled_cells(start, tokens)
        return cost.token * tokens + cost.logits + attention

    def tokens_within(self, seconds: float, start: int, at_most: int) -> int:
        """The longest chunk that `seconds` pay for."""
        tile = self.profile.tile_tokens
        for sizes in range(tile, at_most + 1), range(1, min(at_most + 1, tile)):
            if fitting := bisect.bisect(sizes, seconds, key=lambda n: self.chunk_seconds(start, n)):
                return sizes[fitting - 1]
        return 0

    def split_into_calls(self, chunks: list[Chunk]) -> list[Call]:
        """The quickest way to compute `chunks`."""
        if not self.profile.whole_tiles or len({len(chunk.tokens) for chunk in chunks}) <= 1:
            return [chunks] if chunks else []
        long = [chunk for chunk in chunks if len(chunk.tokens) >= self.profile.tile_tokens]
        short = [chunk for chunk in chunks if len(chunk.tokens) < self.profile.tile_tokens]
        decodes = [chunk for chunk in chunks if len(chunk.tokens) == 1]
        prompts = [chunk for chunk in chunks if len(chunk.tokens) > 1]
        ways = (
            [chunks],
            [decodes, prompts],
            [*self._under_a_tile(short), long],
            [
                decodes,
                *self._under_a_tile([chunk for chunk in short if len(chunk.tokens) > 1]),
                long,
            ],
        )
        return min(
            ([call for call in way if call] for way in ways),
            key=lambda calls: sum(map(self.call_seconds, calls)),
        )

    def learn(self, call: Call, seconds: float) -> None:
        """Scales each term by the error, in proportion to its part in the prediction."""
        parts: list[float] = list(map(operator.mul, self._count(call), self.seconds))
        predicted = sum(parts)
        error = min(max(seconds / predicted, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
        self.seconds = Terms._make(
            max(floor, cost * error ** (_LEARNING_RATE * part / predicted))
            for cost, part, floor in zip(self.seconds, parts, self._floors, strict=True)
        )

    def _count(self, call: Call) -> Terms:
        profile = self.profile
        tokens = sum(len(chunk.tokens) for chunk in call)
        logits = sum(chunk.logits for chunk in call)
        count_cells = self._cells_in_whole_tiles if profile.whole_tiles else self._cells_by_chunk
        paid_tokens, odd_tokens = max(tokens, profile.free_tokens), tokens % profile.row_tokens
        return Terms(1, paid_tokens, odd_tokens, logits, *count_cells(call, tokens))

    def _cells_by_chunk(self, call: Call, _tokens: int) -> tuple[float, float, float]:
        """Returns the counts of `cell`, `tiled_cell` and `masked_cell`, as the next one does."""
        cells = tiled_cells = 0.0
        for chunk in call:
            if (length := len(chunk.tokens)) < self.profile.tile_tokens:
                cells += _cells(chunk.start, length)
            else:
                tiled_cells += _cells(chunk.start, length)
        return cells, tiled_cells, 0

    def _cells_in_whole_tiles(self, call: Call, tokens: int) -> tuple[float, float, float]:
        cells = tiled_cells = distinct_cells = 0.0
        apart = True
        for chunk in call:
            length = len(chunk.tokens)
            cells += _cells(chunk.start, length)
            tiled_cells += self._tiled_cells(chunk.start, length)
            distinct_cells += chunk.start + length / 2 - chunk.shared_cells
            apart = apart and length == len(call[0].tokens)
        masked_cells = 0 if apart else max(0, tokens * distinct_cells - cells)
        if (len(call[0].tokens) if apart else tokens) < self.profile.tile_tokens:
            return cells, 0, masked_cells
        most_cells = self.profile.attended_tokens(tokens) * distinct_cells
        return 0, min(tiled_cells, most_cells), masked_cells

    def _tiled_cells(self, start: int, tokens: int) -> float:
        return self.profile.attended_tokens(tokens) * (start + tokens / 2)

    def _under_a_tile(self, chunks: list[Chunk]) -> list[Call]:
        calls: list[Call] = []
        room = 0
        for chunk in chunks:
            if len(chunk.tokens) > room:
                calls.append([])
                room = self.profile.tile_tokens - self.profile.row_tokens
            calls[-1].append(chunk)
            room -= len(chunk.tokens)
        return calls


def _cells(start: int, tokens: int) -> float:
    return tokens * (start + tokens / 2)
