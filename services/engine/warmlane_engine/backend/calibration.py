"""Measures what forward passes cost on this machine, with this model and these kernels."""

from collections.abc import Callable

from warmlane_engine.scheduling.costs import CostModel, Terms
from warmlane_engine.scheduling.profile import Profile

# Attention is not timed, since that takes a long prompt. These are the kernels' own thresholds.
STOCK_ATTENTION = Profile(tile_tokens=64, whole_tiles=True)
OWN_ATTENTION = Profile(tile_tokens=8)

_FEW, _MANY = 4, 32
_CHECKED_TOKENS, _MOST_OVERESTIMATE = 8, 1.25


def still_holds(costs: CostModel, time_pass: Callable[[int], float], max_tokens: int) -> bool:
    """False if passes are much quicker now, as when `costs` were measured on a busy machine."""
    tokens = min(_CHECKED_TOKENS, max_tokens)
    expected_seconds = costs.seconds.forward_pass + tokens * costs.seconds.token
    return expected_seconds < _MOST_OVERESTIMATE * min(time_pass(tokens), time_pass(tokens))


def calibrate(time_pass: Callable[[int], float], max_tokens: int, attention: Profile) -> CostModel:
    """Times prompts of four sizes. The other terms start from typical ratios, and are learned."""
    few, many = min(_FEW, max_tokens - 1), min(_MANY, max_tokens)
    many_seconds = min(time_pass(many), time_pass(many))
    rounds = [[time_pass(size) for size in (few, max(1, few - 1), 1)] for _ in range(3)]
    few_seconds, odd_seconds, one_seconds = map(min, zip(*rounds, strict=True))

    token = max((many_seconds - few_seconds) / (many - few), few_seconds / 100)
    fixed = max(few_seconds - few * token, few_seconds / 10)
    # If products work in rows, a partial row costs more than a full one, and far more than a
    # single token. Noise seldom causes both.
    in_rows = odd_seconds > max(1.1 * few_seconds, 1.5 * one_seconds)
    profile = attention._replace(
        row_tokens=few if in_rows else 1,
        free_tokens=1 if in_rows else min(max(round((one_seconds - fixed) / token), 1), few),
    )
    cell = token / 400
    tiled_cell = cell / (3 if profile.whole_tiles else 5)
    return CostModel(
        Terms(fixed, token, token / 2, token / 8, cell, tiled_cell, cell / 40), profile
    )
