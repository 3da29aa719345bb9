"""Twenty JSON Schemas that use most of the enforced keywords, keyed by what each describes."""

from typing import Any

Schema = dict[str, Any]

_TEXT = {"type": "string"}
_NAME = {"type": "string", "minLength": 1, "maxLength": 24}
_FLAG = {"type": "boolean"}


def _record(**properties: Schema) -> Schema:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _list(items: Schema, least: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def _range(kind: str, low: float, high: float) -> Schema:
    return {"type": kind, "minimum": low, "maximum": high}


def _format(name: str) -> Schema:
    return {"type": "string", "format": name}


SCHEMAS: dict[str, Schema] = {
    "a person": _record(name=_NAME, age=_range("integer", 0, 120), married=_FLAG),
    "a review's sentiment": _record(label={"enum": ["positive", "neutral", "négatif", None]}),
    "a book": _record(title=_TEXT, author=_TEXT, year={"type": "integer"}),
    "a list of fruits": _list(_NAME, 2, 5),
    "a place on a map": _record(lat=_range("number", -90, 90), lon=_range("number", -180, 180)),
    "a meeting": _record(day=_format("date"), starts=_format("date-time"), room=_NAME),
    "a server": _record(id=_format("uuid"), address=_format("ipv4"), up=_FLAG),
    "a contact": _record(name=_NAME, email=_format("email") | {"maxLength": 40}),
    "a product code": _record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    "an order": _record(
        lines=_list(_record(item=_NAME, count=_range("integer", 1, 9)), 1, 3), paid=_FLAG
    ),
    "a family tree": _record(name=_NAME, children=_list({"$ref": "#"}, 0, 2)),
    "a journey": _record(start={"$ref": "#/$defs/stop"}, end={"$ref": "#/$defs/stop"})
    | {"$defs": {"stop": _record(city=_NAME, hour=_range("integer", 0, 23))}},
    "a shape": {
        "oneOf": [
            _record(kind={"const": "circle"}, radius=_range("integer", 1, 99)),
            _record(kind={"const": "box"}, sides=_list(_range("integer", 1, 99), 2, 2)),
        ]
    },
    "a setting": _record(key=_NAME, value={"anyOf": [_NAME, _FLAG, {"type": "null"}]}),
    "a row of a table": {"prefixItems": [_NAME, {"type": "integer"}, _FLAG], "items": False}
    | {"type": "array", "minItems": 3},
    "the scores of a game": {"type": "object", "additionalProperties": _range("integer", 0, 100)}
    | {"minProperties": 1, "maxProperties": 4},
    "a profile": _record(user=_NAME, motto=_TEXT, admin=_FLAG) | {"required": ["user"]},
    "a price": _record(
        cents={"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0, "maximum": 10_000},
        currency={"enum": ["€", "$", "¥"]},
    ),
    "an employee": {
        "allOf": [
            {"type": "object", "properties": {"name": _NAME}, "required": ["name"]},
            {"properties": {"team": {"type": ["string", "null"]}}, "required": ["team"]},
        ]
    },
    "a weather report": {"type": "object"},
}
