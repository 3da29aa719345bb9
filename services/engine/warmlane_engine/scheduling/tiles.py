"""Gathers prompts on one long prefix into a whole tile, where attention reads that prefix once."""

import itertools

from warmlane_engine.data.origins import common_length
from warmlane_engine.data.plan import Pass
from warmlane_engine.data.sequence import Sequence
from warmlane_engine.scheduling.costs import CostModel

_LEAST_GAIN = 1.15


def gather_tile(line: list[Sequence], costs: CostModel) -> Pass:
    """A tile of the first prompt and those that share most of its cells, or [] if none pays."""
    if not costs.profile.whole_tiles:
        return []
    tile: Pass = []
    room = costs.profile.tile_tokens
    for sequence in itertools.takewhile(lambda sequence: not sequence.unscored, line):
        shared = _shared_cells(line[0], sequence) if tile else 0
        if not tile or 2 * shared > sequence.computed:
            chunk = sequence.next_chunk(min(sequence.readable, room))
            tile.append(chunk._replace(shared_cells=shared))
            if not (room := room - len(chunk.tokens)):
                untiled = sum(len(c.tokens) * costs.token_seconds(c.start) for c in tile)
                tiled = costs.pass_seconds(tile) - costs.seconds.forward_pass
                return tile if untiled > _LEAST_GAIN * tiled else []
    return []


def _shared_cells(a: Sequence, b: Sequence) -> int:
    most = min(a.computed, b.computed, max(a.cached_tokens, b.cached_tokens))
    return common_length(a.tokens[:most], b.tokens[:most])
