"""The file of requests, read a line at a time."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from warmlane_common.errors import UserError
from warmlane_common.files import Line, os_errors, stream_lines

MAX_LINE_BYTES = 4 * 2**20  # Room for the router's largest request, with JSON's escapes.


def digest_of(line: Line) -> str:
    return hashlib.sha256(line.content or b"").hexdigest()[:16]


class InputFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file

    def __iter__(self) -> Iterator[Line]:
        return self._lines_from(0)

    def read_again(self, number: int, offset: int, digest: str) -> Line:
        line = next(self._lines_from(offset), None)
        if not line or line.offset != offset or digest_of(line) != digest:
            raise UserError(f"{self.path} changed while the job ran, at line {number} or above.")
        return line._replace(number=number)

    def _lines_from(self, offset: int) -> Iterator[Line]:
        with os_errors(f"read {self.path}"):
            self._file.seek(offset)
            yield from stream_lines(self._file, MAX_LINE_BYTES)


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    with contextlib.ExitStack() as scope:
        with os_errors(f"read {path}"):
            if str(path) == "-" or (path.exists() and not path.is_file()):
                raise UserError(f"{path} is not a regular file. A job reads its input twice.")
            file = scope.enter_context(path.open("rb"))
            start = file.read(4)
        if b"\0" in start:  # JSON begins with an ASCII character, which has a NUL in UTF-16.
            raise UserError(f"{path} is UTF-16, or not text at all. Save it as UTF-8.")
        yield InputFile(path, file)
