"""A snapshot on disk. docs/warming.md describes the format."""

import contextlib
import hashlib
import os
import struct
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from warmlane.internal.v1.warming_pb2 import LoadPieceRequest, Piece

VERSION = 1
_MAGIC = b"WLANE-KV"
_HEADER = struct.Struct("<8sIQ")  # Magic, version, the size of the whole file.
_LENGTH = struct.Struct("<I")


class DamagedError(Exception):
    pass


def layout_tag(layout: str) -> str:
    return _tag(layout.encode())


def tokens_tag(token_ids: Iterable[int]) -> str:
    return _tag(_pack(token_ids))


class UnfinishedFile:
    """A snapshot that is being written. It gets its real name only once it is whole and synced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def begin(self, token_ids: Iterable[int]) -> None:
        self._file = open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")  # noqa: SIM115
        self._file.write(bytes(_HEADER.size))
        self._write(_pack(token_ids))

    def add(self, piece: Piece) -> None:
        self._write(piece.SerializeToString())

    def commit(self, path: Path) -> None:
        assert self._file
        size_bytes = self._file.tell()
        self._file.seek(0)
        self._file.write(_HEADER.pack(_MAGIC, VERSION, size_bytes))
        self._file.flush()
        os.fsync(self._file.fileno())
        self._path.replace(path)

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # On a full disk, its last flush fails again.
                self._file.close()
        self._path.unlink(missing_ok=True)

    def _write(self, frame: bytes) -> None:
        assert self._file
        self._file.write(_LENGTH.pack(len(frame)))
        self._file.write(frame)


def read(
    path: Path, tenant: str, expected_tokens_tag: str
) -> Generator[LoadPieceRequest, None, None]:
    """Yields the file's pieces, or raises DamagedError. The engine verifies their checksums."""
    try:
        with path.open("rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size
            if file.read(_HEADER.size) != _HEADER.pack(_MAGIC, VERSION, size_bytes):
                raise DamagedError("it is truncated, or of another format")
            packed = _read_frame(file, size_bytes)
            if _tag(packed) != expected_tokens_tag:
                raise DamagedError("it holds other tokens than its name says")
            token_ids, end = [token for (token,) in struct.iter_unpack("<i", packed)], 0
            while end < len(token_ids):
                piece = Piece.FromString(_read_frame(file, size_bytes))
                if not end == piece.start < piece.end:
                    raise DamagedError("its pieces are out of order")
                end = piece.end
                yield LoadPieceRequest(tenant=tenant, token_ids=token_ids, piece=piece)
    except OSError as error:
        raise DamagedError(error.strerror) from error
    except (DecodeError, struct.error):
        raise DamagedError("a piece cannot be read") from None


def _read_frame(file: BinaryIO, size_bytes: int) -> bytes:
    (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
    if length > size_bytes - file.tell():
        raise DamagedError("a piece is longer than the file")
    return file.read(length)


def _pack(token_ids: Iterable[int]) -> bytes:
    return b"".join(token.to_bytes(4, "little") for token in token_ids)


def _tag(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
