"""Tells the engines that share our cores whether we have live work, through a file lock."""

import fcntl
from typing import BinaryIO


class CoreLock:
    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._busy = False

    def use(self, path: str) -> None:
        """Switches to this lock file. An empty path means that no engine shares our cores."""
        if self._file:
            self._file.close()
        self._file, self._busy = open(path, "ab") if path else None, False  # noqa: SIM115

    def all_idle(self, busy: bool) -> bool:
        """Publishes our own state, and returns whether nobody on these cores has live work."""
        if not self._file:
            return not busy
        if busy:
            if not self._busy:
                fcntl.flock(self._file, fcntl.LOCK_SH)
            self._busy = True
            return False
        self._busy = False
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
        return True
