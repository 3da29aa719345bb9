"""Finds a child of `up` that is frozen."""

import asyncio

import psutil

from warmlane_cli.children import Child
from warmlane_common.lifecycle import PING

_CHECK_SECONDS = 1.0
_SILENT_CHECKS = 10


async def until_frozen(child: Child) -> None:
    """Returns once it has neither answered a ping nor computed, for many checks in a row.

    One that waits for a disk still answers, and one that is too busy to answer computes. It counts
    checks and not time, so that a machine that slept, with `up` on it, does not seem frozen.
    """
    signs, silent_checks = None, 0
    while silent_checks < _SILENT_CHECKS:
        child.send(PING)
        await asyncio.sleep(_CHECK_SECONDS)
        earlier, signs = signs, (child.answered_pings, _cpu_seconds(child.process.pid))
        silent_checks = silent_checks + 1 if signs == earlier else 0


def _cpu_seconds(pid: int) -> float:
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return 0
    return times.user + times.system
