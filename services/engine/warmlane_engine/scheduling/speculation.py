"""Adds drafts to a step of decodes, as far as the cost model says that they pay."""

import itertools
from collections.abc import Collection

from warmlane_engine.scheduling.costs import CostModel
from warmlane_engine.scheduling.plan import Call, Sequence

MOST_STEP_TOKENS = 32  # Each needs a row of logits. Past this, batching has little left to give.
_LONGEST_DRAFT = 15
_LEAST_CHANCE = 0.05
_LEAST_GAIN = 1.05


def speculate(
    decodes: Call, drafters: Collection[Sequence], costs: CostModel, seconds: float, cells: int
) -> Call:
    """The call with the most expected tokens a second, within `seconds` and `cells` more cells."""
    room = min(MOST_STEP_TOKENS - len(decodes), cells)
    if room <= 0:
        return decodes
    guesses = [
        (chance, index, token)
        for index, chunk in enumerate(decodes)
        if chunk.sequence in drafters
        for token, chance in _draft(chunk.sequence)
    ]
    if not guesses:
        return decodes
    guesses.sort(key=lambda guess: -guess[0])
    call, expected = list(decodes), float(len(decodes))
    best, best_rate = decodes, (plain_rate := expected / costs.call_seconds(decodes))
    for count, (chance, index, token) in enumerate(guesses[:room], start=1):
        chunk = call[index]
        call[index] = chunk._replace(tokens=[*chunk.tokens, token], logits=chunk.logits + 1)
        expected += chance
        if costs.profile.fills_rows(len(decodes) + count):
            call_seconds = costs.call_seconds(call)
            if call_seconds > seconds or expected / call_seconds < best_rate:
                break  # The guesses that remain are less likely still.
            best, best_rate = list(call), expected / call_seconds
    return best if best_rate > _LEAST_GAIN * plain_rate else decodes


def _draft(sequence: Sequence) -> list[tuple[int, float]]:
    longest = min(_LONGEST_DRAFT, sequence.max_tokens - len(sequence.tokens) - 1)
    guesses = itertools.islice(sequence.lookup.propose(sequence.tokens), max(0, longest))
    return list(itertools.takewhile(lambda guess: guess[1] >= _LEAST_CHANCE, guesses))
