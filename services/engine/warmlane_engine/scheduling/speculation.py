"""Adds drafts to a step of decodes, as far as the cost model says that they pay.

A draft is computed along with its sequence's token, and kept only as far as the sampler chooses
the same tokens. So it changes when tokens come, and not which, up to floating-point ties.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Protocol

from warmlane_engine.data.plan import Pass
from warmlane_engine.data.sequence import Sequence
from warmlane_engine.scheduling.costs import CostModel

MOST_STEP_TOKENS = 32  # Each needs a row of logits. Larger batches are hardly more efficient.
_LONGEST_DRAFT = 15
_LEAST_CHANCE = 0.05
_LEAST_GAIN = 1.05

Guesses = Iterator[tuple[int, float]]


class Drafter(Protocol):
    def propose(self, sequences: list[Sequence]) -> list[Guesses]:
        """For each sequence, its next tokens, each with the chance that all up to it are right."""

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """A step tried `drafted` tokens of the last proposal, and the first `accepted` held."""

    def release(self, sequence: Sequence) -> None:
        """The sequence has ended, perhaps without ever having had a draft."""

    def forget(self, tenant: str) -> None:
        """Drops what it has kept of the tenant's ended sequences."""
        return

    def take_seconds(self) -> Mapping[int, float]:
        """The time that proposals have taken since the last call, by sequence id, if it counts."""
        return {}


def speculate(
    decodes: Pass,
    eligible: dict[int, Sequence],
    drafter: Drafter,
    costs: CostModel,
    seconds: float,
    cells: int,
) -> Pass:
    """The pass with the most expected tokens a second, within `seconds` and `cells` more cells."""
    room = min(MOST_STEP_TOKENS - len(decodes), cells)
    if room <= 0:
        return decodes
    by_index = {i: s for i, chunk in enumerate(decodes) if (s := eligible.get(chunk.sequence_id))}
    guesses = [
        (chance, index, token)
        for index, proposal in zip(by_index, drafter.propose(list(by_index.values())), strict=True)
        for token, chance in _worth_trying(by_index[index], proposal)
    ]
    if not guesses:
        return decodes
    guesses.sort(key=lambda guess: -guess[0])
    chunks, expected = list(decodes), float(len(decodes))
    best, best_rate = decodes, (plain_rate := expected / costs.pass_seconds(decodes))
    for count, (chance, index, token) in enumerate(guesses[:room], start=1):
        chunk = chunks[index]
        chunks[index] = chunk._replace(tokens=[*chunk.tokens, token], logits=chunk.logits + 1)
        expected += chance
        if costs.profile.fills_rows(len(decodes) + count):
            pass_seconds = costs.pass_seconds(chunks)
            if pass_seconds > seconds or expected / pass_seconds < best_rate:
                break  # The guesses that remain are less likely still.
            best, best_rate = list(chunks), expected / pass_seconds
    return best if best_rate > _LEAST_GAIN * plain_rate else decodes


def _worth_trying(sequence: Sequence, proposal: Guesses) -> Guesses:
    longest = min(_LONGEST_DRAFT, sequence.max_tokens - len(sequence.tokens) - 1)
    guesses = itertools.islice(proposal, max(0, longest))
    return itertools.takewhile(lambda guess: guess[1] >= _LEAST_CHANCE, guesses)
