"""A `Drafter` that guesses that what followed a sequence's last tokens before will follow again."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from warmlane_engine.data.sequence import Sequence
from warmlane_engine.scheduling.speculation import Drafter

_MATCH_TOKENS = 1, 2, 3, 4, 6, 8, 12, 16, 32
_EVEN_ODDS_TOKENS = 4  # After a match this long, the next token repeats about half of the time.
_PRIOR_TOKENS = 4.0
_DECAY = 0.97  # With each draft, so that an answer which starts to copy gets another chance.


@dataclass
class _History:
    text: str = ""  # One character for each token, so that `str` does the searching.
    matched: int = 0  # The length of the match behind the last draft.
    accepted: float = 0  # Drafted tokens that were right.
    expected: float = 0  # How many should have been, by the lengths of their matches.


class PromptLookup(Drafter):
    def __init__(self) -> None:
        self._histories: defaultdict[int, _History] = defaultdict(_History)

    def propose(self, sequences: list[Sequence]) -> list[Iterator[tuple[int, float]]]:
        return [_guess(sequence.tokens, self._histories[sequence.id]) for sequence in sequences]

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        history, tested = self._histories[sequence.id], min(drafted, accepted + 1)
        history.accepted += accepted
        history.expected += sum(_chance(history.matched + offset) for offset in range(tested))

    def release(self, sequence: Sequence) -> None:
        self._histories.pop(sequence.id, None)


def _guess(tokens: list[int], history: _History) -> Iterator[tuple[int, float]]:
    history.text += "".join(map(chr, tokens[len(history.text) :]))
    history.accepted, history.expected = _DECAY * history.accepted, _DECAY * history.expected
    source, history.matched = 0, 0
    for length in _MATCH_TOKENS:
        if (found := history.text.rfind(history.text[-length:], 0, -1)) < 0:
            break
        source, history.matched = found + length, length
    trust = (history.accepted + _PRIOR_TOKENS) / (history.expected + _PRIOR_TOKENS)
    chance, offset = 1.0, 0
    while history.matched:
        chance *= min(0.98, trust * _chance(history.matched + offset))
        yield tokens[source + offset % (len(tokens) - source)], chance
        offset += 1


def _chance(matched_tokens: int) -> float:
    return matched_tokens / (matched_tokens + _EVEN_ODDS_TOKENS)
