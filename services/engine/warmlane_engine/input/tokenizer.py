"""Text to token ids, with control tokens matched only where we mean them to be."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from warmlane_engine.backend.vocabulary import Vocabulary

_ASCII_SPACE = " \t\n\r\v\f"
# Lone surrogates cannot arrive in a protobuf string, so these marks are never a caller's. One hides
# a control token from us. The other cuts a user-defined token in two, so that llama.cpp misses it.
_MARK, _CUT = "\udb7e", "\udb7f"
_ESCAPED = {ascii(mark)[1:-1]: mark for mark in (_MARK, _CUT)}  # As Python's repr writes them.
_LOOKS_LIKE_MARKUP = re.compile(r"<[|\uff5c].*>|<.*[|\uff5c]>|</?(tool|think).*>")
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
    def __init__(
        self,
        vocabulary: Vocabulary,
        markup: str = "",
        separators: Iterable[str] = (),
        switches: Iterable[str] = (),
    ) -> None:
        """A user-defined token counts as markup if it looks like it, or if `markup` has it.

        The template cuts a text at `separators`, and deletes `switches` from it.
        """
        self._vocabulary = vocabulary
        self._controls = vocabulary.control_tokens
        self._control_pattern = re.compile(f"({_any_of(self._controls)})")
        self._user_markup = {
            text
            for text in vocabulary.user_ids
            if text[:1] in "<[\uff5c" and (text in markup or _LOOKS_LIKE_MARKUP.fullmatch(text))
        }
        guarded = [*_ESCAPED, *self._controls, *self._user_markup, *separators]
        self._guarded_pattern = re.compile(_any_of(guarded))
        self._guarded_starts = {t[:n]: self._mark_for(t) for t in guarded for n in range(1, len(t))}
        # Deleting one from within a word would change the word, and could make markup of it.
        switch = _any_of(switches)
        self._switch_in_word = re.compile(rf"(?={switch})(?:(?<=\S).|(?={switch}\S).)")
        self._longest_guarded = max(map(len, guarded))

    def reading(self, most_tokens: float = math.inf) -> Reading:
        return Reading(self._vocabulary.encode, most_tokens)

    def encode_raw(self, text: str, reading: Reading | None = None) -> list[int]:
        """Tokenizes a caller's own template: control tokens count, and BOS is never doubled."""
        ids = self._encode(text, reading or self.reading())
        leading = self._vocabulary.leading_ids
        return ids if ids[: len(leading)] == leading else leading + ids

    def encode_rendered(self, text: str, reading: Reading) -> list[int]:
        """Tokenizes a template's output. The caller's text in it must have been escaped."""
        for escaped, mark in _ESCAPED.items():
            text = text.replace(escaped, mark)
        return self._encode(text, reading)

    def encode_markup(self, text: str) -> list[int]:
        """Tokenizes our own text, as it would be in the middle of an answer."""
        ids, reading = [], self.reading()
        for index, part in enumerate(self._control_pattern.split(text)):
            ids += [self._controls[part].id] if index % 2 else self._go_on(part, reading, 0)
        return ids

    def escape(self, value: Any) -> Any:
        """Puts marks into a JSON value's strings, so that none of them can be read as markup."""
        if isinstance(value, dict):
            return {self._escape_text(key): self.escape(v) for key, v in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return self._escape_text(value) if isinstance(value, str) else value

    def _escape_text(self, text: str) -> str:
        while self._guarded_pattern.search(text):  # Again, in case two of them overlap.
            text = self._guarded_pattern.sub(
                lambda m: m[0][0] + self._mark_for(m[0]) + m[0][1:], text
            )
        text = self._switch_in_word.sub(lambda first: first[0] + _MARK, text)
        # What follows in the template could complete a token that the text begins.
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest_guarded), end):
            if mark := self._guarded_starts.get(text[start:end]):
                return text[:end] + mark + text[end:]
        return text

    def _mark_for(self, token: str) -> str:
        return _CUT if token in self._user_markup else _MARK

    def _go_on(self, text: str, reading: Reading, tokens_so_far: int) -> list[int]:
        """Tokenizes text after other text, without the space that SentencePiece would put first."""
        line_end, ids = reading.encode("\n", 0), reading.encode(f"\n{text}", tokens_so_far)
        is_apart = ids[: len(line_end)] == line_end
        return ids[len(line_end) :] if is_apart else reading.encode(text, tokens_so_far)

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
                first, *others = run.split(_CUT)
                for part in reversed(others):
                    backwards += reversed(self._go_on(part, reading, len(backwards)))
                backwards += reversed(reading.encode(first, len(backwards)))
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
