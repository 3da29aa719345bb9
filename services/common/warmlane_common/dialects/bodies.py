"""Turns a request's body into typed fields, or into one line that names what is wrong.

Only types and what protobuf can hold are checked here. The limits are the router's.
"""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic_core
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from warmlane_common.dialects.errors import HttpError, invalid
from warmlane_common.errors import quote

Parsed = TypeVar("Parsed", bound="Fields")
Item = TypeVar("Item")
Neutral = Mapping[str, list[Any]]  # For each unsupported parameter, the values with no effect.
Names = Mapping[str, str]  # From patterns of gRPC's fields to what a caller calls them.

MAX_INT32 = 2**31 - 1
Count = Annotated[int, Field(ge=0, le=MAX_INT32)]
Positive = Annotated[int, Field(ge=1, le=MAX_INT32)]
# Bounded, since checking a million entries would hold up every stream.
Items = Annotated[list[Item], Field(max_length=2048, fail_fast=True)]

_EXPECTED = {"model_type": "an object", "dict_type": "an object", "list_type": "an array"}


class Refused(ValueError):
    """A validator raises this to blame the field `name` of the object that it checks."""

    def __init__(self, name: str, fault: str) -> None:
        self.name, self.fault = name, fault


class Fields(BaseModel):
    """A JSON object. A null is the same as no value, and an unknown name is refused."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    harmless: ClassVar[Collection[str]] = ()  # No value of these changes the answer.
    unsupported: ClassVar[Neutral] = {}
    names: ClassVar[Names] = {}

    def name_of(self, field: str) -> str:
        """The caller's name for a field of the gRPC request that this one became."""
        for pattern, name in self.names.items():
            if match := re.fullmatch(pattern, field):
                return match.expand(name)
        return field

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for name, value in given.items():
            if (neutral := cls.unsupported.get(name)) is not None:
                if value not in neutral:
                    other = f", or send {json.dumps(neutral[0])}" if neutral else ""
                    raise Refused(name, f"is not supported. Leave it out{other}")
            elif name not in known and name not in cls.harmless:
                nearest = difflib.get_close_matches(name[:80], known, n=1, cutoff=0.75)
                hint = f"The nearest parameter is {nearest[0]}" if nearest else "Leave it out"
                raise Refused(name, f"is not supported. {hint}")
        return given


def by_type(**kinds: type[Fields]) -> PlainValidator:
    """Reads an object as the kind that its `type` names, or as the first kind if it has none."""

    def read(given: Any) -> Fields:
        if not isinstance(given, dict):
            return next(iter(kinds.values())).model_validate(given)
        name = str(given.get("type") or next(iter(kinds)))
        if name not in kinds:
            supported = " or ".join(map(quote, kinds))
            raise Refused("type", f"is {quote(name)}, but only {supported} is supported")
        return kinds[name].model_validate(given | {"type": None})

    return PlainValidator(read)


def no_token_ids(cure: str) -> BeforeValidator:
    """A client may have taken them from another vocabulary, and nothing would tell."""

    def check(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], int | list):
            raise ValueError(f"should be text. Token ids are not supported. {cure}")
        return value

    return BeforeValidator(check)


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("should be a string or an array of parts")
    return [{"text": content}] if isinstance(content, str) else content


def _as_texts(value: Any) -> Any:
    if not isinstance(value, str | list):
        raise ValueError("should be a string or an array of strings")
    return [value] if isinstance(value, str) else value


def _as_json_text(value: Any) -> Any:
    if not isinstance(value, str | dict):
        raise ValueError("should be an object")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


OR_TEXT = BeforeValidator(_as_parts)  # For a list of parts that may be given as one string.
Texts = Annotated[Items[str], BeforeValidator(_as_texts)]
Stops = Annotated[Texts, AfterValidator(lambda stops: [stop for stop in stops if stop])]
JsonText = Annotated[str, BeforeValidator(_as_json_text), Field(min_length=1)]


def check(kind: type[Parsed], value: Any) -> Parsed:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise _explain(error.errors()[0]) from None


def _explain(problem: pydantic_core.ErrorDetails) -> HttpError:
    path, context = list(problem["loc"]), problem.get("ctx", {})
    fault = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(refused := context.get("error"), Refused):
        path.append(refused.name)
        fault = refused.fault
    elif problem["type"] == "missing":
        fault = "is required"
    elif problem["type"] in ("too_short", "string_too_short"):
        fault = "is empty"
    elif problem["type"] == "too_long":
        fault = f"has over {context['max_length']:,} entries"
    elif problem["type"] in _EXPECTED:
        fault = f"should be {_EXPECTED[problem['type']]}"
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return invalid(quote(name.removeprefix("."))[1:-1], fault)
