"""Writes a grammar, in llguidance's Lark, for calls in a model's own format."""

import json
import re
from collections.abc import Mapping
from typing import Any

from warmlane_engine.tools import patterns
from warmlane_engine.tools.formats import CallFormat
from warmlane_engine.tools.syntaxes import Envelope, Pairs
from warmlane_engine.tools.values import NOTES, Json, takes_no_arguments, types_of

_ANY_TEXT = "/(?s:.*)/"
_ID = "/[A-Za-z0-9]{1,9}/"
_BY_PROPERTY = NOTES | {"properties", "required", "additionalProperties", "$defs", "definitions"}
_MOST_PROPERTIES = 64
_OPTIONAL_STRING = [{"type": "string"}, {"type": "null"}]  # As pydantic writes it.


class CallGrammar:
    """Collects rules, each with the field of the request that it comes from."""

    def __init__(self, calls: CallFormat, special_ids: Mapping[str, int]) -> None:
        self.rules: list[tuple[str, str]] = []
        self.schemas: dict[str, Json] = {}  # By field.
        self.json_lines: list[tuple[int, str | None]] = []  # As Source has them.
        self._format = calls
        self._special_ids = special_ids
        self._specials = re.compile(f"({'|'.join(map(re.escape, special_ids)) or '(?!)'})")
        self._arguments: dict[str, str] = {}  # The rule for each tool's, by its name.

    def add_tool(self, field: str, name: str, schema: Json | None) -> None:
        """Without a schema, its arguments may be any that the format can express."""
        syntax, tail = self._format.syntax, self._format.tail
        if isinstance(syntax, Pairs) and schema is None:
            body = self._until(field, tail)
        elif isinstance(syntax, Pairs) and schema:
            body = f"{self._pairs(field, syntax, schema)} {self.literal(tail)}"
        else:
            body = self.json(field, schema or {"type": "object"})
            if isinstance(syntax, Envelope):
                body = f'{self.literal(syntax.opening(name))} {body} "}}"'
        self._arguments[name] = self.rule(field, body)

    def one_call(self) -> str:
        """It leaves out what follows JSON's last brace, which costs steps and tells nothing."""
        return self._call(self._format.opening + self._format.head)

    def calls(self, start: str | None = None) -> str:
        """One or more calls. `start` is what comes before the first one's arguments."""
        calls = self._format
        tail = "" if isinstance(calls.syntax, Pairs) else self.literal(calls.tail)
        first = self._call(calls.opening + calls.head if start is None else start)
        more = (
            f"({self._call(calls.separator + calls.head)} {tail})*"
            if calls.markers != {"": ""}
            else ""
        )
        return f"{first} {tail} {more} {self.literal(calls.closing)}"

    def text_or_calls(self) -> str:
        """Any text, but from a call's marker on only calls."""
        if "" in self._format.markers:
            return rf"/\s*([^{{\s](?s:.*))?/ | {self.calls()}"
        others = [f"<[{i}]>" for t, i in self._special_ids.items() if t not in self._format.markup]
        starts = []
        for marker, start in self._format.markers.items():
            # A model can also spell a special token out, and that is read as a call too.
            spelled = self.rule("tools", f"{_ANY_TEXT} {_quoted(marker)}", "[lazy]")
            rest = self.rule("tools", self.calls(start.partition(marker)[2]))
            starts.append(f"{spelled} {rest}")
            if self._specials.search(marker):
                starts.append(f"{self._until('tools', marker)} {rest}")
        wrapped = f"({_ANY_TEXT} ({' | '.join(others)}))* " if others else ""
        return f"{wrapped}({' | '.join([_ANY_TEXT, *starts])})"

    def json(self, field: str, schema: Json, key: str | None = None) -> str:
        """A rule for the schema, or for one of its properties. Its body is written later."""
        self.schemas[field] = schema
        self.json_lines.append((len(self.rules), key))
        return self.rule(field, "")

    def rule(self, field: str, body: str, options: str = "") -> str:
        self.rules.append((field, f"r{len(self.rules)}{options}: {body}"))
        return f"r{len(self.rules) - 1}"

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._special_ids[part]}]>" if index % 2 else _quoted(part)
            for index, part in enumerate(self._specials.split(text))
            if part
        )

    def _call(self, head: str) -> str:
        options = []
        for name, arguments in self._arguments.items():
            parts = patterns.fill(head, name=name).split("$id")
            options.append(f"{f' {_ID} '.join(map(self.literal, parts))} {arguments}")
        return f"({' | '.join(options)})"

    def _until(self, field: str, end: str) -> str:
        """Any text up to the first `end`, and `end`."""
        first, *rest = self._specials.split(end.strip(), maxsplit=1)
        trailing = end[len(end.rstrip()) :]
        if not first:
            return f"{_ANY_TEXT} {self.literal(end.lstrip())}"
        lazy = self.rule(field, f"{_ANY_TEXT} {_quoted(first)}", "[lazy]")
        return f"{lazy} {self.literal(''.join(rest) + trailing)}"

    def _pairs(self, field: str, syntax: Pairs, schema: Json) -> str:
        """Required arguments come first. A schema that pairs cannot hold gets a JSON object."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not _fits_pairs(syntax, schema):
            return self.json(field, schema)
        pairs = {key: self._pair(field, syntax, key, schema) for key in properties}
        needed = [pair for key, pair in pairs.items() if key in required]
        optional = [pair for key, pair in pairs.items() if key not in required]
        comma = self.literal(syntax.separator)

        def then(rest: list[str]) -> str:
            return " ".join(f"({comma} {pair})?" for pair in rest)

        if needed or not (comma and optional):
            return f"{f' {comma} '.join(needed)} {then(optional)}"
        return f"({' | '.join(f'{p} {then(optional[n + 1 :])}' for n, p in enumerate(optional))})?"

    def _pair(self, field: str, syntax: Pairs, key: str, root: Json) -> str:
        schema, end = root["properties"][key], self.literal(syntax.end)
        if is_bare := _is_bare(syntax, schema, root):
            if "enum" in schema:
                options = (self.literal(syntax.spell(each) + syntax.end) for each in schema["enum"])
                value = f"({' | '.join(options)})"
            else:
                value = (
                    f"{self.literal(syntax.quote)} {self._until(field, syntax.quote or syntax.end)}"
                )
        else:
            value = f"{self.json(field, root, key)} {end}"
        return self.rule(field, f"{self.literal(syntax.before(key, is_bare))} {value}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _is_bare(syntax: Pairs, schema: Json, root: Json) -> bool:
    return bool(syntax.end or syntax.quote) and "string" in types_of(schema, root)


def _fits_pairs(syntax: Pairs, root: Json) -> bool:
    def fits(key: str, schema: Any) -> bool:
        if not (isinstance(schema, dict) and re.fullmatch(r"[\w.-]+", key)):
            return False
        if not _is_bare(syntax, schema, root):
            return True
        if schema.get("anyOf") == _OPTIONAL_STRING:
            return schema.keys() <= NOTES | {"anyOf"}
        options = schema.get("enum", [""])
        plain = isinstance(options, list) and options and all(type(o) is str for o in options)
        return bool(plain) and schema.keys() <= NOTES | {"enum"}

    properties, required = root.get("properties", {}), root.get("required", [])
    return (
        root.keys() <= _BY_PROPERTY
        and isinstance(properties, dict)
        and isinstance(required, list)
        and len(properties) <= _MOST_PROPERTIES
        and (bool(properties) or takes_no_arguments(root))
        and all(isinstance(key, str) and key in properties for key in required)
        and all(fits(key, schema) for key, schema in properties.items())
    )
