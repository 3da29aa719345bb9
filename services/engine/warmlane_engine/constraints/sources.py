"""The grammar that a request asks for, as text."""

import json
import re
from collections.abc import Mapping

from warmlane.v1.inference_pb2 import GenerateRequest, Tool
from warmlane_common.errors import invalid
from warmlane_engine.constraints.call_grammar import CallGrammar
from warmlane_engine.constraints.translation import Source
from warmlane_engine.tools.formats import CallFormat
from warmlane_engine.tools.values import Json, parameters_of

# llguidance rounds numbers to doubles. These two are common as bounds, and still work then.
_INT64_BOUNDS = (-(2**63), 2**63 - 1)
_IN_LARK = {"/": r"\/", "\n": r"\n", "\\\n": r"\n"}  # Each would end a regex there.


def source_of(
    request: GenerateRequest, calls: CallFormat, special_ids: Mapping[str, int], lead: str
) -> Source | None:
    """`special_ids` are the special tokens in the model's markup. `lead` comes before an answer."""
    tools = callable_tools(request)
    demanded = request.tool_choice not in ("", "auto", "none")
    has_format = bool(request.json_schema or request.regex)
    is_narrowed = request.allowed_tools or any(tool.strict for tool in tools.values())
    if not (tools and (demanded or has_format or is_narrowed)):
        return _format_alone(request, special_ids)
    grammar = CallGrammar(calls, special_ids)
    for index, tool in tools.items():
        schema = parameters_of(tool) if demanded or tool.strict else None
        grammar.add_tool(f"tools[{index}].parameters", tool.name, schema)
    if demanded:
        start = grammar.one_call()
    elif request.json_schema:
        answer = grammar.json("json_schema", json.loads(request.json_schema))
        start = f"{grammar.literal(lead)} {answer} | {grammar.calls()}"
    elif request.regex:
        escaped = re.sub(r"\\.|/|\n", lambda m: _IN_LARK.get(m[0], m[0]), request.regex, flags=re.S)
        answer = grammar.rule("regex", f"/{escaped}/")
        start = f"{grammar.literal(lead)} {answer} | {grammar.calls()}"
    else:
        start = grammar.text_or_calls()
    fields, lines = zip(*grammar.rules, ("tools", f"start: {start}"), strict=True)
    schemas = tuple((field, _schema_text(field, each)) for field, each in grammar.schemas.items())
    text, json_lines = "\n".join(lines), tuple(grammar.json_lines)
    return Source(
        "tools", "grammar", text, fields_by_line=fields, schemas=schemas, json_lines=json_lines
    )


def callable_tools(request: GenerateRequest) -> dict[int, Tool]:
    """The tools that the answer may call, by their index."""
    choice, allowed = request.tool_choice or "auto", request.allowed_tools
    return {
        index: tool
        for index, tool in enumerate(request.tools)
        if choice in ("auto", "required", tool.name) and (not allowed or tool.name in allowed)
    }


def _format_alone(request: GenerateRequest, special_ids: Mapping[str, int]) -> Source | None:
    if request.json_schema:
        schema = _schema_text("json_schema", json.loads(request.json_schema))
        return Source("json_schema", "json_schema", schema)
    if request.regex:
        return Source("regex", "regex", request.regex)
    named = tuple((text, i) for text, i in special_ids.items() if text in request.grammar)
    return Source("grammar", "grammar", request.grammar, named) if request.grammar else None


def _schema_text(field: str, schema: Json) -> str:
    if "x-guidance" in schema:
        raise invalid(f"{field} has x-guidance. To set llguidance's options, use %json in grammar.")
    text = json.dumps(schema)
    integers: list[str] = []
    json.loads(text, parse_int=integers.append)
    if any(abs(n) > 2**53 and n not in _INT64_BOUNDS for n in map(int, integers)):
        raise invalid(f"{field} has an integer beyond 2^53, which cannot be enforced exactly.")
    return text
