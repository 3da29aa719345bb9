"""Turns what a request asks for into llguidance's own form.

A caller decides how long this takes, so it runs in the trial's process, under its limits.
"""

import json
import re
from typing import Literal, NamedTuple

from llguidance import LLMatcher

from warmlane_engine.constraints.gbnf.lark import lark_of
from warmlane_engine.constraints.gbnf.parser import is_gbnf
from warmlane_engine.constraints.schemas.rewrite import rewrite

_MOST_UNENFORCED_BYTES = 256 * 2**10


class Source(NamedTuple):
    field: str  # Of the request, for messages.
    syntax: Literal["json_schema", "regex", "grammar"]
    text: str
    token_ids: tuple[tuple[str, int], ...] = ()  # Of the special tokens that GBNF may name.
    end_ids: tuple[int, ...] = ()  # Set when it is compiled.
    # The rest is for a grammar that we wrote from several fields.
    fields_by_line: tuple[str, ...] = ()
    schemas: tuple[tuple[str, str], ...] = ()  # Each field, and its text.
    # The lines that lack their `%json`, each with the property that it is for, or None for all.
    json_lines: tuple[tuple[int, str | None], ...] = ()


class TranslationError(Exception):
    """Its arguments are the cause, and the field that has it."""


def translate(source: Source) -> tuple[str, tuple[str, ...]]:
    """Returns the grammar, and the keywords that it does not enforce, as Finish lists them."""
    unenforced: dict[str, None] = {}

    def schema_text(field: str, text: str, key: str | None) -> str:
        root = json.loads(text)
        try:
            schema, pointers = rewrite(root, root if key is None else root["properties"][key])
        except ValueError as error:
            raise TranslationError(str(error), field) from None
        unenforced.update((f"{field}#{pointer}", None) for pointer in pointers)
        if sum(len(place.encode()) for place in unenforced) > _MOST_UNENFORCED_BYTES:
            cause = "the list of keywords that a grammar cannot hold is over 256 KiB"
            raise TranslationError(cause, field)
        return json.dumps(schema)

    if source.syntax == "regex":
        grammar = LLMatcher.grammar_from_regex(source.text)
    elif source.syntax == "json_schema":
        grammar = LLMatcher.grammar_from_json_schema(schema_text(source.field, source.text, None))
    else:
        lines, schemas = _lark(source).split("\n"), dict(source.schemas)
        for line, key in source.json_lines:
            field = source.fields_by_line[line]
            lines[line] += f"%json {schema_text(field, schemas[field], key)}"
        grammar = LLMatcher.grammar_from_lark("\n".join(lines))
    return grammar, tuple(unenforced)


def _lark(source: Source) -> str:
    looks_like_gbnf = is_gbnf(source.text)
    if not looks_like_gbnf and re.search(r"(?m)^\s*(%llguidance\b|start\s*:)", source.text):
        return source.text
    try:
        return lark_of(source.text, dict(source.token_ids), source.end_ids)
    except ValueError as error:
        lead = "" if looks_like_gbnf else "it has no rule start, as Lark would, and is not GBNF: "
        raise TranslationError(f"{lead}{error}", source.field) from None
