"""Gives up compute threads while other processes take their cores.

ggml's threads meet at hundreds of barriers a step, so one that waits for a core stalls them all.
"""

import contextlib
import os
from pathlib import Path

_WINDOW_SECONDS = 0.25
# A thread that shares its core with one busy process waits half of the time.
_CROWDED_CORES = 0.3
_FIRST_HOLD_SECONDS, _LONGEST_HOLD_SECONDS = 0.5, 16.0


class Governor:
    """Steps down as far as cores are missing, and tries them all again after a growing while."""

    def __init__(self, ceiling: int) -> None:
        self.threads = self._ceiling = ceiling
        self._hold_seconds = _FIRST_HOLD_SECONDS
        self._retry_at = 0.0
        self._wary = False

    def observe(self, waiting_cores: float, now: float) -> None:
        """`waiting_cores` is how many compute threads have lately been waiting, on average."""
        if self.threads > 1 and waiting_cores > _CROWDED_CORES:
            if not self._wary:  # Once may be a burst that is over, such as a snapshot being saved.
                self._wary = True
                return
            self.threads = max(1, self.threads - round(2 * waiting_cores))
            self._retry_at = now + self._hold_seconds
            self._hold_seconds = min(2 * self._hold_seconds, _LONGEST_HOLD_SECONDS)
        elif self.threads == self._ceiling:
            self._wary = False
            self._hold_seconds = max(self._hold_seconds / 2, _FIRST_HOLD_SECONDS)
        elif now >= self._retry_at:
            self.threads = self._ceiling


class RunQueue:
    """Reads from Linux how long our threads have waited for a core. Elsewhere they never do."""

    def __init__(self) -> None:
        self._earlier = _read_threads()
        self._step_seconds = 0.0

    def waiting_cores(self, step_seconds: float) -> float | None:
        """Call it after each step. It has an answer once enough of them have passed."""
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
        return waited_seconds / window


def _read_threads() -> dict[str, tuple[float, float]]:
    times = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):  # It has just ended.
                ran, waited, _ = Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()
                times[thread] = int(ran) / 1e9, int(waited) / 1e9
    return times
