"""A sort key that groups requests with a common prefix, without storing their text."""

import json
import zlib
from collections.abc import Iterator
from typing import Any

_SHORTEST_BLOCK_BYTES = 32
# A block is an eighth of the text before it, so that the key of 1 MiB has under 200 bytes.
_BLOCK_DIVISOR = 8


def prefix_key(content: bytes | None) -> bytes:
    """Joins a running checksum for each block, so the keys of texts share a prefix if they do.

    A line that is not JSON comes first, so that its error is seen at once.
    """
    key, checksum, read_bytes = bytearray(), 0, 0
    try:
        for text in _texts(json.loads((content or b"").decode())):
            data, start = str(text).encode(errors="replace"), 0
            while start < len(data):
                size = (read_bytes + start) // _BLOCK_DIVISOR + _SHORTEST_BLOCK_BYTES
                checksum = zlib.crc32(data[start : start + size], checksum)
                key += (checksum & 0xFFFF).to_bytes(2)
                start += size
            read_bytes += len(data)
    # Checking each field here would make a large job several times slower to start.
    except (ValueError, TypeError, AttributeError, RecursionError):
        return b""
    return bytes(key)


def _texts(fields: Any) -> Iterator[object]:
    """Yields the fields that decide what the prefix cache can share, most significant first."""
    fields = fields.get("body") or fields  # OpenAI's lines have the same names there.
    yield f"{fields.get('model') or ''}\n"
    yield fields.get("tools") or ""
    yield fields.get("prompt") or ""
    for message in fields.get("messages") or ():
        yield f"{message.get('role')}\n{message.get('content')}"
