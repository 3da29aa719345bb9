"""Made-up machines, which say how long a pass really takes.

They share no code with the cost model, and have costs for which it has no term: each sequence in a
pass costs a little, and a large pass streams the weights once for each of its micro-batches.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

_MICRO_BATCH_TOKENS = 512
_SEQUENCE_TOKENS = 0.05  # What a sequence adds to a pass, as a part of a token's cost.
_STOCK_TILE_TOKENS, _OWN_TILE_TOKENS = 64, 8


class Work(NamedTuple):
    """One sequence's part of a pass."""

    start: int
    tokens: int
    logits: int = 1
    shared_cells: int = 0  # With the first sequence of the pass.

    @property
    def attended_cells(self):
        """Each token attends to itself, and to all before it."""
        return sum(range(self.start + 1, self.start + self.tokens + 1))


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Its floats are seconds."""

    threads: int
    weights: float  # To stream them from memory.
    token: float
    logits: float
    cell: float  # For one token to attend to one cell.
    tiled_cell: float
    skipped_cell: float = 0  # For one token to pass over a cell of another sequence.
    leftover_token: float = 0  # On top of `token`, outside a whole row.
    row_tokens: int = 4
    free_tokens: int = 1  # Their arithmetic is done while the weights stream.
    stock_attention: bool = True

    def pass_seconds(self, works):
        tokens = sum(work.tokens for work in works)
        seconds = self.weights * math.ceil(tokens / _MICRO_BATCH_TOKENS)
        seconds += self.token * (max(tokens, self.free_tokens) + _SEQUENCE_TOKENS * len(works))
        seconds += self.leftover_token * (tokens % self.row_tokens)
        seconds += self.logits * sum(work.logits for work in works)
        if self.stock_attention and len({work.tokens for work in works}) > 1:
            return seconds + self._mixed_attention(works, tokens)
        return seconds + sum(map(self._attention, works))

    def work_seconds(self, work):
        """What one sequence is to blame for. A pass's time is split in this proportion."""
        return self.token * work.tokens + self.logits * work.logits + self._attention(work)

    def _attention(self, work):
        """For a sequence whose tokens are in no tile with another's."""
        if work.tokens < (_STOCK_TILE_TOKENS if self.stock_attention else _OWN_TILE_TOKENS):
            return self.cell * work.attended_cells
        padding = _whole_tiles(work.tokens) / work.tokens if self.stock_attention else 1
        return self.tiled_cell * work.attended_cells * padding

    def _mixed_attention(self, works, tokens):
        """llama.cpp's own kernel tiles a mixed pass as a whole, and masks what a token skips."""
        cells = sum(work.start + work.tokens / 2 - work.shared_cells for work in works)
        attended = sum(work.attended_cells for work in works)
        seconds = self.skipped_cell * max(0, tokens * cells - attended)
        if tokens < _STOCK_TILE_TOKENS:
            return seconds + self.cell * attended
        # A tile reads a cell if any of its tokens attends to it.
        apart = sum(_whole_tiles(w.tokens) / w.tokens * w.attended_cells for w in works)
        return seconds + self.tiled_cell * min(apart, _whole_tiles(tokens) * cells)


def _whole_tiles(tokens):
    return math.ceil(tokens / _STOCK_TILE_TOKENS) * _STOCK_TILE_TOKENS


# After measured steps of SmolLM2-135M at Q4_0 on two Zen 3 cores.
SMALL = Machine(
    threads=2,
    weights=0.003,
    token=0.0017,
    leftover_token=0.001,
    logits=0.0006,
    cell=6e-6,
    tiled_cell=1.2e-6,
    skipped_cell=1.5e-7,
)
# Estimated, for a 7B model at Q4_0 on 64 cores: 4 GB of weights at 100 GB/s for each pass, 14
# GFLOP a token at 5 TFLOP/s, and 512 KiB of KV a cell.
LARGE = Machine(
    threads=64,
    weights=0.04,
    token=0.0028,
    leftover_token=0.001,
    logits=0.0001,
    cell=5e-6,
    tiled_cell=6e-7,
    skipped_cell=2e-8,
)
# After SmolLM2-1.7B at Q4_K_M on two Ice Lake cores, with our kernels and with the stock ones.
OURS = Machine(
    threads=2,
    weights=0.04,
    token=0.0045,
    logits=0.0004,
    cell=1e-5,
    tiled_cell=1e-6,
    row_tokens=1,
    free_tokens=3,
    stock_attention=False,
)
STOCK = Machine(
    threads=2,
    weights=0.09,
    token=0.016,
    leftover_token=0.03,
    logits=0.001,
    cell=3e-5,
    tiled_cell=3e-6,
    skipped_cell=1e-7,
)
# So fast that time never limits a step.
INSTANT = Machine(
    threads=2,
    weights=1e-9,
    token=1e-9,
    leftover_token=1e-9,
    logits=1e-9,
    cell=1e-9,
    tiled_cell=1e-9,
)
