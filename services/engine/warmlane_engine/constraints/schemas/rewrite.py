"""Writes llguidance's schema. It may take fewer values than the caller's, but never others."""

import itertools
import json
from typing import Any

from warmlane_engine.constraints.schemas.choices import Choices
from warmlane_engine.constraints.schemas.document import TYPES, Document, Json, Schema
from warmlane_engine.constraints.schemas.objects import Objects
from warmlane_engine.constraints.schemas.parts import (
    Parts,
    counts_of,
    identity_of,
    items_of,
    type_of,
    types_of,
    values_of,
)
from warmlane_engine.constraints.schemas.scalars import scalar

# JSON on one line. Given free whitespace, a small model may write nothing else.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_MOST_INLINE_CHARACTERS = 200
_MOST_ORDERS = 400  # Enough for the lists without repeats of five values.


def rewrite(root: Json, start: Any) -> tuple[Json, list[str]]:
    """Returns the schema for `start`, a part of `root`, and pointers to what it leaves out."""
    writer = _Writer(document := Document(root))
    if (schema := writer.write([start])) is False:
        raise ValueError("no value fits the schema")
    # Beside free keys, a listed key could be written again with an escape, and take any value.
    options = _ONE_LINE | (_NO_UNICODE_ESCAPES if writer.mixes_keys else {})
    whole = {"allOf": [schema], "$defs": writer.definitions, "x-guidance": options}
    return whole, list(document.unenforced)


class _Writer:
    def __init__(self, document: Document) -> None:
        self.definitions: dict[str, Schema] = {}
        self.mixes_keys = False
        self._document = document
        self._choices = Choices(document)
        self._written: dict[tuple[int, ...], tuple[list[Any], Schema]] = {}

    def write(self, schemas: list[Any]) -> Schema:
        """For the values that fit all of the schemas."""
        schemas = [self._target(schema) for schema in schemas if schema is not True]
        key = tuple(dict.fromkeys(map(id, schemas)))
        if key not in self._written:
            name = str(len(self._written))
            reference = {"$ref": f"#/$defs/{name}"}
            self._written[key] = schemas, reference  # For a schema that holds itself.
            schema = self.definitions[name] = self._any_of(self._choices.of(schemas))
            if len(json.dumps(schema)) <= _MOST_INLINE_CHARACTERS:
                self._written[key] = schemas, schema
        return self._written[key][1]

    def _target(self, schema: Any) -> Any:
        """Skips a bare reference, so that all uses of a definition share one grammar."""
        is_bare = isinstance(schema, dict) and schema.keys() - {"title", "description"} == {"$ref"}
        if is_bare:
            self._document.check(schema)
        return self._document.follow(schema) if is_bare else schema

    def _any_of(self, alternatives: list[Parts]) -> Schema:
        if any(not any(parts) for parts in alternatives):
            return True
        options: list[Schema] = []
        for parts in alternatives:
            types = types_of(parts)
            for kind in (name for name in TYPES if name in types):
                if kind in ("object", "array"):
                    options += self._containers(kind, parts)
                elif kind != "integer" or "number" not in types:
                    options.append(scalar(kind, parts, self._document))
        options = list({json.dumps(option): option for option in options if option}.values())
        return {"anyOf": options} if len(options) > 1 else bool(options) and options[0]

    def _strings(self, schemas: list[Any]) -> list[Json]:
        alternatives = (parts for parts in self._choices.of(schemas) if "string" in types_of(parts))
        options = (scalar("string", parts, self._document) for parts in alternatives)
        return [option for option in options if isinstance(option, dict)]

    def _containers(self, kind: str, parts: Parts) -> list[Json]:
        cases = [parts]
        if (values := values_of(parts)) is not None:
            cases = [(_exactly(value), *parts) for value in values if type_of(value) == kind]
            lister = next(part for part in parts if part.keys() & {"const", "enum"})
            keyword = "const" if "const" in lister else "enum"
            self._document.derive([case[0] for case in cases], lister, keyword)
        if kind == "array":
            return [schema for case in cases for schema in self._arrays(case)]
        objects = (Objects(case, self._document, self.write, self._strings) for case in cases)
        schemas = [schema for each in objects for schema in each.schemas()]
        self.mixes_keys |= any(s["properties"] and s["additionalProperties"] for s in schemas)
        return schemas

    def _arrays(self, parts: Parts) -> list[Json]:
        (least, most), given = counts_of(parts, "Items"), list(map(items_of, parts))
        count = max((len(first) for first, _ in given), default=0)
        *first, rest = (
            self.write([own[n] if n < len(own) else others for own, others in given])
            for n in range(count + 1)
        )
        if False in (items := [*first, rest]):
            most = items.index(False) if most is None else min(most, items.index(False))
        if most is not None and least > most:
            return []
        unique = [part for part in parts if part.get("uniqueItems")]
        if unique and (most is None or most > 1):
            if (orders := self._orders(items, least, most)) is not None:
                return [{"const": order} for order in orders]
            for part in unique:
                self._document.give_up(part, "uniqueItems")
        schema = {"type": "array", "prefixItems": first, "items": rest, "minItems": least}
        return [schema if most is None else schema | {"maxItems": most}]

    def _orders(self, items: list[Schema], least: int, most: int | None) -> list[list[Any]] | None:
        """Every list without a repeat, if there are few. The last schema is for all later items."""
        orders: list[list[Any]] = []
        longest: list[list[Any]] = [[]]
        for length in itertools.count():
            orders += longest if length >= least else []
            if length == most or not longest:
                break
            values = self._listed(items[min(length, len(items) - 1)])
            if values is None or len(orders) + len(longest) * (len(values) - length) > _MOST_ORDERS:
                return None
            longest = [
                [*order, value]
                for order in longest
                for value in values
                if identity_of(value) not in map(identity_of, order)
            ]
        return orders

    def _listed(self, schema: Schema | None) -> list[Any] | None:
        """The values of a schema that we wrote, if it lists them."""
        match schema:
            case {"$ref": str(reference)}:
                return self._listed(self.definitions.get(reference.rpartition("/")[2]))
            case {"anyOf": list(options)}:
                lists = [self._listed(option) for option in options]
                return None if None in lists else [v for values in lists for v in values or ()]
            case {"allOf": [{"enum": list(values)}]}:
                return values
            case {"type": "boolean" | "null" as kind}:
                return [None] if kind == "null" else [True, False]
        return None


def _exactly(value: Json | list[Any]) -> Json:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": each} for key, each in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
