"""Whatever a schema's grammar allows fits the schema, but for the keywords that are named."""

import copy
import datetime
import decimal
import enum
import itertools
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from benchmarks.schemas import SCHEMAS
from tests.engine.constraints.walks import Language


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Tree(BaseModel):
    colour: Colour = Field(description="Beside a reference.")
    branches: list["Tree"] = Field([], max_length=2)


def text(**limits):
    return Annotated[str, Field(**limits)]


def without(schema, pointers):
    schema = copy.deepcopy(schema)
    for pointer in sorted(pointers, reverse=True):
        *path, keyword = (p.replace("~1", "/").replace("~0", "~") for p in pointer.split("/")[1:])
        part = schema
        for name in path:
            part = part[int(name) if isinstance(part, list) else name]
        del part[keyword]
    return schema


def checked(schema, named=(), walks=15):
    """Returns the schema's language, and some texts of it."""
    language = Language("json_schema", json.dumps(schema))
    assert sorted(language.unenforced) == sorted(f"json_schema#{pointer}" for pointer in named)
    kind = jsonschema.validators.validator_for(schema)
    validator = kind(without(schema, named), format_checker=kind.FORMAT_CHECKER)
    for each in (texts := list(language.walks(walks))):
        validator.validate(json.loads(each))
    return language, texts


def has(language, value):
    return json.dumps(value, ensure_ascii=False) in language


@pytest.mark.parametrize(
    ("kind", "example", "named"),
    [
        (set[int], [2, 1], ["/uniqueItems"]),
        (set[Colour], ["blue", "red"], []),
        (frozenset[bool | None], [None, True], []),
        (dict[Colour, int], {"red": 1, "blue": 2}, []),
        (dict[Literal["a", "b"], Cat], {"b": {}}, []),
        (dict[text(pattern="^x[0-9]$"), bool], {"x2": True, "x1": False}, []),
        (dict[text(pattern="^x", max_length=3), bool], {"xyz": True}, []),
        (dict[uuid.UUID, None], {str(uuid.UUID(int=7)): None}, []),
        (dict[datetime.date, None], {"2024-02-29": None}, []),
        (pydantic.UUID4, "6f1c2b0e-8d3a-4c5b-9e7f-0a1b2c3d4e5f", []),
        (tuple[pathlib.Path, bytes, pydantic.SecretStr], ["/a", "b", "c"], []),
        (pydantic.Base64Bytes, "YQ==", []),
        (tuple[datetime.datetime, datetime.time], ["2000-02-29T01:02:03Z", "23:59:59+01:00"], []),
        (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], "123.45", None),
        (pydantic.IPvAnyAddress, "::1", ["/format"]),
        (pydantic.Json[int], "1", ["/contentMediaType", "/contentSchema"]),
        (Annotated[float, Field(ge=0, le=1.7976931348623157e308)], 1.5, []),
        (Pet, {"kind": "puppy", "friend": {"kind": "cat", "lives": 1}}, []),
        (Tree, {"colour": "red", "branches": [{"colour": "blue"}]}, []),
    ],
    ids=lambda value: str(value)[:30],
)
def test_pydantic_takes_what_the_grammar_of_its_schema_allows(kind, example, named):
    adapter = pydantic.TypeAdapter(kind)
    language, texts = checked(adapter.json_schema(), named or ())
    assert has(language, example)
    for each in texts if named == [] else ():  # None: the schema says less than the type.
        adapter.validate_json(each)


# What zod 4.6 wrote, and zod-to-json-schema 3.25 for zod 3.
ZOD = json.loads(pathlib.Path(__file__).with_name("zod.json").read_text())


@pytest.mark.parametrize(
    ("version", "formats"), [("zod3", []), ("zod4", ["cuid", "emoji", "s"])], ids=["3", "4"]
)
def test_zods_schemas_are_enforced_but_for_its_own_formats(version, formats):
    schema, named = copy.deepcopy(ZOD[version]), [f"/properties/{key}/format" for key in formats]
    language = Language("json_schema", json.dumps(schema))
    assert language.unenforced == tuple(f"json_schema#{pointer}" for pointer in named)
    del schema["properties"]["emoji"]["pattern"]  # Python's regexes have no \p.
    checked(schema, named, walks=3)


A, B = ({"properties": {key: {"type": "null"}}} for key in "ab")
ABC = {"type": "object", "properties": dict.fromkeys("abc", {"type": "null"})}  # noqa: RUF024
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def keys(names):
    return dict.fromkeys(names)


def on_kind(kind):
    condition = {"properties": {"kind": {"const": kind}}, "required": ["kind"]}
    return {"if": condition, "then": {"properties": {"n": {"const": kind}}, "required": ["n"]}}


