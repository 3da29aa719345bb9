"""The grammar that a request asks for, as text."""

import json
from typing import Any, Literal, NamedTuple

from warmlane.v1.inference_pb2 import GenerateRequest
from warmlane_common.errors import invalid
from warmlane_engine.tools.formats import CallFormat, parameters_of

# JSON on one line. Given free whitespace, a small model may write nothing else.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# llguidance rounds numbers to doubles. These two are common as bounds, and still work then.
_INT64_BOUNDS = (-(2**63), 2**63 - 1)


class Source(NamedTuple):
    field: str  # Of the request, for messages.
    syntax: Literal["json_schema", "regex", "grammar"]
    text: str
    fields_by_line: tuple[str, ...] = ()  # For a grammar that we wrote from several.


def source_of(request: GenerateRequest, calls: CallFormat, marker_ids: list[int]) -> Source | None:
    """`marker_ids` are the tokens of the format's marker."""
    if request.json_schema:
        schema = _schema_text("json_schema", json.loads(request.json_schema))
        return Source("json_schema", "json_schema", schema)
    if request.regex:
        return Source("regex", "regex", request.regex)
    if request.grammar:
        return Source("grammar", "grammar", request.grammar)
    demanded = {
        index: tool
        for index, tool in enumerate(request.tools)
        if request.tool_choice in ("required", tool.name)
    }
    if not demanded:
        return None
    fields, lines = [], []
    for index, tool in demanded.items():
        fields.append(field := f"tools[{index}].parameters")
        head = json.dumps(f'{tool.name}", "{calls.arguments_key}": ')
        lines.append(f"call_{index}: {head} %json {_schema_text(field, parameters_of(tool))}")
    marker = f"<[{marker_ids[0]}]>" if len(marker_ids) == 1 else json.dumps(calls.marker)
    opening = json.dumps(calls.after_marker + '{"name": "')
    # It ends with the call's last brace, since what would follow costs steps and tells nothing.
    lines.append(f'start: {marker} {opening} ({" | ".join(f"call_{i}" for i in demanded)}) "}}"')
    return Source("tools", "grammar", "\n".join(lines), tuple(fields))


def _schema_text(field: str, schema: dict[str, Any]) -> str:
    if "x-guidance" in schema:
        raise invalid(f"{field} has x-guidance. To set llguidance's options, use %json in grammar.")
    text = json.dumps(schema | {"x-guidance": _ONE_LINE})
    integers: list[str] = []
    json.loads(text, parse_int=integers.append)
    if any(abs(n) > 2**53 and n not in _INT64_BOUNDS for n in map(int, integers)):
        raise invalid(f"{field} has an integer beyond 2^53, which cannot be enforced exactly.")
    return text
