"""Moves a prefix's KV state out of the cache and into it, a piece at a time."""

import hashlib
import struct
import time
from typing import Protocol

from warmlane.internal.v1.warming_pb2 import Piece
from warmlane_engine.scheduling.plan import Plan, Purpose, Sequence
from warmlane_engine.scheduling.scheduler import Scheduler

_PIECE_BYTES = 4 * 2**20


class NotCached(Exception):
    """The prefix has left the cache."""


class UnfitPiece(Exception):
    """It is damaged, out of order or of another layout."""


class NoRoom(Exception):
    """Its cells would have to come from hotter prefixes."""


class StateBackend(Protocol):
    def run(self, plan: Plan) -> object: ...
    def save_cells(self, slot: int, start: int, end: int) -> bytes: ...
    def load_cells(self, state: bytes, slot: int, start: int) -> bool: ...


class Snapshots:
    """`save` and `load` belong on the step loop's thread. Checksums can be left to another."""

    def __init__(
        self, scheduler: Scheduler, backend: StateBackend, layout: str, cell_bytes: int
    ) -> None:
        self.layout = layout
        self._scheduler = scheduler
        self._backend = backend
        self._piece_tokens = max(1, _PIECE_BYTES // cell_bytes)

    def checksum(self, tenant: str, tokens: list[int], piece: Piece) -> bytes:
        head = tokens[: piece.end]
        digest = hashlib.sha256(f"{self.layout}\n{tenant}\n".encode())
        digest.update(struct.pack(f"<2i{len(head)}i", piece.start, piece.end, *head))
        digest.update(piece.state)
        return digest.digest()

    def save(self, tenant: str, tokens: list[int], start: int) -> Piece:
        slot = self._scheduler.cache.holder(tenant, tokens)
        if slot is None or not 0 <= start < len(tokens):
            raise NotCached
        end = min(start + self._piece_tokens, len(tokens))
        return Piece(start=start, end=end, state=self._backend.save_cells(slot, start, end))

    def load(self, tenant: str, tokens: list[int], piece: Piece) -> None:
        """For a piece whose checksum is right. What the cache has already takes no new cells."""
        cache, now = self._scheduler.cache, time.monotonic()
        if cache.holder(tenant, tokens[: piece.end]) is not None:
            return
        if piece.start and cache.holder(tenant, tokens[: piece.start]) is None:
            raise UnfitPiece
        # One token more, since the cache never counts on a sequence's last.
        sequence = Sequence([*tokens[: piece.end], -1], tenant, purpose=Purpose.WARM_UP)
        cells = piece.end - piece.start
        needed = cache.cells_to_pin(sequence) + cells
        if needed > self._scheduler.free_cells or not cache.has_cold_room(sequence, now):
            raise NoRoom
        cache.open(sequence, now)
        try:
            assert sequence.slot is not None
            if sequence.computed < piece.start:  # Its slot came from what it builds on.
                raise NoRoom
            cache.make_room(cells, now, spare_hot=True)
            self._backend.run(Plan(cache.take_edits()))
            if not self._backend.load_cells(piece.state, sequence.slot, sequence.computed):
                raise UnfitPiece
            cache.extend(sequence, piece.end - sequence.computed, now)
        finally:
            cache.close(sequence)
