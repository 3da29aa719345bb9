"""Turns a body's bytes into JSON values and back, within bounds."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

import pydantic_core

from warmlane_common import files
from warmlane_common.config.units import format_bytes
from warmlane_common.dialects.errors import HttpError, too_large
from warmlane_common.requests import MAX_JSON_VALUES, has_too_many_values

# JSON's escapes can triple the size of the router's largest request.
MAX_BODY_BYTES = 4 * 2**20
PIECE_BYTES = 2**18
COMPRESSIONS = "gzip", "deflate", "br", "zstd"


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise too_large(f"the body is over {format_bytes(MAX_BODY_BYTES)}.")


def broken_body() -> HttpError:
    message = "the body does not match its Content-Encoding (gzip or deflate) or Transfer-Encoding."
    return HttpError(HTTPStatus.BAD_REQUEST, "BROKEN_BODY", message)


def inflate(body: bytes, compression: str) -> bytes:
    try:
        if compression == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
        else:  # Some clients leave out zlib's header, whose first byte always ends in 8.
            window = zlib.MAX_WBITS if body and body[0] % 16 == 8 else -zlib.MAX_WBITS
            body = zlib.decompressobj(window).decompress(body, MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise broken_body() from None
    check_size(len(body))
    return body


def decode(body: bytes) -> Any:
    try:
        if has_too_many_values(text := files.decode(body)):
            raise too_large(f"the body has over {MAX_JSON_VALUES:,} JSON values.")
        # Unlike json.loads, this refuses lone surrogates, and nesting too deep for our validators.
        # Its cache would keep callers' strings alive, and with them the memory around them.
        return pydantic_core.from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        message = f"the body is not valid JSON in UTF-8: {error}."
        raise HttpError(HTTPStatus.BAD_REQUEST, "INVALID_JSON", message) from None


def encode(build: Callable[[], object]) -> Iterator[bytes]:
    """Yields the JSON of `build()`. Every piece but the last has PIECE_BYTES or more.

    The value, or one of its members, may be an iterator. That becomes an array, an item at a time,
    so a response of any size takes only the memory of one piece.
    """
    piece = bytearray()
    for part in _parts(build()):
        piece += part
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _parts(value: object) -> Iterator[bytes]:
    if isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," * bool(index) + _to_json(item)
        yield b"]"
    elif isinstance(value, dict):
        yield b"{"
        for index, (name, member) in enumerate(value.items()):
            yield b"," * bool(index) + _to_json(name) + b":"
            yield from _parts(member) if isinstance(member, Iterator) else [_to_json(member)]
        yield b"}"
    else:
        yield _to_json(value)


def _to_json(value: object) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null")
