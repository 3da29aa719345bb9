"""Which sizes of pass the kernels compute efficiently. It is all that scheduling knows of them."""

from typing import NamedTuple


class Profile(NamedTuple):
    row_tokens: int = 1
    """Products take this many tokens at once. Any that are left over cost more."""

    free_tokens: int = 1
    """A pass of this many tokens costs no more than one of fewer, since it waits for memory."""

    tile_tokens: int = 1
    """From this many tokens of one sequence up, attention costs less for each cell."""

    whole_tiles: bool = False
    """Attention fills its tiles with any of a pass's tokens, and each tile reads the cells of all.

    That is much faster for prompts on one prefix, and much slower for unrelated sequences. If a
    pass's chunks are all of one length, attention still takes each by itself.
    """

    @property
    def prompt_multiple(self) -> int:
        return self.tile_tokens if self.whole_tiles else self.row_tokens

    def fills_rows(self, pass_tokens: int) -> bool:
        return pass_tokens % self.row_tokens == 0

    def trim(self, chunk_tokens: int, other_tokens: int) -> int:
        """The longest efficient chunk up to that length, in a pass that has `other_tokens` too."""
        if self.whole_tiles and chunk_tokens >= self.tile_tokens:
            return chunk_tokens - chunk_tokens % self.tile_tokens
        left_over = (other_tokens + chunk_tokens) % self.row_tokens
        return chunk_tokens - left_over if chunk_tokens > left_over else chunk_tokens

    def attended_tokens(self, tokens: int) -> int:
        """How many tokens tiled attention computes, with the padding of its last tile."""
        return round_up(tokens, self.tile_tokens) if self.whole_tiles else tokens


def round_up(count: float, multiple: int) -> int:
    return int(-(-count // multiple)) * multiple
