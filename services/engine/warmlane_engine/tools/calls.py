"""Finds the calls in an answer, and keeps their text out of its stream."""

import json
import re
import secrets
import string
from collections.abc import Collection
from typing import NoReturn

from warmlane.v1.inference_pb2 import Token, ToolCall

# What any of the formats may put before, between and after calls.
_WRAPPING = re.compile(r"(?:</?tool_call>|\[TOOL_CALLS\]|[\s,;\[\]])*")
_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters)"\s*:\s*')
_ID_CHARACTERS = 9  # As Mistral's models expect.


class CallReader:
    """Holds back every token from where a call may have begun, until the answer ends."""

    def __init__(self, marker: str, marker_controls: Collection[int], names: list[str]) -> None:
        """`marker_controls` are the control tokens that stand for `marker`, though without text."""
        self._marker = marker
        self._marker_controls = marker_controls
        self._names = names
        self._held: list[Token] = []
        self._began: bool | None = None  # Whether a call has begun. False once none can.

    def push(self, tokens: list[Token]) -> list[Token]:
        """Returns the tokens that can be no part of a call."""
        self._held += tokens
        if self._began:
            return []
        text, released = self._text(), []
        safe_length = self._safe_length(text)
        while self._held and (length := len(self._text_of(self._held[0]))) <= safe_length:
            safe_length -= length
            released.append(self._held.pop(0))
        return released

    def flush(self) -> list[Token]:
        """Releases all held tokens as plain text."""
        released, self._held = self._held, []
        return released

    def take_calls(self) -> list[ToolCall]:
        """Parses the calls of a finished answer, and cuts their text from the held tokens."""
        text = self._text() if self._began else ""
        starts = (
            [m.start() for m in re.finditer(re.escape(self._marker), text)] if self._marker else [0]
        )
        for start in starts:
            calls, end = [], start
            while found := self._read_call(text, end):
                calls.append(found[0])
                end = _skip_wrapping(text, found[1])
            if calls:
                self._cut(len(text[:start].rstrip()), end)
                return calls
        return []

    def _safe_length(self, text: str) -> int:
        if not self._marker:
            if self._began is None and text.strip():
                self._began = text.lstrip().startswith("{")
            return len(text) if self._began is False else 0
        if (start := text.find(self._marker)) >= 0:
            self._began = True
        else:
            start = next(n for n in range(len(text) + 1) if self._marker.startswith(text[n:]))
        return len(text[:start].rstrip())  # The space before a call belongs to it.

    def _read_call(self, text: str, position: int) -> tuple[ToolCall, int] | None:
        start = _skip_wrapping(text, position)
        try:
            call, end = _DECODER.raw_decode(text, start)
            if not isinstance(call, dict) or call.get("name") not in self._names:
                return None
            arguments = "{}"
            if key := _ARGUMENTS_KEY.search(text, start, end):  # As written: 1.10 is not 1.1.
                arguments = text[key.end() : _DECODER.raw_decode(text, key.end())[1]]
        except (ValueError, RecursionError):
            return None
        if not arguments.startswith("{") or (len(call) > 1 and not key):
            return None
        return ToolCall(id=_new_id(), name=call["name"], arguments=arguments), end

    def _cut(self, start: int, end: int) -> None:
        for token in self._held:
            length = len(self._text_of(token))
            token.text = token.text[: max(start, 0)] + token.text[max(end, 0) :]
            start, end = start - length, end - length

    def _text(self) -> str:
        return "".join(map(self._text_of, self._held))

    def _text_of(self, token: Token) -> str:
        return self._marker if token.id in self._marker_controls else token.text


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_int=float, parse_constant=_refuse)


def _skip_wrapping(text: str, position: int) -> int:
    wrapping = _WRAPPING.match(text, position)
    return wrapping.end() if wrapping else position


def _new_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(_ID_CHARACTERS))
