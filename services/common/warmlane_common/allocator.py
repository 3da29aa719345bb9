"""Gives freed memory back to the system. By itself, glibc keeps most of what a burst took."""

import ctypes
import gc
import platform
import threading
import time

_M_ARENA_MAX = -8
_TRIM_SECONDS = 10.0  # Every 2 seconds, it cost a busy engine 1% of its throughput.


def return_freed_memory() -> None:
    """Call it once, before other threads start."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, 1)  # Trimming does not reach the ends of other threads' arenas.

    def trim() -> None:
        while True:
            time.sleep(_TRIM_SECONDS)
            if gc.isenabled():  # It empties Python's free lists, which pin whole arenas.
                gc.collect()
            libc.malloc_trim(0)

    threading.Thread(target=trim, name="trim", daemon=True).start()
