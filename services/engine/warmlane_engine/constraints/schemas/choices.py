"""Multiplies out the keywords that combine schemas, into alternatives that have none of them."""

from collections.abc import Iterable, Iterator
from typing import Any

from warmlane_engine.constraints.schemas.document import Document, Json, Schema
from warmlane_engine.constraints.schemas.negation import NoOppositeError, opposite
from warmlane_engine.constraints.schemas.parts import (
    Parts,
    every,
    identity_of,
    items_of,
    listed_for,
    names_in,
    types_of,
    values_of,
)

_MOST_ALTERNATIVES = 256
_CONTAINED_WITHIN = 8  # The item that `contains` asks for is among so many first ones.

_Factor = tuple[list[Parts], Json, str]
"""Alternatives, with the part and the keyword that they come from. No keyword: it must hold."""


class Choices:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._factors: dict[int, tuple[Json, list[_Factor] | None]] = {}

    def of(self, schemas: Iterable[Any]) -> list[Parts]:
        """A value fits all of the schemas if it fits one of these alternatives."""
        return self._multiply([factor for each in schemas for factor in self._factors_of(each)])

    def _multiply(self, factors: list[_Factor]) -> list[Parts]:
        product: list[Parts] = [()]
        for options, part, keyword in {id(factor): factor for factor in factors}.values():
            counts = len(product), len(options)
            if keyword and min(counts) > 1 and counts[0] * counts[1] > _MOST_ALTERNATIVES:
                self._document.give_up(part, keyword)
            else:
                joined = (
                    tuple({id(p): p for p in a + b}.values()) for a in product for b in options
                )
                product = list(filter(_is_possible, joined))
        return product

    def _factors_of(self, schema: Any) -> list[_Factor]:
        if isinstance(schema, bool):
            return [] if schema else [([], {}, "")]
        if id(schema) not in self._factors:
            self._document.check(schema)
            self._factors[id(schema)] = schema, None
            factors = list({id(factor): factor for factor in self._expand(schema)}.values())
            if schema.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
                options = [self._with_unevaluated(schema, p) for p in self._multiply(factors)]
                factors = [(options, schema, "")]
            self._factors[id(schema)] = schema, factors
        if (known := self._factors[id(schema)][1]) is None:
            raise ValueError("a $ref leads back to itself, so no token fits")
        return known

    def _expand(self, schema: Json) -> Iterator[_Factor]:
        """Keeps the order of the keywords, which decides the order of an object's keys."""
        own: _Factor = [(schema,)], schema, ""
        for keyword, value in schema.items():
            match keyword:
                case "properties":
                    yield own
                case "$ref":
                    yield from self._factors_of(self._document.follow(schema))
                case "allOf":
                    yield from (factor for each in value for factor in self._factors_of(each))
                case "$dynamicRef" | "$recursiveRef":
                    self._document.give_up(schema, keyword)
            try:
                for options in self._as_any_of(schema, keyword):
                    self._document.derive(options, schema, keyword)
                    yield [parts for each in options for parts in self.of([each])], schema, keyword
            except NoOppositeError:
                self._document.give_up(schema, keyword)
        yield own

    def _as_any_of(self, schema: Json, keyword: str) -> Iterator[list[Schema]]:
        """Lists that say what the keyword does: a value must fit one schema of each."""
        value = schema[keyword]
        match keyword:
            case "anyOf":
                yield value
            case "oneOf":
                yield self._one_of(schema)
            case "not":
                yield [opposite(value, self._document)]
            case "if" if schema.keys() & {"then", "else"}:
                otherwise = [opposite(value, self._document), schema.get("else", True)]
                yield [{"allOf": [value, schema.get("then", True)]}, {"allOf": otherwise}]
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for key, then in value.items():
                    then = {"required": then} if isinstance(then, list) else then
                    present = {"type": "object", "required": [key], "allOf": [then]}
                    yield [{"properties": {key: False}}, present]
            case "contains":
                if "maxContains" in schema:
                    self._document.give_up(schema, "maxContains")
                if (least := schema.get("minContains", 1)) > 1:
                    self._document.give_up(schema, "minContains")
                if least:
                    yield [
                        {"prefixItems": [True] * n + [value], "minItems": n + 1}
                        for n in range(_CONTAINED_WITHIN)
                    ]

    def _one_of(self, schema: Json) -> list[Schema]:
        """Narrows each branch until it leaves out the others."""
        branches = [(branch, self.of([branch])) for branch in schema["oneOf"]]
        # The two usual kinds are told at a glance, since they can have hundreds of branches.
        everything = [parts for _, alternatives in branches for parts in alternatives]
        if _are_apart(map(values_of, everything)):
            return list(schema["oneOf"])
        if all(types_of(parts) == {"object"} for parts in everything):
            for key in names_in(everything[0], "properties"):
                if _are_apart(self._tags(parts, key) for parts in everything):
                    return [{"allOf": [branch], "required": [key]} for branch, _ in branches]
        options: list[Schema] = []
        for index, (_, alternatives) in enumerate(branches):
            for parts in alternatives:
                narrowings: dict[str, Schema] = {}
                for other, theirs in branches[:index] + branches[index + 1 :]:
                    found: list[Any] = [self._apart(parts, each) for each in theirs]
                    try:
                        found = [opposite(other, self._document)] if None in found else found
                    except NoOppositeError:
                        self._document.give_up(schema, "oneOf")
                    narrowings |= {repr(each): each for each in found if each is not None}
                # The parts are multiplied out already, and must not be again.
                chosen: Json = {}
                self._factors[id(chosen)] = chosen, [([parts], schema, "")]
                options.append({"allOf": [chosen, *narrowings.values()]})
        return options

    def _apart(self, ours: Parts, theirs: Parts) -> Schema | None:
        """What a value of ours needs so that it is none of theirs, if that is easy to say."""
        if not (common := types_of(ours + theirs)):
            return True
        if "object" not in common:
            return None
        listed, required = names_in(ours, "properties"), names_in(ours, "required")
        for key in listed:
            if _are_apart(self._tags(parts, key) for parts in (ours, theirs)):
                return {"type": "object", "required": [key]}
        for part in theirs:
            is_closed = (
                part.get("additionalProperties") is False and "patternProperties" not in part
            )
            if is_closed and set(required) - set(part.get("properties", ())):
                return {"type": "object"}
        for key in names_in(theirs, "required"):
            if listed and key not in listed + required:
                return {"type": "object", "properties": {key: False}}
        return None

    def _tags(self, parts: Parts, key: str) -> list[Any] | None:
        """A tag is then required even if it has a default, since pydantic picks a branch by it."""
        return values_of(self._plain(listed_for(parts, key)))

    def _plain(self, schemas: list[Any]) -> Parts:
        """The schemas and what they refer to, without a look at their alternatives."""
        parts = tuple(schema for schema in schemas if isinstance(schema, dict))
        for part in parts:
            self._document.check(part)
        targets = [self._document.follow(part) for part in parts if "$ref" in part]
        return parts + self._plain(targets) if targets else parts

    def _with_unevaluated(self, schema: Json, parts: Parts) -> Parts:
        seen = tuple(filter(self._document.is_callers, parts))
        if "unevaluatedProperties" in schema and not every(seen, "additionalProperties"):
            keywords = "properties", "patternProperties"
            rest: Json = {word: dict.fromkeys(names_in(seen, word), True) for word in keywords}
            parts += (rest | {"additionalProperties": schema["unevaluatedProperties"]},)
            self._document.derive(parts[-1], schema, "unevaluatedProperties")
        has_rest = any(not isinstance(items, list) for items in every(seen, "items"))
        if "unevaluatedItems" in schema and not has_rest:
            count = max(len(items_of(part)[0]) for part in seen)
            parts += ({"prefixItems": [True] * count, "items": schema["unevaluatedItems"]},)
        return parts


def _are_apart(lists: Iterable[list[Any] | None]) -> bool:
    """Whether no value is in two of the lists. None stands for all values."""
    seen: set[Any] = set()
    for values in lists:
        if values is None or not seen.isdisjoint(new := set(map(identity_of, values))):
            return False
        seen |= new
    return True


def _is_possible(parts: Parts) -> bool:
    """A quick look for contradictions, which keeps a list of conditions on one tag short."""
    types = types_of(parts)
    for key in names_in(parts, "required") if types == {"object"} else ():
        schemas = listed_for(parts, key)
        tags = (s for s in schemas if isinstance(s, dict) and isinstance(s.get("enum", []), list))
        if False in schemas or values_of(tuple(tags)) == []:
            return False
    if types <= {"integer", "number"}:
        lows, highs = (every(parts, f"exclusive{end}") for end in ("Minimum", "Maximum"))
        if any(low >= high for low in lows for high in highs if bool not in map(type, (low, high))):
            return False
    return bool(types)
