"""A `Drafter` that asks a small model, wherever prompt lookup has no good guess and asking pays."""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from warmlane_engine.data.plan import Chunk, Logits
from warmlane_engine.data.sequence import Sequence
from warmlane_engine.scheduling.costs import CostModel
from warmlane_engine.scheduling.draft_cache import DraftCache
from warmlane_engine.scheduling.prompt_lookup import PromptLookup
from warmlane_engine.scheduling.speculation import Drafter, Guesses

MOST_SEQUENCES = 4  # With more, a pass is efficient already.
_LONGEST_DRAFT = 8
_GOOD_LOOKUP = 0.7
_LEAST_GAIN = 1.05
_PRIOR_HIT_RATE = 0.65  # Assumed at first. A poor rate drifts back to it.
_DRIFT = 0.0005  # For each step, so that a draft model that was given up is seldom tried again.
_USUAL_ANSWER_TOKENS = 64
_READING_PART = 0.5  # Of a step: how much may be added to it while the draft model reads a prompt.


class _Rate:
    """A rate of hits that forgets slowly, and begins at a prior that counts as a few tries."""

    def __init__(self, memory: float) -> None:
        self._hits = self._tries = 0.0
        self._memory = memory

    def given(self, prior: float) -> float:
        return (self._hits + 8 * prior) / (self._tries + 8)

    def note(self, hit: bool) -> None:
        self.fade(1 / self._memory)
        self._hits, self._tries = self._hits + hit, self._tries + 1

    def fade(self, part: float) -> None:
        self._hits, self._tries = self._hits * (1 - part), self._tries * (1 - part)


@dataclass
class _History:
    rate: _Rate = field(default_factory=lambda: _Rate(memory=30))
    steps: int = 0
    start: int = 0  # The position of the first of `guesses`.
    guesses: list[tuple[int, int]] = field(default_factory=list)  # Each with its `_confidence`.


class DraftModel(Drafter):
    def __init__(self, cache: DraftCache, costs: CostModel) -> None:
        """`costs` are those of the model that checks the drafts."""
        self._cache = cache
        self._costs = costs
        self._lookup = PromptLookup()
        self._histories = defaultdict[int, _History](_History)
        self._rate = _Rate(memory=300)
        self._by_confidence = defaultdict[int, _Rate](lambda: _Rate(memory=300))
        self._seconds = defaultdict[int, float](float)

    def propose(self, sequences: list[Sequence]) -> list[Guesses]:
        proposals, unsure = {}, []
        for sequence, guesses in zip(sequences, self._lookup.propose(sequences), strict=True):
            first = list(itertools.islice(guesses, 1))
            proposals[sequence.id] = itertools.chain(first, guesses)
            self._grade(sequence)
            if not first or first[0][1] < _GOOD_LOOKUP:
                unsure.append(sequence)
        self._rate.fade(_DRIFT)
        drafts: dict[int, list[tuple[int, float]]] = {}
        if unsure and len(sequences) <= MOST_SEQUENCES:
            start = time.monotonic()
            asked = [s for s in unsure if self._is_ready(s, sequences)]
            drafts = self._draft(asked, sequences)
            for sequence in unsure:
                self._seconds[sequence.id] += (time.monotonic() - start) / len(unsure)
        return [iter(drafts.get(s.id) or proposals[s.id]) for s in sequences]

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        if not self._histories[sequence.id].guesses:
            self._lookup.learn(sequence, drafted, accepted)

    def release(self, sequence: Sequence) -> None:
        self._histories.pop(sequence.id, None)
        self._lookup.release(sequence)
        self._cache.release(sequence)

    def forget(self, tenant: str) -> None:
        self._cache.forget(tenant)

    def take_seconds(self) -> dict[int, float]:
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds

    def _grade(self, sequence: Sequence) -> None:
        """Compares the last guesses with what came, whether or not a step had room for them."""
        history = self._histories[sequence.id]
        came = sequence.tokens[history.start : history.start + len(history.guesses)]
        for (token, confidence), true in zip(history.guesses, came, strict=False):
            for rate in history.rate, self._rate, self._by_confidence[confidence]:
                rate.note(token == true)
            if token != true:
                break
        if not history.guesses:
            history.rate.fade(10 * _DRIFT)
        history.steps, history.start, history.guesses = history.steps + 1, len(sequence.tokens), []

    def _hit_rate(self, sequence: Sequence) -> float:
        return self._histories[sequence.id].rate.given(self._rate.given(_PRIOR_HIT_RATE))

    def _is_ready(self, sequence: Sequence, step: list[Sequence]) -> bool:
        """Reads more of its prompt, if the rest of its answer is likely to repay all of that."""
        plain, drafted = self._pass_seconds(step, {}), self._pass_seconds(step, {sequence.id: 1})
        drafted += self._cache.token_seconds(sequence)
        saved_seconds = plain * (1 + self._hit_rate(sequence) / len(step)) - _LEAST_GAIN * drafted
        expected = max(_USUAL_ANSWER_TOKENS, 2 * self._histories[sequence.id].steps)
        steps_left = min(expected, sequence.max_tokens - len(sequence.tokens) - 1) / 2
        if self._cache.reading_seconds(sequence) >= saved_seconds * steps_left or steps_left <= 0:
            return False
        return self._cache.read(sequence, _READING_PART * plain, _LONGEST_DRAFT)

    def _draft(
        self, asked: list[Sequence], step: list[Sequence]
    ) -> dict[int, list[tuple[int, float]]]:
        """Guesses one more token for each, for as long as that raises the tokens a second."""
        drafts: dict[int, list[tuple[int, float]]] = {sequence.id: [] for sequence in asked}
        chances, expected, start = dict.fromkeys(drafts, 1.0), float(len(step)), time.monotonic()
        for depth in range(_LONGEST_DRAFT if asked else 0):
            spent = time.monotonic() - start
            now, then = (
                self._pass_seconds(step, dict.fromkeys(drafts, n)) for n in (depth, depth + 1)
            )
            gain = sum(chances[s.id] * self._hit_rate(s) for s in asked)
            if depth and (expected + gain) / (then + spent + spent / depth) < expected / (
                now + spent
            ):
                break
            guessed = {s: [token for token, _ in drafts[s.id]] for s in asked}
            for sequence, logits in self._cache.predict(guessed).items():
                token, confidence = int(logits.argmax()), _confidence(logits)
                self._histories[sequence.id].guesses.append((token, confidence))
                chances[sequence.id] *= self._by_confidence[confidence].given((confidence + 2) / 12)
                drafts[sequence.id].append((token, chances[sequence.id]))
                expected += chances[sequence.id]
        return drafts

    def _pass_seconds(self, step: list[Sequence], drafted: dict[int, int]) -> float:
        sizes = ((s, 1 + drafted.get(s.id, 0)) for s in step)
        return self._costs.pass_seconds([Chunk(s.id, 0, s.computed, [0] * n, n) for s, n in sizes])


def _confidence(logits: Logits) -> int:
    """The probability of the likeliest token, in whole tenths from 0 to 9."""
    top = logits.max()
    return min(9, int(10 / np.exp(logits[logits > top - 8] - top).sum())) if np.isfinite(top) else 0
