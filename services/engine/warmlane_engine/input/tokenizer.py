"""Text to token ids, with control tokens matched only where we mean them to be."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from warmlane_engine.backend.vocabulary import Vocabulary

_ASCII_SPACE = " \t\n\r\v\f"
# A lone surrogate cannot arrive in a protobuf string, so this mark is never a caller's.
_MARK = "\ud800"
_SAMPLE_CHARACTERS = 16_384


class TooMany(Exception):
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens  # At least.


class Reading:
    """One request's tokenizing. It reads each text once, and gives up past `most_tokens`."""

    def __init__(self, encode: Callable[[str], list[int]], most_tokens: float) -> None:
        self._encode = functools.cache(encode)
        self._most_tokens = most_tokens

    def encode(self, run: str, tokens_so_far: int) -> list[int]:
        if tokens_so_far > self._most_tokens:
            raise TooMany(tokens_so_far)
        if len(run) > _SAMPLE_CHARACTERS + 4 * self._most_tokens:  # Probably far too long.
            count = 0
            for start in range(0, len(run), _SAMPLE_CHARACTERS):
                count += len(self._encode(run[start : start + _SAMPLE_CHARACTERS]))
                if count > self._most_tokens:
                    raise TooMany(count)
        return self._encode(run)


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._controls = vocabulary.control_tokens
        self._control_pattern = re.compile(f"({_any_of(self._controls)})")
        self._control_starts = {t[:n] for t in self._controls for n in range(1, len(t))}
        self._longest_control = max(map(len, self._controls), default=0)

    def reading(self, most_tokens: float = math.inf) -> Reading:
        return Reading(self._vocabulary.encode, most_tokens)

    def encode_raw(self, text: str, reading: Reading | None = None) -> list[int]:
        """Tokenizes a caller's own template: control tokens count, and BOS is never doubled."""
        ids = self._encode(text, reading or self.reading())
        leading = self._vocabulary.leading_ids
        return ids if ids[: len(leading)] == leading else leading + ids

    def encode_rendered(
        self, render: Callable[..., str], variables: dict[str, Any], reading: Reading
    ) -> list[int]:
        """Tokenizes `render(**variables)`, where control tokens count only if `render` wrote them.

        Text in `variables` that looks like one has a mark put into it until it is rendered.
        """
        text = render(**{name: self._break_all(value) for name, value in variables.items()})
        return self._encode(text, reading)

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

    def _encode(self, text: str, reading: Reading) -> list[int]:
        parts = self._control_pattern.split(text)
        controls = [None, *(self._controls[part] for part in parts[1::2]), None]
        backwards: list[int] = []  # From the end, which is the part that truncation keeps.
        # Each run between control tokens is tokenized whole: merges cross any other cut, and
        # SentencePiece starts every text with a space.
        for run, (after, before) in zip(
            parts[::-2], itertools.pairwise(controls[::-1]), strict=True
        ):
            if after:
                backwards.append(after.id)
            run = run.replace(_MARK, "")
            if before and before.strips_right:
                run = run.lstrip(_ASCII_SPACE)
            if after and after.strips_left:
                run = run.rstrip(_ASCII_SPACE)
            if run:
                scheme = self._vocabulary.space_scheme
                if scheme == "always" or (scheme == "first" and not before):
                    run = run if run.startswith(" ") else f" {run}"
                backwards += reversed(reading.encode(run, len(backwards)))
        return backwards[::-1]


def _any_of(tokens: Iterable[str]) -> str:
    return _as_tree(sorted(token for token in tokens if len(token) > 1)) or "(?!)"


def _as_tree(texts: list[str]) -> str:
    """A pattern for the longest of these sorted texts. It is as quick for thousands as for ten."""
    branches = [
        first and re.escape(first) + _as_tree([text[1:] for text in group])
        for first, group in itertools.groupby(texts, key=lambda text: text[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})" if len(branches) > 1 else "".join(branches)
