"""Text to token ids, with control tokens matched only where we mean them to be."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from warmlane_engine.backend.vocabulary import Vocabulary

_ASCII_SPACE = " \t\n\r\v\f"
# A lone surrogate cannot arrive in a protobuf string, so this mark is never a caller's.
_MARK = "\ud800"


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._controls = vocabulary.control_tokens
        self._control_pattern = re.compile(f"({_any_of(self._controls)})")
        self._control_starts = {t[:n] for t in self._controls for n in range(1, len(t))}
        self._longest_control = max(map(len, self._controls), default=0)

    def encode_raw(self, text: str) -> list[int]:
        """Tokenizes a caller's own template: control tokens count, and BOS is never doubled."""
        ids = self._encode(text)
        leading = self._vocabulary.leading_ids
        return ids if ids[: len(leading)] == leading else leading + ids

    def encode_rendered(self, render: Callable[..., str], variables: dict[str, Any]) -> list[int]:
        """Tokenizes `render(**variables)`, where control tokens count only if `render` wrote them.

        Text in `variables` that looks like one has a mark put into it until it is rendered.
        """
        return self._encode(render(**{name: self._break_all(v) for name, v in variables.items()}))

    def _break_all(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._break_controls(key): self._break_all(v) for key, v in value.items()}
        if isinstance(value, list):
            return [self._break_all(item) for item in value]
        return self._break_controls(value) if isinstance(value, str) else value

    def _break_controls(self, text: str) -> str:
        while self._control_pattern.search(text):  # Again, in case two of them overlap.
            text = self._control_pattern.sub(lambda m: m[0][0] + _MARK + m[0][1:], text)
        # What follows in the template could complete a control token that the text begins.
        end = len(text.rstrip())
        starts = range(max(0, end - self._longest_control), end)
        if any(text[start:end] in self._control_starts for start in starts):
            return text[:end] + _MARK + text[end:]
        return text

    def _encode(self, text: str) -> list[int]:
        parts = self._control_pattern.split(text)
        controls = [self._controls[part] for part in parts[1::2]]
        ids: list[int] = []
        # Each run between control tokens is tokenized whole: merges cross any other cut, and
        # SentencePiece starts every text with a space.
        for before, run, after in zip(
            [None, *controls], parts[::2], [*controls, None], strict=True
        ):
            run = run.replace(_MARK, "")
            if before and before.strips_right:
                run = run.lstrip(_ASCII_SPACE)
            if after and after.strips_left:
                run = run.rstrip(_ASCII_SPACE)
            if run:
                scheme = self._vocabulary.space_scheme
                if scheme == "always" or (scheme == "first" and not before):
                    run = run if run.startswith(" ") else f" {run}"
                ids += self._vocabulary.encode(run)
            if after:
                ids.append(after.id)
        return ids


def _any_of(tokens: Iterable[str]) -> str:
    longest_first = sorted((t for t in tokens if len(t) > 1), key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"
