"""Token bytes to text that is safe to stream."""

import codecs
from collections.abc import Iterable

from warmlane.v1.inference_pb2 import Token
from warmlane_engine.output.reasoning import ReasoningReader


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
        return released + self._release_all()

    def _watch(self, tokens: list[Token]) -> list[Token]:
        """Stop strings are looked for in `text`, so never in the reasoning."""
        self._held += tokens
        if self.stopped_by:
            self._cut(0)
        if self.stopped_by or not self._stops:
            return self._release_all()
        text = "".join(token.text for token in self._held)
        if found := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            index, self.stopped_by = min(found)
            self._cut(index)
            return self._release_all()
        return self._release(self._safe_length(text))

    def _release_all(self) -> list[Token]:
        released, self._held = self._held, []
        return released

    def _safe_length(self, text: str) -> int:
        for index in range(len(text)):
            tail = text[index:]
            if any(stop.startswith(tail) for stop in self._stops):
                return index
        return len(text)

    def _release(self, length: int) -> list[Token]:
        released = []
        while self._held and len(self._held[0].text) <= length:
            length -= len(self._held[0].text)
            released.append(self._held.pop(0))
        return released

    def _cut(self, length: int) -> None:
        for token in self._held:
            token.text = token.text[:length]
            length -= len(token.text)
