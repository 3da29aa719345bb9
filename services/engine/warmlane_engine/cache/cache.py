"""The interface through which the scheduler and the warming service use a prefix cache."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from warmlane_engine.data.origins import Origin
from warmlane_engine.data.plan import Edit
from warmlane_engine.data.sequence import CacheKey, Sequence

MIN_HOT_TOKENS = 32


class Prefix(NamedTuple):
    key: CacheKey
    tokens: list[int]
    origins: list[Origin]
    heat: float
    checkpoints: tuple[int, ...] | None = None  # If only these lengths of it can be saved.

    def savable_tokens(self, at_most: int) -> int:
        if self.checkpoints is None:
            return at_most
        return max((end for end in self.checkpoints if end <= at_most), default=0)


class NoRoom(Exception):
    """The cells would have to come from running sequences or from hot prefixes."""


class PrefixCache(Protocol):
    """Assigns every slot and KV cell. It only keeps the books: the backend makes its edits."""

    cells: int  # All that are occupied.
    pinned_cells: int  # Those that running sequences hold, and that cannot be evicted.

    def take_edits(self) -> list[Edit]:
        """The edits since the last time. The backend must make them before it computes."""

    def cells_to_pin(self, sequence: Sequence) -> int:
        """How many more cells would be pinned if all of a waiting sequence were computed."""

    def cells_held(self, sequences: Iterable[Sequence]) -> int:
        """The cells that running sequences hold. A cell that several of them share counts once."""

    def has_cold_room(self, sequence: Sequence, now: float) -> bool:
        """Whether a waiting sequence fits without evicting a hot prefix."""

    def open(self, sequence: Sequence, now: float) -> None:
        """Gives a waiting sequence a slot, and skips its cached prefix as `catch_up` does.

        It may set `stops` of this and other running sequences. No chunk may cross one.
        """

    def catch_up(self, sequence: Sequence, now: float) -> None:
        """Moves `computed` past all that is cached under its key, but never past `skippable`."""

    def make_room(self, cells: int, now: float, spare_hot: bool) -> None:
        """Evicts until that many cells are free. Never ask for more than are unpinned."""

    def extend(self, sequence: Sequence, start: int, written: int, now: float) -> None:
        """A step wrote `written` cells from `start` on. Keeps those below `sequence.computed`."""

    def close(self, sequence: Sequence) -> None:
        """Takes back its slot, and resets `computed`. Its cells stay unless it is `uncached`."""

    def forget(self, tenant: str) -> None:
        """Drops the prefixes under all its keys. First mark its sequences as `uncached`."""

    def refresh_if_warm(self, shadow: Sequence, now: float) -> bool:
        """If a shadow would add only a short question, counts it as a hit and returns True."""

    def hot_prefixes(self, now: float) -> list[Prefix]:
        """The prefixes from which several different requests have branched, hottest first."""

    def holder(self, key: CacheKey, tokens: list[int]) -> int | None:
        """A slot from which all of `tokens` can be saved, once the edits have been made."""

    def restored_tokens(self, key: CacheKey, tokens: list[int]) -> int:
        """How far a snapshot of `tokens` needs no loading."""

    def restore(
        self, key: CacheKey, tokens: list[int], piece: range, free_cells: int, now: float
    ) -> AbstractContextManager[tuple[int, int]]:
        """Makes room to load a piece of the snapshot of `tokens` within `free_cells`.

        Raises NoRoom, or yields a slot and its length, which is within the piece. The block must
        make the edits, and fill the slot up to the piece's end.
        """
