"""Reads files as people really save them."""

import codecs
from pathlib import Path

from warmlane_common.errors import UserError
from warmlane_common.units import format_bytes


def read_text(path: Path, limit_bytes: int = 2**20) -> str:
    """Returns the text of a UTF-8 or UTF-16 file, without its BOM and with Unix line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    if len(data) > limit_bytes:
        raise UserError(f"{path} is larger than the limit of {format_bytes(limit_bytes)}.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
