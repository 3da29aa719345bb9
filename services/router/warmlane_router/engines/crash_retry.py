"""Finds the request that kills engines, among the innocent ones that die with it."""

from collections.abc import Hashable
from dataclasses import dataclass

_STRIKES = 3
# More than one report's worth: a crash takes the last tokens before it along, and writing those
# again proves nothing.
_CLEARING_TOKENS = 8


@dataclass
class _Record:
    strikes: int
    tokens: int  # The length of the answer at its last strike.


class Strikes:
    """A request one strike from failing is a suspect. Each model runs one suspect at a time."""

    def __init__(self) -> None:
        self._records: dict[Hashable, _Record] = {}
        self._on_trial: dict[str, Hashable] = {}

    def strike(self, request: Hashable, model: str, tokens: int) -> bool:
        """Notes that its engine died. True if that was once too often."""
        strikes = self._strikes(request) + 1
        self.forget(request, model)
        self._records[request] = _Record(strikes, tokens)
        return strikes >= _STRIKES

    def take_turn(self, request: Hashable, model: str) -> bool:
        """Whether it may go to an engine now."""
        if self._strikes(request) < _STRIKES - 1:
            return True
        return self._on_trial.setdefault(model, request) == request

    def note_progress(self, request: Hashable, model: str, tokens: int) -> bool:
        """Clears a request that has got well past where it was. True if that ends a trial."""
        record = self._records.get(request)
        if record and tokens >= record.tokens + _CLEARING_TOKENS:
            return self.forget(request, model)
        return False

    def forget(self, request: Hashable, model: str) -> bool:
        """True if that ends a trial."""
        self._records.pop(request, None)
        if was_on_trial := self._on_trial.get(model) == request:
            del self._on_trial[model]
        return was_on_trial

    def _strikes(self, request: Hashable) -> int:
        return record.strikes if (record := self._records.get(request)) else 0
