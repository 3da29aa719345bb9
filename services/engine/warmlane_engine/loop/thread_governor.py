"""Gives up compute threads while other processes take their cores.

ggml's threads meet at hundreds of barriers a step, so one that waits for a core stalls them all.
"""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

_WINDOW_SECONDS = 0.25
# A thread that shares its core with one busy process waits half of the time.
_CROWDED_CORES = 0.3
_BURST_CORES = 0.75
_FREE_CORES = 0.5
_FIRST_HOLD_SECONDS, _LONGEST_HOLD_SECONDS = 0.5, 16.0


class Cores(NamedTuple):
    """Recent averages."""

    waiting: float  # Our compute threads that had no core.
    idle: float  # The cores that we may use and that nobody did.


class ThreadGovernor:
    """Gives up as many threads as lack a core, and tries them all again once a core is idle.

    A try that fails costs up to a second, so each waits longer than the last.
    """

    def __init__(self, ceiling: int, floor: int = 1) -> None:
        self._floor = floor
        self._ceiling = ceiling
        self.start_over()

    def start_over(self) -> None:
        self.threads = self._ceiling
        self._hold_seconds = _FIRST_HOLD_SECONDS
        self._retry_at = 0.0
        self._wary = False

    def observe(self, cores: Cores, now: float) -> None:
        if self.threads > self._floor and cores.waiting > _CROWDED_CORES:
            # One short wait may be a passing burst, such as a snapshot being saved.
            if not self._wary and cores.waiting < _BURST_CORES:
                self._wary = True
                return
            self.threads = max(self._floor, self.threads - round(2 * cores.waiting))
            self._retry_at = now + self._hold_seconds
            self._hold_seconds = min(2 * self._hold_seconds, _LONGEST_HOLD_SECONDS)
        elif self.threads == self._ceiling:
            self._wary = False
            self._hold_seconds = max(self._hold_seconds / 2, _FIRST_HOLD_SECONDS)
        elif now >= self._retry_at and cores.idle > _FREE_CORES:
            self.threads = self._ceiling


class RunQueue:
    """Reads from Linux how long our threads have waited for a core. Elsewhere it reads 0."""

    def __init__(self) -> None:
        self._earlier = _read_threads()
        self._idle_seconds, self._read_at = _read_idle_seconds(), time.monotonic()
        self._step_seconds = 0.0

    def cores(self, step_seconds: float) -> Cores | None:
        """Takes each step's time. Returns None until the steps add up to a whole window."""
        self._step_seconds += step_seconds
        if self._step_seconds < _WINDOW_SECONDS:
            return None
        window, self._step_seconds = self._step_seconds, 0
        earlier, self._earlier = self._earlier, _read_threads()
        waited_seconds = 0.0
        for thread, (ran, waited) in self._earlier.items():
            ran_before, waited_before = earlier.get(thread, (0, 0))
            if ran - ran_before > window / 8:  # Only compute threads run that much.
                waited_seconds += waited - waited_before
        idle_seconds, now = _read_idle_seconds(), time.monotonic()
        idle_cores = (idle_seconds - self._idle_seconds) / (now - self._read_at)
        self._idle_seconds, self._read_at = idle_seconds, now
        return Cores(waited_seconds / window, idle_cores)


def _read_idle_seconds() -> float:
    if sys.platform != "linux":
        return 0.0
    ours, times = os.sched_getaffinity(0), psutil.cpu_times(percpu=True)
    # A container may be shown only its own CPUs, numbered afresh.
    return sum(t.idle for cpu, t in enumerate(times) if cpu in ours or len(times) == len(ours))


def _read_threads() -> dict[str, tuple[float, float]]:
    times = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):  # It has just ended.
                ran, waited, _ = Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()
                times[thread] = int(ran) / 1e9, int(waited) / 1e9
    return times
