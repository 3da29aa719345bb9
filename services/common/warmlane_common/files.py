"""Turns bytes into text, and reads JSON Lines. No message here quotes a file's content."""

import contextlib
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from warmlane_common.errors import UserError, quote


class Line(NamedTuple):
    number: int
    offset: int  # In bytes.
    content: bytes | None  # None if the line is over the limit.


@contextlib.contextmanager
def os_errors(action: str) -> Iterator[None]:
    """Turns an OSError into a UserError. `action` completes "cannot ...", as in "read a.toml"."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {action}: {error.strerror}.") from error


def decode(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32 as `json.loads` does, which drops a BOM."""
    return data.decode(json.detect_encoding(data))


def read_text(path: Path, limit_bytes: int = 2**20) -> str:
    """Returns a file's text, with Unix line ends."""
    with os_errors(f"read {path}"), path.open("rb") as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise UserError(f"{path} is larger than the limit of {limit_bytes / 2**20:g} MiB.")
    try:
        return decode(data).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from error


def read_lines(path: Path, limit_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Like `stream_lines`, for a file that fits in memory. It may be UTF-16, or a pipe."""
    data = read_text(path, limit_bytes).encode()
    return ((n, content) for n, _, content in stream_lines(io.BytesIO(data), len(data)) if content)


def stream_lines(file: BinaryIO, line_limit_bytes: int) -> Iterator[Line]:
    """Yields the lines of a UTF-8 file from its position on. Blank ones are counted and skipped.

    Each line loses its surrounding white space and its BOM, since joined files have several.
    """
    offset = file.tell()
    for number in itertools.count(1):
        if not (data := file.readline(line_limit_bytes + 1)):
            return
        if len(data) > line_limit_bytes:
            while data and not data.endswith(b"\n"):
                data = file.readline(line_limit_bytes)
            yield Line(number, offset, None)
        elif text := data.decode("utf-8-sig", "surrogateescape").strip():
            yield Line(number, offset, text.encode(errors="surrogateescape"))
        offset = file.tell()


def parse_object(line: bytes) -> dict[str, Any]:
    """Drops null fields, which an exported table has wherever a column is empty."""
    try:
        fields = json.loads(line.decode(), object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise UserError(f"byte {error.start + 1:,} is not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UserError(f"not JSON ({cause}). Write one whole object on each line.") from None
    except (RecursionError, ValueError):
        raise UserError("it is nested too deeply, or has too long a number.") from None
    if not isinstance(fields, dict):
        raise UserError('it should be one object, such as {"prompt": "..."}.')
    return {name: value for name, value in fields.items() if value is not None}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise UserError(f"{quote(name, 40)} appears twice.")
        fields[name] = value
    return fields
