"""Chooses the kernels that an engine runs on. docs/kernels.md has the rules."""

import os
from pathlib import Path

import structlog

from warmlane_common.errors import UserError
from warmlane_engine.backend.kernels import library
from warmlane_engine.backend.kernels.library import STOCK, STOCK_KERNELS, Kernels, Unavailable

VARIABLE = "WARMLANE_KERNELS"
# We measured these as faster than stock kernels. Other sets are timed at start.
_TIMED_SETS = "avx2", "avx512", "avx512-vnni"

log = structlog.get_logger()


def use_best_kernels(threads: int, cache_home: Path) -> Kernels:
    """Call it before a model loads, and on the thread that will compute."""
    forced = os.environ.get(VARIABLE, "").strip().lower()
    kernels = _forced(forced) if forced else _best(threads, cache_home)
    library.activate(kernels, threads)
    return kernels


def _forced(name: str) -> Kernels:
    if name == STOCK:
        return STOCK_KERNELS
    try:
        choices = [*library.instruction_sets(), STOCK]
    except Unavailable as reason:
        raise UserError(f'{VARIABLE} is "{name}", but {reason}.') from reason
    if name not in choices:
        raise UserError(f'{VARIABLE} is "{name}", but this CPU can run only {", ".join(choices)}.')
    return Kernels(name)


def _best(threads: int, cache_home: Path) -> Kernels:
    try:
        name = library.instruction_sets()[0]
    except Unavailable as reason:
        log.warning("running on stock kernels", reason=str(reason))
        return STOCK_KERNELS
    if name in _TIMED_SETS:
        return Kernels(name)
    from warmlane_engine.backend.kernels import race  # Its imports are slow.

    return race.winners(name, threads, cache_home / "kernels")
