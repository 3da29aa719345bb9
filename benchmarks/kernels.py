"""Measures our kernels and the stock ones, as shares of this machine's limits."""

import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from native import compile as native
from warmlane_common.machine import usable_cores
from warmlane_engine.backend import native_log  # noqa: F401 (it quiets ggml)
from warmlane_engine.backend.kernels import library
from warmlane_engine.backend.kernels.library import STOCK_KERNELS, WEIGHT_TYPES, Kernels
from warmlane_engine.backend.kernels.timing import (
    WIDTH,
    attention_seconds,
    matrix_bytes,
    product_seconds,
)

_ROWS = 8192
_WEIGHT_BYTES = 500 * 10**6  # Read in the one-token test. Far more than any CPU cache holds.
_PROMPT_MATRICES = 4
_BATCHES = 16, 256
_ATTENTION_SHAPES = (1, 4096), (16, 1024), (256, 4096)  # Tokens and cells.


def main(
    types: Annotated[list[str] | None, typer.Argument(help=" ".join(WEIGHT_TYPES))] = None,
    instruction_set: Annotated[str, typer.Option("--set", help="The best, unless given.")] = "",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    threads = usable_cores()
    ours = Kernels(instruction_set or library.instruction_sets()[0])
    bandwidth, multiply_adds = _limits(threads)
    print(f"Limits on {threads} threads: {bandwidth / 1e9:.1f} GB/s of reads, and")
    print(f"{multiply_adds / 1e9:.0f} billion 8-bit multiply-adds a second.")
    print(f"Medians of {rounds} rounds: {ours.name} (stock, at the better of its two layouts)\n")
    print(f"{'':8}{'1 token':>16}", *(f"{f'{n} tokens':>16}" for n in _BATCHES))
    print(f"{'':8}{'of bandwidth':>16}", *[f"{'of multiply-adds':>16}"] * len(_BATCHES))
    for kind in types or WEIGHT_TYPES:
        rates = defaultdict(list)
        for _ in range(rounds):
            for side in (ours, True), (STOCK_KERNELS, True), (STOCK_KERNELS, False):
                library.activate(side[0], threads)
                rates[side].append(_rates(kind, threads, repack=side[1]))
        medians = [map(statistics.median, zip(*rows, strict=True)) for rows in rates.values()]
        limits = bandwidth, *[multiply_adds] * len(_BATCHES)
        columns = zip(limits, *medians, strict=True)
        cells = (f"{own / limit:.0%} ({max(stock) / limit:.0%})" for limit, own, *stock in columns)
        print(f"{kind:8}" + " ".join(f"{cell:>16}" for cell in cells), flush=True)
    print()
    for tokens, cells_seen in _ATTENTION_SHAPES:
        speedup = statistics.median(
            _attention_speedup(ours, tokens, cells_seen, threads) for _ in range(rounds)
        )
        print(f"Attention of {tokens} token(s) to {cells_seen:,} cells: {speedup:.1f}x stock")


def _limits(threads: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("limits.cpp"), Path(folder, "limits")
        native.run([*native.compiler(), *native.FLAGS, "-march=native", source, "-o", program])
        bandwidth, multiply_adds = map(float, native.run([program, str(threads)]).split())
    return bandwidth, multiply_adds


def _rates(kind: str, threads: int, repack: bool) -> list[float]:
    """Bytes a second for one token, and then multiply-adds a second for each batch."""
    size = matrix_bytes(kind, _ROWS)
    count = _WEIGHT_BYTES // size
    (one,) = product_seconds(kind, (1,), threads, _ROWS, count, repack)
    batches = product_seconds(kind, _BATCHES, threads, _ROWS, _PROMPT_MATRICES, repack)
    weights = _PROMPT_MATRICES * _ROWS * WIDTH
    return [count * size / one, *(weights * n / s for n, s in zip(_BATCHES, batches, strict=True))]


def _attention_speedup(ours: Kernels, tokens: int, cells: int, threads: int) -> float:
    library.activate(STOCK_KERNELS)
    stock_seconds = attention_seconds(tokens, cells, threads)
    library.activate(ours)
    return stock_seconds / attention_seconds(tokens, cells, threads)


if __name__ == "__main__":
    typer.run(main)
