"""The keywords of objects."""

import itertools
from collections.abc import Callable
from typing import Any

from warmlane_engine.constraints.schemas import patterns
from warmlane_engine.constraints.schemas.document import Document, Json, Schema
from warmlane_engine.constraints.schemas.parts import Parts, counts_of, every, names_in

_MOST_KEY_SETS = 128

Write = Callable[[list[Any]], Schema]
"""Returns llguidance's schema for the values that fit all of these."""
Strings = Callable[[list[Any]], list[Json]]
"""Returns a schema for each kind of string that fits all of these."""


class Objects:
    """Writes the schema of the objects that fit the parts."""

    def __init__(self, parts: Parts, document: Document, write: Write, strings: Strings) -> None:
        self._parts = parts
        self._document = document
        self._write = write
        self._strings = strings
        self._names = every(parts, "propertyNames")
        self._patterns = names_in(parts, "patternProperties")
        for pattern in self._patterns:
            if not all(patterns.regexes_of(pattern)):
                self._give_up("patternProperties", "additionalProperties")

    def schemas(self) -> list[Json]:
        required = names_in(self._parts, "required")
        keys = [*names_in(self._parts, "properties"), *required]
        values = {key: self._value_of(key) for key in keys}
        key_rules = []  # Each has the patterns that a key must fit.
        if self._patterns or self._takes_any_key(sum(v is not False for v in values.values())):
            for option in self._strings(self._names):
                listed, rule = self._read_keys(option)
                values |= {key: self._value_of(key) for key in listed}
                key_rules += [] if rule is None else [rule]
        if any(values[key] is False for key in required):
            return []
        schema = {"type": "object", "properties": values, "required": required}
        return self._counted(schema | self._other_keys(key_rules, list(values)))

    def _takes_any_key(self, listed_count: int) -> bool:
        if rest := every(self._parts, "additionalProperties"):
            return False not in rest
        callers = tuple(filter(self._document.is_callers, self._parts))
        if not (every(callers, "properties") or self._patterns):
            return True
        return not self._patterns and counts_of(self._parts, "Properties")[0] > listed_count

    def _read_keys(self, option: Json) -> tuple[list[str], list[str] | None]:
        """The keys that a string's schema lists, or else the patterns that say the same."""
        held: Parts = tuple(option.get("allOf", ()))
        if listed := names_in(held, "enum"):
            return listed, None
        if every(held, "format"):
            self._give_up("propertyNames")
        rule, (least, most) = every(held, "pattern"), counts_of(held, "Length")
        if least or most is not None:
            rule.append(rf"^[\s\S]{{{least},{'' if most is None else most}}}$")
        return [], rule

    def _value_of(self, key: str) -> Schema:
        if self._names and not self._strings([*self._names, {"const": key}]):
            return False
        matched = [each for each in self._patterns if patterns.can_match([each], const=key)]
        return self._value(matched, key)

    def _value(self, matched: list[str], key: str | None = None) -> Schema:
        schemas = []
        for part in self._parts:
            own = [s for each, s in part.get("patternProperties", {}).items() if each in matched]
            own += [part["properties"][key]] if key in part.get("properties", ()) else []
            schemas += own or [part.get("additionalProperties", True)]
        return self._write(schemas)

    def _other_keys(self, key_rules: list[list[str]], listed: list[str]) -> Json:
        """llguidance wants patterns that exclude each other, so a key fits only one of them."""
        if [] in key_rules and not self._patterns:
            return {"additionalProperties": self._value([])}
        groups = [[pattern] for pattern in self._patterns] + [[]] * self._takes_any_key(0)
        found: dict[str, Schema] = {}
        for matched, rule in itertools.product(groups, key_rules):
            wanted = matched + rule
            if (value := self._value(matched)) is False or not patterns.can_match(wanted):
                continue
            # llguidance would hold a listed key to the schema of a pattern that it fits.
            clashes = [key for key in listed if not matched and patterns.can_match(rule, const=key)]
            others = [*(p for p in self._patterns if p not in matched), *found]
            others += [patterns.one_of(clashes)] if clashes else []
            unwanted = [patterns.opposite(p) for p in others if patterns.can_match([p, *wanted])]
            if (regex := patterns.one_regex(wanted + unwanted)) is None:
                if self._patterns:
                    self._give_up("patternProperties", "additionalProperties")
                self._give_up("propertyNames")
                return {"additionalProperties": True if self._patterns else value}
            if patterns.can_match([regex]):
                found[regex] = value
        return {"patternProperties": found, "additionalProperties": False}

    def _counted(self, schema: Json) -> list[Json]:
        """llguidance counts keys only if none is optional, so each set of them gets a schema."""
        least, most = counts_of(self._parts, "Properties")
        values, required = schema["properties"], schema["required"]
        optional = [key for key in values if key not in required and values[key] is not False]
        is_open = schema["additionalProperties"] is not False or schema.get("patternProperties")
        if is_open and least - len(required) > 1:
            self._give_up("minProperties")  # A key that is written twice is counted twice.
        if most is not None and not is_open and most >= len(required) + len(optional):
            most = None
        if least <= len(required) and most is None:
            return [schema]
        counts = {"minProperties": least} | ({} if most is None else {"maxProperties": most})
        fewest, room = least - len(required), None if most is None else most - len(required)
        if not is_open and optional and fewest <= 1 and room in (None, 1):  # It can do these.
            return [schema | counts]
        sizes = range(
            0 if is_open else max(fewest, 0), 1 + (len(optional) if room is None else room)
        )
        sets = (s for n in sizes[: len(optional) + 1] for s in itertools.combinations(optional, n))
        if len(chosen := list(itertools.islice(sets, _MOST_KEY_SETS + 1))) > _MOST_KEY_SETS:
            self._give_up("minProperties", "maxProperties")
            return [schema]
        return [
            schema
            | counts
            | {"required": [*required, *keys]}
            | {"properties": values | {key: False for key in optional if key not in keys}}
            for keys in chosen
        ]

    def _give_up(self, *keywords: str) -> None:
        for part, keyword in itertools.product(self._parts, keywords):
            if keyword in part:
                self._document.give_up(part, keyword)
