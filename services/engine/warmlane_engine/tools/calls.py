"""Finds the calls in an answer, and keeps their text out of its stream."""

import re
import secrets
import string
from collections.abc import Mapping

from warmlane.v1.inference_pb2 import Token, ToolCall
from warmlane_engine.tools import patterns
from warmlane_engine.tools.formats import CallFormat
from warmlane_engine.tools.values import Json, takes_no_arguments

_ID_CHARACTERS = 9  # As Mistral's models expect.


class CallReader:
    """Holds back every token from where a call may have begun, until the answer ends."""

    def __init__(self, calls: CallFormat, schemas: Mapping[str, Json]) -> None:
        """`schemas` has the parameters of each tool that may be called."""
        self._format = calls
        self._markers = tuple(filter(None, calls.markers))
        self._any_marker = re.compile("|".join(map(re.escape, self._markers)) or r"\A")
        self._schemas = schemas
        self._held: list[Token] = []
        self._began: bool | None = None  # Whether a call has begun. False once none can.

    def push(self, tokens: list[Token]) -> list[Token]:
        """Returns the tokens that can be no part of a call."""
        self._held += tokens
        if self._began:
            return []
        safe_length, released = self._safe_length(self._text()), []
        while self._held and (length := len(self._held[0].text)) <= safe_length:
            safe_length -= length
            released.append(self._held.pop(0))
        return released

    def flush(self) -> list[Token]:
        """Releases all held tokens as plain text."""
        released, self._held = self._held, []
        return released

    def take_calls(self) -> list[ToolCall]:
        """Parses the calls of a finished answer, and cuts their text from the held tokens."""
        text, calls, end = self._text() if self._began else "", [], 0
        spans: list[tuple[int, int]] = []
        for start in (marker.start() for marker in self._any_marker.finditer(text)):
            if start >= end:
                found, end = self._format.read(text, start, self._schemas)
                calls += [self._call(each.name, each.arguments) for each in found]
                if found:
                    before = text[spans[-1][1] if spans else 0 : start]
                    end = patterns.skip_space(text, end)
                    spans.append((start - len(before) + len(before.rstrip()), end))
        for span in reversed(spans):
            self._cut(*span)
        return calls

    def _call(self, name: str, arguments: str) -> ToolCall:
        # Left free, a model with nothing to pass tends to pass the tool's schema.
        is_empty = takes_no_arguments(self._schemas[name])
        return ToolCall(id=_new_id(), name=name, arguments="{}" if is_empty else arguments)

    def _safe_length(self, text: str) -> int:
        if not self._markers:
            if self._began is None and text.strip():
                self._began = text.lstrip().startswith("{")
            return len(text) if self._began is False else 0
        if marker := self._any_marker.search(text):
            self._began, start = True, marker.start()
        else:
            start = len(text) - patterns.undecided_length(text, self._markers)
        return len(text[:start].rstrip())  # The space before a call belongs to it.

    def _cut(self, start: int, end: int) -> None:
        for token in self._held:
            length = len(token.text)
            token.text = token.text[: max(start, 0)] + token.text[max(end, 0) :]
            start, end = start - length, end - length

    def _text(self) -> str:
        return "".join(token.text for token in self._held)


def _new_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(_ID_CHARACTERS))
