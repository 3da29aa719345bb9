"""Finds out what a chat template can do, by rendering sample chats."""

from collections.abc import Collection
from dataclasses import replace

from warmlane_common.errors import RequestError
from warmlane_engine.input.conversation import Call, Turn, Turns
from warmlane_engine.input.dialect import Dialect
from warmlane_engine.input.template import ChatTemplate
from warmlane_engine.tools.formats import CallFormat
from warmlane_engine.tools.known_formats import FORMATS
from warmlane_engine.tools.thinking import THINKING_FORMATS, ThinkingFormat
from warmlane_engine.tools.values import Json

_PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "string", "description": "A"}},
    "required": ["a"],
}
_TOOL = {"name": "probe", "description": "probe_purpose", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]
_QUESTION = Turn("user", "probe_question")
_CALL = Call("123456789", "probe", {"a": "probe_value"})
_ROUND_TRIP = [
    _QUESTION,
    Turn("assistant", reasoning="Hm", calls=(_CALL,)),
    Turn("tool", "probe_result", call_id=_CALL.id),
]


def dialect_of(template: ChatTemplate, special_texts: Collection[str] = ()) -> Dialect:
    """A template with no call format that we know gets our own description of the tools."""
    shapes = (
        Dialect(template, wants_parts=parts, wants_tools=tools)
        for parts in (False, True)
        for tools in (False, True)
    )
    plain = next((d for d in shapes if "probe_question" in _render(d, [_QUESTION])), None)
    plain = plain or Dialect(template)
    named = _render(plain, [replace(_QUESTION, name="probe_name")])
    answered = _render(plain, [_QUESTION, Turn("assistant", "Hi"), _QUESTION])
    plain = replace(plain, shows_names="probe_name" in named, wants_reasoning=not answered)
    opening, whole = _render(plain, [_QUESTION], _TOOLS), _render(plain, _ROUND_TRIP, _TOOLS)
    describes = "probe_purpose" in opening
    if calls := next((calls for calls in FORMATS if _reads_probe(calls, whole)), None):
        beside = [replace(turn, content=turn.content or "probe_text") for turn in _ROUND_TRIP]
        late = "probe_text" in _render(plain, beside, _TOOLS).partition("probe_result")[2]
        plain = replace(plain, describes_tools=describes, misplaces_text=late)
        return replace(plain, calls=calls, writes_calls=True)
    if describes and whole and not _shows_call(whole):  # Its past calls belong in the content.
        for calls in FORMATS:
            if any(m and (m in opening or m in special_texts) for m in calls.markers):
                return replace(plain, calls=calls, describes_tools=True)
    return plain


def thinking_of(dialect: Dialect, special_texts: Collection[str] = ()) -> ThinkingFormat | None:
    chat = [_QUESTION, Turn("assistant", "Hi", reasoning="Hm")]
    evidence = dialect.template.source + _render(dialect, chat)
    shown = (t for t in THINKING_FORMATS if t.opens in evidence and t.closes in evidence)
    halves = (t for t in THINKING_FORMATS if t.opens in evidence or t.opens in special_texts)
    return next(shown, None) or next(halves, None)


def _render(dialect: Dialect, turns: Turns, tools: list[Json] | None = None) -> str:
    try:
        return dialect.render_as_it_is(turns, tools or [], {})
    except RequestError:
        return ""


def _shows_call(text: str) -> bool:
    return "probe" in text.partition("probe_question")[2].replace("probe_result", "")


def _reads_probe(calls: CallFormat, text: str) -> bool:
    turn = text.partition("probe_question")[2]
    for marker in calls.markers:
        if marker:
            starts = [n for n in range(len(turn)) if turn.startswith(marker, n)]
        else:  # Bare JSON must be a whole line, or it is part of a format that we do not know.
            starts = [n for n in range(len(turn)) if turn.startswith('\n{"name": "probe", "par', n)]
        for start in starts:
            found, _ = calls.read(turn, start, {"probe": _PARAMETERS})
            if found and "".join(found[0].arguments.split()) == '{"a":"probe_value"}':
                return True
    return False
