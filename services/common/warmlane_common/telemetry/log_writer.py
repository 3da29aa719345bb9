"""Writes log lines to stderr, and drops them if whoever reads it falls too far behind."""

import contextlib
import os
import queue
import stat
import threading
from collections.abc import Callable

_STDERR = 2
_MOST_LINES = 8192
_EXIT_SECONDS = 1.0


class LogWriter:
    """A pipe, socket or terminal is written by a thread. A file has no reader to wait for."""

    dropped_lines = 0  # In this process.

    def __init__(self, report_gap: Callable[[int], object]) -> None:
        """`report_gap` is told how many lines were dropped, once there is room to log that."""
        self._report_gap = report_gap
        self._lines: queue.Queue[str | None] = queue.Queue()
        self._thread = threading.Thread(target=self._write_all, name="logs", daemon=True)
        self._is_file = stat.S_ISREG(os.fstat(_STDERR).st_mode)
        if not self._is_file:
            self._thread.start()

    def write(self, line: str) -> None:
        if self._is_file:
            _write(line)
        elif self._lines.qsize() < _MOST_LINES:
            self._lines.put(line)
        else:
            LogWriter.dropped_lines += 1

    def flush(self) -> None:
        """Loggers call this after each line. It must not wait."""

    def _write_all(self) -> None:
        reported = 0
        while (line := self._lines.get()) is not None:
            if _write(line) and (gap := self.dropped_lines - reported) and self._lines.empty():
                reported += gap
                self._report_gap(gap)

    def finish(self) -> None:
        """Waits a little for the lines that are left."""
        if self._thread.is_alive():
            self._lines.put(None)
            self._thread.join(_EXIT_SECONDS)


def _write(line: str) -> bool:
    data = line.encode(errors="backslashreplace")
    with contextlib.suppress(OSError):  # A full disk must not fail a request.
        while data:
            data = data[os.write(_STDERR, data) :]
    LogWriter.dropped_lines += bool(data)
    return not data