CASES = {  # A schema, values that it takes, and values that it does not.
    "listed": ({"type": "object"} | A, [{}, keys("a")], [keys("ax")]),
    "none listed": ({"type": "object", "properties": {}}, [{}], [keys("x")]),
    "any object": ({"type": "object"}, [{"x": [1]}], []),
    "open": (A | {"additionalProperties": True}, [keys("ax")], []),
    "allOf": ({"allOf": [A, B], "required": ["c"]}, [keys("abc")], [keys("abcx")]),
    "$ref": ({"$ref": "#/$defs/a~1", "$defs": {"a/": A}} | B, [keys("ab")], [keys("abx")]),
    "$anchor": ({"items": {"$ref": "#d"}, "$defs": {"x": DIGIT | {"$anchor": "d"}}}, [[1]], [[10]]),
    "anyOf": (A | {"anyOf": [B, {"required": ["a"]}]}, [keys("ab"), keys("a")], [keys("ax")]),
    "recursion": ({"properties": {"a": {"$ref": "#", "type": "object"}}}, [{"a": {"a": {}}}], []),
    "oneOf keys": (ABC | {"oneOf": [{"required": [k]} for k in "ab"]}, [keys("bc")], [keys("ab")]),
    "oneOf numbers": (DIGIT | {"oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6], [3, 5]),
    "not": ({"not": {"enum": ["a.", 2, True, None]}}, ["a", "a.b", 3, False], ["a.", 2, None]),
    "if": (
        {"type": "object", "properties": {"kind": DIGIT}, "allOf": list(map(on_kind, range(9)))},
        [{"kind": 8, "n": 8}, {"kind": 9}, {}],
        [{"kind": 8, "n": 7}, {"kind": 0}],
    ),
    "dependent": (ABC | {"dependentRequired": {"a": ["c"]}}, [keys("ac"), {}], [keys("ab")]),
    "contains": ({"items": DIGIT, "contains": {"const": 7}}, [[1, 7, 2]], [[], [1]]),
    "unevaluated": ({"allOf": [A], "unevaluatedProperties": DIGIT}, [{"a": None, "x": 1}], []),
    "counted": (ABC | {"minProperties": 2, "maxProperties": 2}, [keys("ac")], [keys("a")]),
    "overlap": (
        {"patternProperties": {"^a": DIGIT, "b$": {"minimum": 20}}, "additionalProperties": A},
        [{"ax": 1, "xb": 30, "x": keys("a")}],
        [{"ab": 1}],
    ),
    "names": (
        A | {"propertyNames": {"maxLength": 1}, "additionalProperties": DIGIT},
        [{"a": None, "b": 1}],
        [{"bb": 1}, {"a": 1}],
    ),
    "const": ({"enum": [{"a": [1]}, 1.5, "x"]}, [{"a": [1]}, 1.5], [{"a": []}, {}]),
    "leap day": ({"format": "date"}, ["2000-02-29"], ["1900-02-29", "0000-01-01"]),
    "int8": ({"type": "integer", "format": "int8"}, [-128, 127], [128]),
    "old draft": (
        {"$schema": "http://json-schema.org/draft-04/schema#", "items": [{"const": 1}]},
        [[1, 2]],
        [[2]],
    ),
}


@pytest.mark.parametrize(("schema", "taken", "refused"), CASES.values(), ids=CASES)
def test_what_a_grammar_can_hold_is_enforced(schema, taken, refused):
    language, _ = checked(schema)
    assert [value for value in taken + refused if has(language, value)] == taken


def test_the_benchmarks_schemas_are_enforced():
    for name, schema in SCHEMAS.items():
        if name != "a family tree":  # At random, it may never end.
            checked(schema, walks=2)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"properties": {"a/~": {"uniqueItems": True}}}, ["/properties/a~1~0/uniqueItems"]),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"format": "colour"}}}, ["/$defs/a/format"]),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, ["/oneOf"]),
        ({"not": {"multipleOf": 2}}, ["/not"]),
        ({"if": {"multipleOf": 2}, "then": False}, ["/if"]),
        ({"type": "string", "pattern": r"^(a)\1$", "maxLength": 3}, ["/pattern"]),
        ({"type": "object", "minProperties": 2}, ["/minProperties"]),
        ({"type": "integer", "minimum": 1e30}, ["/minimum"]),
        ({"propertyNames": {"format": "ipv4"}}, ["/propertyNames"]),
        ({"contains": DIGIT, "maxContains": 1}, ["/maxContains"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_it_cannot_hold_is_named(schema, named):
    checked(schema, named, walks=10)


def test_a_listed_key_cannot_come_back_in_disguise():
    language, _ = checked(A | {"additionalProperties": DIGIT})
    assert '{"b": 1}' in language and r'{"\u0061": 1}' not in language


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)(?!.*\.\.)([a-z.]*)[a-z]@[a-z]+$",
        r"^(?=.*\d)(?=.*[a-z]).{3,}$",
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
        r"^(?:(?!aa).)+$",
        r"a(?=1)|^(?!a)\.",
        r"\ba\b",
        r"^(?=a)?[[1]{,2}$",
    ],
)
@pytest.mark.filterwarnings("ignore:Possible nested set")
def test_a_pattern_with_look_ahead_takes_the_same_texts_as_in_python(pattern):
    language = Language("json_schema", json.dumps({"type": "string", "pattern": pattern}))
    assert not language.unenforced
    for length in range(5):
        for each in map("".join, itertools.product("a1.@", repeat=length)):
            assert has(language, each) == bool(re.search(pattern, each)), each


def test_a_property_that_calls_itself_required_is_served_and_named():
    properties = {"a": {"type": "string", "required": True}, "b": {"required": False}}
    language = Language("json_schema", json.dumps({"properties": properties}))
    assert language.unenforced == ("json_schema#/properties/a/required",)
