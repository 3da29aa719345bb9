"""Writes the opposite of a schema without `not`, for the keywords that have one."""

import itertools
from typing import Any

from warmlane_engine.constraints.schemas import patterns
from warmlane_engine.constraints.schemas.document import ASSERTIONS, TYPES, Document, Json, Schema
from warmlane_engine.constraints.schemas.parts import type_of, types_of

_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_BOUNDS |= {exclusive: inclusive for inclusive, exclusive in _BOUNDS.items()}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}


class NoOppositeError(Exception):
    pass


def opposite(schema: Any, document: Document, within: tuple[int, ...] = ()) -> Schema:
    if isinstance(schema, bool):
        return not schema
    document.check(schema)
    if id(schema) in within:
        raise NoOppositeError

    def flip(inner: Any) -> Schema:
        return opposite(inner, document, (*within, id(schema)))

    ways: list[Schema] = []  # To break the schema.
    for keyword, value in schema.items():
        match keyword:
            case "not":
                # The schema itself would count as evaluated, for `unevaluatedProperties`.
                ways.append(flip(flip(value)))
            case "$ref":
                ways.append(flip(document.follow(schema)))
            case "allOf":
                ways += map(flip, value)
            case "anyOf":
                ways.append({"allOf": list(map(flip, value))})
            case "properties":
                ways += (
                    {"type": "object", "required": [key], "properties": {key: flip(inner)}}
                    for key, inner in value.items()
                )
            case _ if keyword in ASSERTIONS:
                ways += _ways_to_break(keyword, value)
    return {"anyOf": ways}


def _ways_to_break(keyword: str, value: Any) -> list[Json]:
    match keyword[:3], keyword[3:]:
        case "min", what if what in _COUNTED:
            return [{"type": _COUNTED[what], f"max{what}": value - 1}] if value else []
        case "max", what if what in _COUNTED:
            return [{"type": _COUNTED[what], f"min{what}": value + 1}]
    match keyword:
        case "type":
            types = types_of(({"type": value},))
            if "integer" not in types or "number" in types:
                return [{"type": [name for name in TYPES if name not in types]}]
        case "required":
            return [{"type": "object", "properties": {key: False}} for key in value]
        case "const" | "enum":
            return _other_values([value] if keyword == "const" else value)
        case "pattern" if all(patterns.regexes_of(other := patterns.opposite(value))):
            return [{"type": "string", "pattern": other}]
        case _ if keyword in _BOUNDS and not isinstance(value, bool):
            return [{"type": "number", _BOUNDS[keyword]: value}]
    raise NoOppositeError


def _other_values(values: list[Any]) -> list[Json]:
    types = set(map(type_of, values))
    if types & {"object", "array"}:
        raise NoOppositeError
    ways: list[Json] = []
    if "boolean" in types:
        ways.append({"enum": [b for b in (True, False) if not any(v is b for v in values)]})
    if texts := [value for value in values if isinstance(value, str)]:
        ways.append({"type": "string", "pattern": patterns.opposite(patterns.one_of(texts))})
    if numbers := sorted(value for value in values if type(value) in (int, float)):
        types |= {"integer", "number"}
        for low, high in itertools.pairwise([None, *numbers, None]):
            bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
            ways.append({"type": "number"} | {k: v for k, v in bounds.items() if v is not None})
    return [*ways, {"type": [name for name in TYPES if name not in types]}]
