"""Predicts how long a forward pass takes, and learns from every pass that has run."""

import bisect
import operator
from typing import NamedTuple

from warmlane_engine.data.plan import Chunk, Pass
from warmlane_engine.scheduling.profile import Profile, round_up

_LEARNING_RATE = 0.4
_LARGEST_SURPRISE = 2  # A descheduled thread says little about the next pass.


class Terms(NamedTuple):
    """What a pass consists of: either how many of each, or the seconds that one costs."""

    forward_pass: float  # Streaming the weights from memory.
    token: float
    odd_token: float  # On top of `token`, for each that does not fill a row.
    logits: float
    cell: float  # One token attending to one cell.
    tiled_cell: float
    masked_cell: float  # One token skipping a cell of another sequence in its pass.


class CostModel:
    def __init__(self, seconds: Terms, profile: Profile) -> None:
        self.seconds = seconds
        self.profile = profile
        self._floors = [term / 100 for term in seconds]

    def efficient_tokens(self, overhead: float) -> int:
        """The shortest chunk of a prompt to which its pass adds only that fraction."""
        tokens = self.seconds.forward_pass / overhead / self.seconds.token
        return round_up(tokens, self.profile.prompt_multiple)

    def pass_seconds(self, chunks: Pass) -> float:
        return float(sum(map(operator.mul, self._count(chunks), self.seconds)))

    def token_seconds(self, position: int) -> float:
        """For a prompt's token outside a tile."""
        return self.seconds.token + self.seconds.cell * position

    def chunk_seconds(self, start: int, tokens: int, scored: int = 0) -> float:
        """What a chunk adds to a pass that suits its size."""
        cost = self.seconds
        if tokens < self.profile.tile_tokens:
            attention = cost.cell * _cells(start, tokens)
        else:
            attention = cost.tiled_cell * self._tiled_cells(start, tokens)
        return cost.token * tokens + cost.logits * max(1, scored) + attention

    def tile_seconds(self, start: int) -> float:
        return self.chunk_seconds(start, self.profile.tile_tokens)

    def tokens_within(self, seconds: float, start: int, at_most: int) -> int:
        """The longest chunk that `seconds` pay for."""
        tile = self.profile.tile_tokens
        for sizes in range(tile, at_most + 1), range(1, min(at_most + 1, tile)):
            if fitting := bisect.bisect(sizes, seconds, key=lambda n: self.chunk_seconds(start, n)):
                return sizes[fitting - 1]
        return 0

    def split_into_passes(self, chunks: list[Chunk]) -> list[Pass]:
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
            ([part for part in way if part] for way in ways),
            key=lambda passes: sum(map(self.pass_seconds, passes)),
        )

    def learn(self, chunks: Pass, seconds: float) -> None:
        """Scales each term by the error, in proportion to its part in the prediction."""
        parts: list[float] = list(map(operator.mul, self._count(chunks), self.seconds))
        predicted = sum(parts)
        error = min(max(seconds / predicted, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
        self.seconds = Terms._make(
            max(floor, cost * error ** (_LEARNING_RATE * part / predicted))
            for cost, part, floor in zip(self.seconds, parts, self._floors, strict=True)
        )

    def _count(self, chunks: Pass) -> Terms:
        profile = self.profile
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        logits = sum(chunk.rows for chunk in chunks)
        count_cells = self._cells_in_whole_tiles if profile.whole_tiles else self._cells_by_chunk
        paid_tokens, odd_tokens = max(tokens, profile.free_tokens), tokens % profile.row_tokens
        return Terms(1, paid_tokens, odd_tokens, logits, *count_cells(chunks, tokens))

    def _cells_by_chunk(self, chunks: Pass, _tokens: int) -> tuple[float, float, float]:
        """The counts of `cell`, `tiled_cell` and `masked_cell`, if tiles never mix chunks."""
        cells = tiled_cells = 0.0
        for chunk in chunks:
            if (length := len(chunk.tokens)) < self.profile.tile_tokens:
                cells += _cells(chunk.start, length)
            else:
                tiled_cells += _cells(chunk.start, length)
        return cells, tiled_cells, 0

    def _cells_in_whole_tiles(self, chunks: Pass, tokens: int) -> tuple[float, float, float]:
        cells = tiled_cells = distinct_cells = 0.0
        apart = True
        for chunk in chunks:
            length = len(chunk.tokens)
            cells += _cells(chunk.start, length)
            tiled_cells += self._tiled_cells(chunk.start, length)
            distinct_cells += chunk.start + length / 2 - chunk.shared_cells
            apart = apart and length == len(chunks[0].tokens)
        masked_cells = 0 if apart else max(0, tokens * distinct_cells - cells)
        if (len(chunks[0].tokens) if apart else tokens) < self.profile.tile_tokens:
            return cells, 0, masked_cells
        most_cells = self.profile.attended_tokens(tokens) * distinct_cells
        return 0, min(tiled_cells, most_cells), masked_cells

    def _tiled_cells(self, start: int, tokens: int) -> float:
        return self.profile.attended_tokens(tokens) * (start + tokens / 2)

    def _under_a_tile(self, chunks: list[Chunk]) -> list[Pass]:
        passes: list[Pass] = []
        room = 0
        for chunk in chunks:
            if len(chunk.tokens) > room:
                passes.append([])
                room = self.profile.tile_tokens - self.profile.row_tokens
            passes[-1].append(chunk)
            room -= len(chunk.tokens)
        return passes


def _cells(start: int, tokens: int) -> float:
    return tokens * (start + tokens / 2)
