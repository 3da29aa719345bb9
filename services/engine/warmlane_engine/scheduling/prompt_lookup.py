"""Speculation by prompt lookup: what followed these tokens before may well follow them again.

A draft is computed along with its sequence's token, and kept only as far as the sampler chooses
the very same tokens. So it changes when tokens come, and not which, up to floating-point ties.
"""

from collections.abc import Iterator

_MATCH_TOKENS = 1, 2, 3, 4, 6, 8, 12, 16, 32
_EVEN_ODDS_TOKENS = 4  # After a match this long, the next token repeats about half of the time.
_PRIOR_TOKENS = 4.0
_MEMORY = 0.97  # For each draft, so that an answer which starts to copy gets another chance.


class Lookup:
    """One sequence's drafts, and its record of being right."""

    def __init__(self) -> None:
        self._text = ""  # One character for each token, so that `str` does the searching.
        self._right = self._expected = 0.0
        self._matched = 0

    def propose(self, tokens: list[int]) -> Iterator[tuple[int, float]]:
        """Yields tokens without end, each with the chance that all up to it are right."""
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        self._right, self._expected = _MEMORY * self._right, _MEMORY * self._expected
        source, self._matched = 0, 0
        for length in _MATCH_TOKENS:
            if (found := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                break
            source, self._matched = found + length, length
        trust = (self._right + _PRIOR_TOKENS) / (self._expected + _PRIOR_TOKENS)
        chance, offset = 1.0, 0
        while self._matched:
            chance *= min(0.98, trust * _chance(self._matched + offset))
            yield tokens[source + offset % (len(tokens) - source)], chance
            offset += 1

    def learn(self, drafted: int, accepted: int) -> None:
        tested = min(drafted, accepted + 1)
        self._right += accepted
        self._expected += sum(_chance(self._matched + offset) for offset in range(tested))


def _chance(matched_tokens: int) -> float:
    return matched_tokens / (matched_tokens + _EVEN_ODDS_TOKENS)
