"""Token bytes to text that is safe to stream."""

import codecs
from collections.abc import Iterable

from warmlane.v1.inference_pb2 import Token
from warmlane_engine.output.reasoning import ReasoningReader
from warmlane_engine.tools.patterns import undecided_length


class Detokenizer:
    """Holds back half a character, and any token in which a stop string may have begun."""

    def __init__(self, stops: Iterable[str], reasoning: ReasoningReader | None = None) -> None:
        self._stops = list(stops)
        self._reasoning = reasoning
        # Bytes that never become a character are dropped: a U+FFFD would be our invention.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._held: list[Token] = []
        self.stopped_by = ""  # The stop string that was found.

    def push(self, token: Token, piece: bytes) -> list[Token]:
        """Sets the token's text, and returns the tokens that are now safe to send."""
        token.text = self._decoder.decode(piece)
        return self._watch(self._reasoning.push(token) if self._reasoning else [token])

    def flush(self) -> list[Token]:
        released = self._watch(self._reasoning.flush()) if self._reasoning else []
        return released + self._release(len(self._held))

    def _watch(self, tokens: list[Token]) -> list[Token]:
        """Stop strings are looked for in `text`, so never in the reasoning."""
        self._held += tokens
        if self.stopped_by:
            self._cut(0, 0)
        if self.stopped_by or not self._stops:
            return self._release(len(self._held))
        found, safe_tokens = [], len(self._held)
        for stop in self._stops:
            texts = [_as_seen_by(stop, token) for token in self._held]
            if (start := (text := "".join(texts)).find(stop)) >= 0:
                found.append((_place(texts, start), stop))
            elif length := undecided_length(text, (stop,)):
                safe_tokens = min(safe_tokens, _place(texts, len(text) - length)[0])
        if found:
            place, self.stopped_by = min(found)
            self._cut(*place)
        return self._release(len(self._held) if found else safe_tokens)

    def _release(self, count: int) -> list[Token]:
        released, self._held = self._held[:count], self._held[count:]
        return released

    def _cut(self, index: int, offset: int) -> None:
        for token in self._held[index:]:
            token.text, offset = token.text[:offset], 0


def _as_seen_by(stop: str, token: Token) -> str:
    """A control token is no text, except to a stop string that has all of it."""
    return "" if token.control and token.text not in stop else token.text


def _place(texts: list[str], position: int) -> tuple[int, int]:
    """Which of the texts has that character of them all, and where."""
    index = 0
    while position >= len(texts[index]):
        position -= len(texts[index])
        index += 1
    return index, position
