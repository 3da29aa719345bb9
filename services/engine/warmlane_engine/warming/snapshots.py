"""Moves a prefix's KV state out of the cache and into it, a piece at a time."""

import hashlib
import struct
import time

from warmlane.internal.v1.warming_pb2 import Piece
from warmlane_engine.backend.context import Context
from warmlane_engine.data.plan import Plan
from warmlane_engine.data.sequence import CacheKey
from warmlane_engine.limits import Shape
from warmlane_engine.scheduling.scheduler import Scheduler

_PIECE_BYTES = 4 * 2**20
_TOKEN_BYTES = 64  # Generously, for a token's id and its cells' positions.


class NotCached(Exception):
    """The prefix has left the cache."""


class UnfitPiece(Exception):
    """The piece is damaged, out of order or of another layout."""


class Snapshots:
    """`save` and `load` must run on the step loop's thread. `checksum` may run on any."""

    def __init__(self, scheduler: Scheduler, backend: Context, layout: str, shape: Shape) -> None:
        self.layout = layout
        self._scheduler = scheduler
        self._backend = backend
        self._shape = shape
        self._piece_tokens = max(1, _PIECE_BYTES // max(1, shape.cell_bytes))

    def most_bytes(self, tokens: int) -> int:
        """A bound on a snapshot's size, or 0 if all pieces are alike, so that the first tells."""
        shape = self._shape
        if shape.partial_hits:
            return 0
        return tokens * (shape.cell_bytes + _TOKEN_BYTES) + shape.state_bytes

    def checksum(self, key: CacheKey, tokens: list[int], piece: Piece) -> bytes:
        head = tokens[: piece.end]
        digest = hashlib.sha256(f"{key.adapter}{self.layout}\n{key.tenant}\n".encode())
        digest.update(struct.pack(f"<2i{len(head)}i", piece.start, piece.end, *head))
        digest.update(piece.state)
        return digest.digest()

    def save(self, key: CacheKey, tokens: list[int], start: int) -> Piece:
        slot = self._scheduler.cache.holder(key, tokens)
        if slot is None or not 0 <= start < len(tokens):
            raise NotCached
        end = min(start + self._piece_tokens, len(tokens))
        self._backend.run(Plan(self._scheduler.cache.take_edits()))
        state = self._backend.save_cells(slot, start, end, is_last=end == len(tokens))
        return Piece(start=start, end=end, state=state)

    def load(self, key: CacheKey, tokens: list[int], piece: Piece) -> None:
        """Check the piece's checksum first. Tokens that are cached already take no new cells."""
        cache, now = self._scheduler.cache, time.monotonic()
        if (restored := cache.restored_tokens(key, tokens)) >= piece.end:
            return
        if restored < piece.start or piece.end > len(tokens):
            raise UnfitPiece
        span, free_cells = range(piece.start, piece.end), self._scheduler.free_cells
        with cache.restore(key, tokens, span, free_cells, now) as (slot, start):
            self._backend.run(Plan(cache.take_edits()))
            if not self._backend.load_cells(piece.state, slot, start):
                raise UnfitPiece
