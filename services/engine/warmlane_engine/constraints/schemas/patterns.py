"""Turns a schema's patterns into regexes that llguidance reads."""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any, Literal

from llguidance import LLMatcher

from warmlane_engine.constraints.schemas.automaton import plain_regex

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def probe(schema: dict[str, Any]) -> Literal["fits", "empty", "refused"]:
    """What llguidance makes of a schema."""
    return _probe(json.dumps(schema))


@functools.cache
def _probe(text: str) -> Literal["fits", "empty", "refused"]:
    fault = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text))
    return "empty" if "Unsatisfiable schema" in fault else "refused" if fault else "fits"


@functools.cache
def regexes_of(pattern: str) -> list[str | None]:
    """A text fits the pattern if it fits all of these. None stands for a part that is lost."""
    if _is_plain(pattern):
        return [pattern]
    if len(parts := _split(pattern)) > 1:
        return [regex for part in parts for regex in regexes_of(part)]
    if regex := _rewrite(pattern):
        return [regex]
    # A match at the start is a match, and there the look-aheads can be taken one at a time.
    return regexes_of(f"^{pattern}") if pattern.startswith(("(?=", "(?!")) else [None]


def one_regex(patterns: list[str]) -> str | None:
    """For the texts that fit all of the patterns."""
    if len(patterns) == 1 and _is_plain(patterns[0]):
        return patterns[0]
    return _rewrite("^" + "".join(rf"(?=[\s\S]*(?:{pattern}))" for pattern in patterns))


def opposite(pattern: str) -> str:
    return rf"^(?![\s\S]*(?:{pattern}))"


def one_of(texts: Iterable[str]) -> str:
    return f"^(?:{'|'.join(map(re.escape, texts))})$"


def can_match(patterns: Iterable[str], **keywords: Any) -> bool:
    """Whether a string with these keywords could fit all of the patterns. True if in doubt."""
    parts = [{"pattern": regex} for each in patterns for regex in regexes_of(each) if regex]
    return probe({"type": "string", **keywords, "allOf": parts}) != "empty"


def _is_plain(pattern: str) -> bool:
    return probe({"type": "string", "pattern": pattern}) != "refused"


def _rewrite(pattern: str) -> str | None:
    regex = plain_regex(pattern)
    return regex if regex and _is_plain(regex) else None


def _split(pattern: str) -> list[str]:
    """Makes a pattern of each look-ahead that follows `^`, since one automaton for all is large."""
    depth, start, looks = 0, 1, []
    for token in _TOKEN.finditer(pattern):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 0 and token[0] == "|":
            return [pattern]
        if depth == 0 and token[0] == ")" and pattern.startswith(("(?=", "(?!"), start):
            look, start = pattern[start : token.end()], token.end()
            looks.append(f"^(?:{look[3:]}" if look[2] == "=" else f"^{look}")
    is_repeated = pattern.startswith(("*", "+", "?", "{"), start)
    if not pattern.startswith("^") or is_repeated or (len(looks) == 1 and not pattern[start:]):
        return [pattern]
    return [f"^{pattern[start:]}", *looks]
