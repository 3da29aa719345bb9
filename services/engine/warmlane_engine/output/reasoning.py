"""Tells a model's reasoning from its answer, as the tokens come."""

import re
from collections import deque

from warmlane.v1.inference_pb2 import Token
from warmlane_engine.tools.patterns import undecided_length
from warmlane_engine.tools.thinking import Phase, ThinkingFormat


class ReasoningReader:
    """Leaves each token's part of the answer in its `text`, and moves the rest to `reasoning`."""

    def __init__(self, thinking: ThinkingFormat, phase: Phase) -> None:
        self.phase = phase
        self._format = thinking
        # A format that wraps its answer can return to its reasoning from there.
        self._in_answer = (*thinking.wrapping, thinking.opens) if thinking.wrapping else ()
        self._held: deque[tuple[Token, int]] = deque()  # Each with its length in `_text`.
        self._text = ""
        self._ready: list[Token] = []
        self._skips_space = phase is Phase.REASONING

    def push(self, token: Token) -> list[Token]:
        """Returns the tokens that no later one can change."""
        self._held.append((token, len(token.text)))
        self._text, token.text = self._text + token.text, ""
        while self._advance():
            pass
        return self._release(0)

    def flush(self) -> list[Token]:
        return self._release(len(self._text))

    def _advance(self) -> bool:
        """Returns whether it has passed a marker, so that there may be more to read."""
        if self.phase is Phase.START:
            return self._start()
        if self._skips_space:
            self._move(len(self._text) - len(self._text.lstrip()), to="")
            self._skips_space = not self._text
        text, reasons = self._text, self.phase is Phase.REASONING
        markers = (self._format.closes,) if reasons else self._in_answer
        found = re.search("|".join(map(re.escape, markers)), text) if markers else None
        before = text[: found.start() if found else len(text) - undecided_length(text, markers)]
        self._move(length := len(before.rstrip() if reasons else before), to=self._field)
        if found:
            self._move(found.end() - length, to="")
            if reasons or found[0] == self._format.opens:
                self.phase, self._skips_space = Phase.ANSWER if reasons else Phase.REASONING, True
        return bool(found)

    def _start(self) -> bool:
        text, opens = self._text.lstrip(), self._format.opens
        if text.startswith(opens):
            self._move(len(self._text) - len(text) + len(opens), to="")
            self.phase, self._skips_space = Phase.REASONING, True
        elif not opens.startswith(text):
            self.phase = Phase.ANSWER
        return self.phase is not Phase.START

    @property
    def _field(self) -> str:
        return "reasoning" if self.phase is Phase.REASONING else "text"

    def _release(self, length: int) -> list[Token]:
        self._move(length, to=self._field)
        released, self._ready = self._ready, []
        return released

    def _move(self, length: int, to: str) -> None:
        """Gives the next characters to that field of their tokens, or to none."""
        while self._held and (length or not self._held[0][1]):
            token, own_length = self._held.popleft()
            taken = min(length, own_length)
            if to:
                setattr(token, to, getattr(token, to) + self._text[:taken])
            self._text, length = self._text[taken:], length - taken
            if taken < own_length:
                self._held.appendleft((token, own_length - taken))
            else:
                self._ready.append(token)
