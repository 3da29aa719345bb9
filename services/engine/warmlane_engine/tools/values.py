"""Reads an argument's value as models write it: in JSON, Python, Gemma's notation, or bare."""

import ast
import json
import re
from typing import Any

from warmlane.v1.inference_pb2 import Tool
from warmlane_engine.tools.patterns import skip_space

Json = dict[str, Any]

GEMMA_QUOTE = '<|"|>'
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_WORD = re.compile(r"[^\s,:\[\]{}()]+")
NOTES = {"type", "title", "description", "default", "examples", "$schema"}
_LISTS = {"properties", "required", "$defs", "definitions"}
_CONSTANTS = {"True": True, "False": False, "None": None}
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def parameters_of(tool: Tool) -> Json:
    none = {"properties": {}, "additionalProperties": False}
    return {"type": "object", **(json.loads(tool.parameters) if tool.parameters else none)}


def takes_no_arguments(schema: Json) -> bool:
    """Whether a tool's parameters list no property, and allow no other."""
    is_closed = schema.get("additionalProperties", "properties" not in schema) is False
    others = schema.keys() - NOTES - {"additionalProperties"}
    return is_closed and all(key in _LISTS and not schema[key] for key in others)


def read_literal(text: str, position: int) -> tuple[Any, int]:
    """Returns the value and where it ends. Raises ValueError."""
    start = skip_space(text, position)
    if text.startswith(GEMMA_QUOTE, start):
        end = text.index(GEMMA_QUOTE, start := start + len(GEMMA_QUOTE))
        return text[start:end], end + len(GEMMA_QUOTE)
    if quoted := _QUOTED.match(text, start):
        return _unquote(quoted[0]), quoted.end()
    if text.startswith(("[", "{"), start):
        return _read_members(text, start)
    if not (word := _WORD.match(text, start)):
        raise ValueError("there is no value")
    return _CONSTANTS[word[0]] if word[0] in _CONSTANTS else json.loads(word[0]), word.end()


def typed(text: str, types: set[str]) -> Any:
    """The value of bare text, for a parameter that has these JSON Schema types."""
    try:
        value, end = read_literal(text, 0)
    except (ValueError, RecursionError):
        return text
    fits = "string" not in types or types & _TYPES.get(type(value), set())
    return value if fits and not text[end:].strip() else text


def types_of(schema: Any, root: Json, depth: int = 8) -> set[str]:
    """Empty if the schema does not say."""
    if not isinstance(schema, dict) or not depth:
        return set()
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"type": list(names)}:
            return set(map(str, names))
        case {"$ref": str(reference)}:
            target: Any = root
            for name in reference.split("/")[1:]:
                target = target.get(name) if isinstance(target, dict) else None
            return types_of(target, root, depth - 1)
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
            return set().union(*(types_of(option, root, depth // 2) for option in options[:16]))
        case {"enum": list(values)}:
            return set().union(*(_TYPES.get(type(value), {"string"}) for value in values))
        case {"const": value}:
            return _TYPES.get(type(value), {"string"})
    return set()


def _unquote(quoted: str) -> Any:
    try:
        if quoted[0] == '"':
            return json.loads(quoted, strict=False)
    except ValueError:  # It may have an escape that only Python knows.
        pass
    try:
        return ast.literal_eval(quoted.replace("\n", "\\n"))
    except SyntaxError as error:
        raise ValueError("it is not a string") from error


def _read_members(text: str, start: int) -> tuple[Any, int]:
    closing, position, members = "]" if text[start] == "[" else "}", start + 1, list[Any]()
    while not text.startswith(closing, position := skip_space(text, position)):
        key: Any = None
        if closing == "}":
            bare = not text.startswith(("'", '"', GEMMA_QUOTE), position)
            end = text.index(":", position)
            key, end = (text[position:end].strip(), end) if bare else read_literal(text, position)
            position = text.index(":", end) + 1
        value, position = read_literal(text, position)
        members.append((key, value) if closing == "}" else value)
        position = skip_space(text, position)
        if not text.startswith((",", closing), position):
            raise ValueError("a comma is missing")
        position += text[position] == ","
    return dict(members) if closing == "}" else members, position + 1
