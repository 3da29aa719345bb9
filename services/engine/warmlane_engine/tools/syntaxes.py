"""The three ways in which a call's arguments are written. `read` raises ValueError."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from warmlane_engine.tools import patterns
from warmlane_engine.tools.values import Json, read_literal, typed, types_of


class Found(NamedTuple):
    name: str
    arguments: str  # A JSON object.
    end: int


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_int=float, parse_constant=_refuse)
_ENVELOPE_KEYS = "arguments", "parameters", "args", "id", "tool_call_id", "type"
_CDATA = re.compile(r"<!\[CDATA\[(.*?)\]\]>", re.DOTALL)
_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters|args)"\s*:\s*')


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _read_object(text: str, position: int) -> tuple[Json, str, int]:
    """Also returns the object as it was written, since 1.10 is not 1.1."""
    value, end = _DECODER.raw_decode(text, start := patterns.skip_space(text, position))
    if not isinstance(value, dict):
        raise ValueError("it is not an object")
    return value, text[start:end], end


class Plain(NamedTuple):
    """A JSON object."""

    def read(self, text: str, position: int, name: str, schemas: Mapping[str, Json]) -> Found:
        return Found(name, *_read_object(text, position)[1:])

    def write(self, name: str, arguments: Json) -> str:
        return dump(arguments)


class Envelope(NamedTuple):
    """A JSON object that has the tool's name, and its arguments as a member."""

    arguments_key: str = "arguments"
    name_key: str = "name"

    def opening(self, name: str) -> str:
        return f'{{"{self.name_key}": "{name}", "{self.arguments_key}": '

    def read(self, text: str, position: int, name: str, schemas: Mapping[str, Json]) -> Found:
        call, written, end = _read_object(text, position)
        key = _ARGUMENTS_KEY.search(written)
        if (len(call) > 1 and not key) or call.keys() - {self.name_key, *_ENVELOPE_KEYS}:
            raise ValueError("it is some other object, or an argument is out of place")
        if not key and text[end:].lstrip()[:1].isalnum():
            raise ValueError("it only names the tool, in a sentence")
        arguments = _read_object(written, key.end())[1] if key else "{}"
        return Found(str(call.get(self.name_key)), arguments, end)

    def write(self, name: str, arguments: Json) -> str:
        return f"{self.opening(name)}{dump(arguments)}}}"


class Pairs(NamedTuple):
    """One argument after another. Where `end` closes each value, strings have no quotes."""

    key: str
    end: str = ""
    separator: str = ""
    quote: str = ""  # For strings, in place of JSON's quotes and escapes.
    cdata: bool = False  # A string may be wrapped as in XML.

    def read(self, text: str, position: int, name: str, schemas: Mapping[str, Json]) -> Found:
        if text.startswith("{", patterns.skip_space(text, position)):  # As a grammar may demand.
            return Plain().read(text, position, name, schemas)
        arguments = {}
        while key := patterns.regex(self.key).match(text, position):
            if self.end:
                value, position = self._read_bare(text, key, schemas.get(name, {}))
            else:
                value, position = read_literal(text, key.end())
            arguments[key["key"].strip()] = value
            position = patterns.skip(text, position, self.separator)
        dump(arguments).encode()  # An escape may have made half of a surrogate pair.
        return Found(name, dump(arguments), position)

    def write(self, name: str, arguments: Json) -> str:
        return self.separator.join(
            self.before(key, isinstance(value, str)) + self.spell(value) + self.end
            for key, value in arguments.items()
        )

    def before(self, key: str, is_string: bool) -> str:
        return patterns.fill(self.key, key=key, kind=dump(is_string))

    def spell(self, value: Any) -> str:
        is_bare = isinstance(value, str) and (self.end or self.quote)
        return f"{self.quote}{value}{self.quote}" if is_bare else dump(value)

    def _read_bare(self, text: str, key: re.Match[str], schema: Json) -> tuple[Any, int]:
        closing = self.end.strip()
        if self.cdata and (wrapped := _CDATA.match(text, key.end())):
            return wrapped[1], text.index(closing, wrapped.end()) + len(closing)
        end = text.index(closing, key.end())
        value = text[key.end() : end]
        if self.key.endswith("\n"):  # Only the format's own line ends are not part of the value.
            value = value.removeprefix("\n").removesuffix("\n")
        properties = given if isinstance(given := schema.get("properties"), dict) else {}
        if any(self.before(name, True).strip() in value for name in properties):
            raise ValueError("a value has no end, and runs into the next")
        own = properties.get(key["key"])
        types = {"string"} if key.groupdict().get("kind") == "true" else types_of(own, schema)
        return typed(value, types), end + len(closing)


Syntax = Plain | Envelope | Pairs
