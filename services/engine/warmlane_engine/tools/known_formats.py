"""The call formats that we know. A model gets the first that reads what its template writes."""

from dataclasses import replace

from warmlane_engine.tools.formats import CallFormat
from warmlane_engine.tools.syntaxes import Envelope, Pairs, Plain
from warmlane_engine.tools.values import GEMMA_QUOTE


def _json_list(opening: str, closing: str = "", envelope: Envelope | None = None) -> CallFormat:
    syntax, label = envelope or Envelope(), f"a JSON list after {opening.split()[0]}"
    return CallFormat(label, "", syntax, "", f"{opening}[", ", ", f"]{closing}")


def _named_json(head: str, tail: str = "", opening: str = "", closing: str = "") -> CallFormat:
    return CallFormat(f"JSON after {head.split()[0]}", head, Plain(), tail, opening, "", closing)


def _function(tag: str, line_end: str) -> CallFormat:
    pairs = Pairs(f"<parameter=$key>{line_end}", f"{line_end}</parameter>\n")
    head, tail = f"<{tag}>\n<function=$name>\n", f"</function>\n</{tag}>"
    return CallFormat("<function=...><parameter=...>", head, pairs, tail, separator="\n")


def _arg_key(before: str = "", after: str = "") -> CallFormat:
    key, value, call = (f"{before}{name}{after}" for name in ("arg_key", "arg_value", "tool_call"))
    pairs = Pairs(f"<{key}>$key</{key}><{value}>", f"</{value}>")
    return CallFormat("<arg_key>", f"<{call}>$name", pairs, f"</{call}>")


def _invoke(section: str, before: str = "", kind: str = "") -> CallFormat:
    pairs = Pairs(f'<{before}parameter name="$key"{kind}>', f"</{before}parameter>\n")
    head, tail = f'<{before}invoke name="$name">\n', f"</{before}invoke>\n"
    return CallFormat("<invoke>", head, pairs, tail, f"<{section}>\n", "", f"</{section}>")


def _deepseek(name: str) -> str:
    return f"<｜tool▁{name}｜>"  # noqa: RUF001


_DSML = "｜DSML｜"  # noqa: RUF001
_DEEPSEEK_SECTION = {"opening": _deepseek("calls▁begin"), "closing": _deepseek("calls▁end")}
_COHERE = Envelope("parameters", "tool_name")
_HARMONY_HEADS = [
    f"{route}{kind}<|message|>"
    for route in (
        "<|channel|>commentary to=functions.$name",
        "<|channel|>analysis to=functions.$name",
        " to=functions.$name<|channel|>commentary",
        " to=functions.$name<|channel|>analysis",
    )
    for kind in (" <|constrain|>json", " json", " code", "")
]

HERMES = CallFormat("JSON in <tool_call>", "<tool_call>\n", tail="\n</tool_call>", separator="\n")
FORMATS = (
    HERMES,
    CallFormat("JSON in <tool_calls>", opening="<tool_calls>\n", closing="\n</tool_calls>"),
    CallFormat("JSON after <|function_call|>", "<|function_call|>"),
    _json_list("[TOOL_CALLS]"),
    _json_list("<tool_calls>", "</tool_calls>"),
    _json_list("<TOOLCALL>", "</TOOLCALL>"),
    _json_list("<|tool_call|>"),
    _json_list("<|START_ACTION|>", "<|END_ACTION|>", _COHERE),
    _json_list("Action:\n```json\n", "```", _COHERE),
    _named_json("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]"),
    _named_json("[TOOL_CALLS]$name[ARGS]"),
    _named_json("<function=$name>", "</function>"),
    replace(
        _named_json('{"$name": ', "}", "<|tools_prefix|>[", "]<|tools_suffix|>"), separator=", "
    ),
    _named_json(
        "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
    ),
    _named_json(
        "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>",
        "<|tool_call:end|>",
        "<|tool_calls|>",
    ),
    _named_json(
        f"{_deepseek('call▁begin')}$name{_deepseek('sep')}",
        _deepseek("call▁end"),
        **_DEEPSEEK_SECTION,
    ),
    _named_json(
        f"{_deepseek('call▁begin')}function{_deepseek('sep')}$name\n```json\n",
        f"\n```{_deepseek('call▁end')}",
        **_DEEPSEEK_SECTION,
    ),
    CallFormat("harmony", _HARMONY_HEADS[0], Plain(), other_heads=tuple(_HARMONY_HEADS[1:])),
    _function("tool_call", "\n"),
    _function("seed:tool_call", ""),
    CallFormat(
        "<function name=...>",
        '<function name="$name">',
        Pairs('<param name="$key">', "</param>", cdata=True),
        "</function>",
        separator="\n",
    ),
    _arg_key(),
    replace(_arg_key(before="ifm|"), opening="<ifm|tool_calls>\n", closing="\n</ifm|tool_calls>"),
    replace(
        _arg_key(after=":opensource"),
        head="<tool_call:opensource>$name<tool_sep:opensource>\n",
        opening="<tool_calls:opensource>\n",
        closing="\n</tool_calls:opensource>",
    ),
    _invoke("minimax:tool_call"),
    _invoke(f"{_DSML}function_calls", _DSML, ' string="$kind"'),
    _invoke(f"{_DSML}tool_calls", _DSML, ' string="$kind"'),
    CallFormat(
        "Gemma 4",
        "<|tool_call>call:$name{",
        Pairs("$key:", separator=",", quote=GEMMA_QUOTE),
        "}<tool_call|>",
    ),
    CallFormat(
        "Python",
        "$name(",
        Pairs("$key=", separator=", "),
        ")",
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
    ),
    CallFormat("bare JSON", syntax=Envelope("parameters"), separator="; "),
)
