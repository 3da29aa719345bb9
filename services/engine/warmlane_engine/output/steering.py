"""Ends reasoning at its budget, and holds a grammar back until the reasoning has ended.

Its state follows from the tokens so far, so it can be rebuilt after a failover.
"""

from collections import deque
from typing import NamedTuple

from warmlane_engine.output.reasoning import ReasoningReader
from warmlane_engine.tools.thinking import Phase


class ThinkingIds(NamedTuple):
    """The tokens of a ThinkingFormat's parts."""

    opens: list[int]
    cutoff: list[int]
    bridge: list[int]
    lead: list[int]


class Steering:
    def __init__(
        self, reader: ReasoningReader, ids: ThinkingIds, budget: int | None, constrained: bool
    ) -> None:
        self.reader = reader
        self.reasoning_tokens = 0
        self._ids = ids
        self._budget = budget
        self._constrained = constrained
        self._phase = reader.phase
        self._forced = deque(ids.lead if constrained and reader.phase is Phase.ANSWER else ())
        self._closings = 0  # That we have forced.
        self._has_begun = False
        self._in_grammar = False
        self._keep_budget()

    @property
    def forced_id(self) -> int | None:
        return self._forced[0] if self._forced else None

    @property
    def opening_id(self) -> int | None:
        """A token that would open the reasoning now, and that a grammar must not rule out."""
        may_open = self._phase is Phase.START and not self._has_begun and self._budget != 0
        return self._ids.opens[0] if may_open else None

    @property
    def frees_grammar(self) -> bool:
        """Whether the next token is outside the grammar."""
        return not self._in_grammar and (bool(self._forced) or self._phase is Phase.REASONING)

    def close(self) -> int:
        """Begins to end the reasoning, and returns the first token of that."""
        self._closings += 1
        self._forced += self._ids.cutoff
        return self._forced[0]

    def observe(self, token_id: int) -> bool:
        """Takes each token after the reader has. Returns whether it is one of the grammar's."""
        opens = self._constrained and token_id == self.opening_id
        self._in_grammar = self._constrained and not (opens or self.frees_grammar)
        if self._forced:
            self._forced.popleft()
        elif opens:
            self._forced += self._ids.opens[1:]
        before, self._phase, self._has_begun = self._phase, self.reader.phase, True
        self.reasoning_tokens += Phase.REASONING in (before, self._phase)
        if before is Phase.REASONING and self._phase is Phase.ANSWER and not self._in_grammar:
            if self._constrained or self._closings:
                self._forced += self._ids.bridge
            if self._constrained or self._closings > 1:  # Or it could reopen its reasoning forever.
                self._forced += self._ids.lead
        self._keep_budget()
        return self._in_grammar

    def _keep_budget(self) -> None:
        is_spent = self._budget is not None and self.reasoning_tokens >= self._budget
        if is_spent and self._phase is Phase.REASONING and not (self._forced or self._in_grammar):
            self.close()
