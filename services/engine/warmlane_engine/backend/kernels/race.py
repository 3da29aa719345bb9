"""Times our kernels against the stock ones, once for each kind of CPU, and keeps the faster."""

import contextlib
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import pydantic
import structlog
from filelock import FileLock

from warmlane_engine.backend.kernels import library
from warmlane_engine.backend.kernels.library import STOCK_KERNELS, WEIGHT_TYPES, Kernels, activate
from warmlane_engine.backend.kernels.timing import attention_seconds, product_seconds

log = structlog.get_logger()

_BATCHES = 1, 16, 64  # One stream, many streams, and a prompt.
_ROWS_PER_THREAD = 1024
_CELLS = 1024
_ROUNDS = 3
_TIE = 0.9


class _Record(pydantic.BaseModel):
    format_version: Literal[1] = 1
    weight_types: tuple[str, ...]
    attention: bool


def winners(name: str, threads: int, cache_folder: Path) -> Kernels:
    """Returns the operations at which set `name` beats stock. The result is cached if possible."""
    path = cache_folder / f"{library.fingerprint(Kernels(name))}.json"
    with contextlib.ExitStack() as held:
        # Engines that start together take turns, or each would disturb the other's timings.
        with contextlib.suppress(OSError):
            held.enter_context(FileLock(cache_folder / ".lock"))
        try:
            record = _Record.model_validate_json(path.read_bytes())
        except (OSError, pydantic.ValidationError):
            record = _race(name, threads)
            with contextlib.suppress(OSError):
                path.write_text(record.model_dump_json())
    if not (record.weight_types or record.attention):
        return STOCK_KERNELS
    return Kernels(name, record.weight_types, record.attention)


def _race(name: str, threads: int) -> _Record:
    def speedup(measure: Callable[[], list[float]]) -> float:
        """The mean speed-up over the batch sizes, or the lowest one if that is a clear loss."""
        rounds = []
        for _ in range(_ROUNDS):
            activate(STOCK_KERNELS)
            stock = measure()
            activate(Kernels(name), threads)
            rounds.append([theirs / ours for theirs, ours in zip(stock, measure(), strict=True)])
        ratios = [statistics.median(size) for size in zip(*rounds, strict=True)]
        return round(min(ratios) if min(ratios) < _TIE else statistics.geometric_mean(ratios), 2)

    rows = _ROWS_PER_THREAD * min(threads, 16)
    products = {
        kind: speedup(functools.partial(product_seconds, kind, _BATCHES, threads, rows))
        for kind in WEIGHT_TYPES
    }
    attention = speedup(lambda: [attention_seconds(n, _CELLS, threads) for n in _BATCHES])
    log.info("kernels timed", kernels=name, speedups={**products, "attention": attention})
    faster = tuple(kind for kind, ratio in products.items() if ratio >= 1)
    return _Record(weight_types=faster, attention=attention >= 1)
