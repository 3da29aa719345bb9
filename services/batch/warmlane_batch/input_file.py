"""The file of requests, read a line at a time."""

import codecs
import contextlib
import hashlib
import itertools
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from warmlane_common.errors import UserError
from warmlane_common.files import Line, os_errors, stream_lines

MAX_LINE_BYTES = 4 * 2**20  # Room for the router's largest request, with JSON's escapes.
_END_BYTES = 4096  # How much of each end of a file is searched for an array's brackets.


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
            start = file.read(_END_BYTES)
            file.seek(max(0, file.seek(0, os.SEEK_END) - _END_BYTES))
            end = file.read()
        if b"\0" in start[:4]:  # JSON begins with ASCII, which has a NUL in UTF-16.
            raise UserError(f"{path} is UTF-16, or not text at all. Save it as UTF-8.")
        source = InputFile(path, file)
        if _is_one_array(source, start, end):
            raise UserError(
                f"{path} is one JSON array, but a job takes one object on each line. "
                f"Convert it: jq -c '.[]' {shlex.quote(str(path))} > lines.jsonl"
            )
        yield source


def _is_one_array(source: InputFile, start: bytes, end: bytes) -> bool:
    """Looks only at its ends, since the array may be larger than memory."""
    opens = start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    if not (opens and end.rstrip().endswith(b"]")):
        return False
    first, *others = itertools.islice(source, 2)
    # An array that closes on the first of several lines is only a bad line.
    return not (others and (first.content or b"").endswith(b"]"))
