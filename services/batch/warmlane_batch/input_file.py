"""The file of requests, read a line at a time."""

import codecs
import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from warmlane_common.errors import UserError

MAX_LINE_BYTES = 4 * 2**20  # A request's 1 MiB, with room for JSON's escapes.


class Line(NamedTuple):
    number: int
    offset: int
    content: bytes | None  # None if it is over the limit.

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content or b"").hexdigest()[:16]


class InputFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file

    def __iter__(self) -> Iterator[Line]:
        """Blank lines are counted, and left out."""
        offset = 0
        for number in itertools.count(1):
            content, size = self._read(offset)
            if not size:
                return
            if content != b"":
                yield Line(number, offset, content)
            offset += size

    def read_again(self, number: int, offset: int, digest: str) -> Line:
        line = Line(number, offset, self._read(offset)[0])
        if line.digest != digest or line.content == b"":
            raise UserError(f"{self.path} changed while the job ran, at line {number} or above.")
        return line

    def _read(self, offset: int) -> tuple[bytes | None, int]:
        """A line's content, and the bytes that it takes in the file."""
        try:
            self._file.seek(offset)
            data = self._file.readline(MAX_LINE_BYTES + 1)
            if len(data) <= MAX_LINE_BYTES:
                return without_padding(data), len(data)
            while data and not data.endswith(b"\n"):
                data = self._file.readline(MAX_LINE_BYTES)
            return None, self._file.tell() - offset
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}.") from error


def without_padding(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()  # Files that were joined each bring a BOM.


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    with contextlib.ExitStack() as scope:
        try:
            if str(path) == "-" or (path.exists() and not path.is_file()):
                raise UserError(f"{path} is not a regular file. A job reads its input twice.")
            file = scope.enter_context(path.open("rb"))
            start = file.read(4)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}.") from error
        if b"\0" in start or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UserError(f"{path} is UTF-16, or not text at all. Save it as UTF-8.")
        yield InputFile(path, file)
