"""A request's chat as plain data, and the ways to reshape it for a template that is picky."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from warmlane.v1.inference_pb2 import Message
from warmlane_engine.tools.formats import CallFormat
from warmlane_engine.tools.thinking import ThinkingFormat
from warmlane_engine.tools.values import Json


class Call(NamedTuple):
    id: str
    name: str
    arguments: Json


@dataclass(frozen=True)
class Turn:
    role: str
    content: str = ""
    reasoning: str = ""
    name: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # In a tool's turn.


Turns = list[Turn]


def turn_of(message: Message, thinking: ThinkingFormat | None, escape: Callable[..., Json]) -> Turn:
    """`escape` keeps the strings in a JSON object from being read as markup."""
    content, reasoning = message.content, message.reasoning
    if thinking and message.role == "assistant" and content.lstrip().startswith(thinking.opens):
        inside, closed, after = content.partition(thinking.opens)[2].partition(thinking.closes)
        if closed:  # The caller keeps reasoning in the content, as other servers return it.
            content, reasoning = after.lstrip(), reasoning or inside.strip()
    texts = {"content": content, "reasoning": reasoning, "name": message.name}
    calls = tuple(
        Call(**escape({"id": call.id, "name": call.name, "arguments": _object(call.arguments)}))
        for call in message.tool_calls
    )
    return Turn(message.role, calls=calls, **escape(texts | {"call_id": message.tool_call_id}))


def _object(arguments: str) -> Json:
    """Arguments that were cut off are shown as they are, so that the model can try again."""
    try:
        value = json.loads(arguments or "{}")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"malformed_arguments": arguments}


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def with_system_text(turns: Turns, text: str) -> Turns:
    if turns[0].role == "system":
        return [replace(turns[0], content=_joined(turns[0].content, text)), *turns[1:]]
    return [Turn("system", text), *turns]


def with_names_as_text(turns: Turns) -> Turns:
    return [
        replace(t, content=f"{t.name}: {t.content}", name="") if t.name and t.role != "tool" else t
        for t in turns
    ]


def with_one_system_turn(turns: Turns) -> Turns:
    texts = [turn.content for turn in turns if turn.role == "system"]
    return [Turn("system", _joined(*texts))] * bool(texts) + [
        t for t in turns if t.role != "system"
    ]


def with_text_before_calls(turns: Turns) -> Turns:
    """The text beside calls gets a turn of its own. The reasoning stays with the calls."""
    reshaped: Turns = []
    for turn in turns:
        if turn.calls and turn.content:
            reshaped += [replace(turn, calls=(), reasoning=""), replace(turn, content="")]
        else:
            reshaped.append(turn)
    return reshaped


def with_one_call_a_turn(turns: Turns) -> Turns:
    """Each call is followed by its result."""
    reshaped: Turns = []
    waiting: Turns = []
    for turn in with_text_before_calls(turns):
        if turn.role == "tool" and waiting:
            called = next((t for t in waiting if t.calls[0].id == turn.call_id), waiting[0])
            waiting.remove(called)
            reshaped += [called, turn]
            continue
        reshaped += waiting + [turn] * (not turn.calls)
        waiting = [
            replace(turn, calls=(call,), reasoning="" if number else turn.reasoning)
            for number, call in enumerate(turn.calls)
        ]
    return reshaped + waiting


def with_calls_as_text(turns: Turns, calls: CallFormat) -> Turns:
    def as_text(turn: Turn) -> Turn:
        written = calls.write([(call.name, call.arguments) for call in turn.calls])
        return replace(turn, content="\n".join(filter(None, [turn.content, written])), calls=())

    return [as_text(turn) if turn.calls else turn for turn in turns]


def with_results_as_text(turns: Turns) -> Turns:
    reshaped: Turns = []
    for before, turn in zip([None, *turns], turns, strict=False):
        if turn.role == "tool":
            turn = Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>")
        if before and before.role == "tool" and turn.role == "user":
            turn = Turn("user", "\n".join(filter(None, [reshaped.pop().content, turn.content])))
        reshaped.append(turn)
    return reshaped


def alternating(turns: Turns) -> Turns:
    """Begins with a user's turn after any system turn, and merges neighbours of one role."""
    reshaped: Turns = []
    for turn in turns:
        last = reshaped[-1] if reshaped else Turn("")
        if turn.role == "assistant" and last.role in ("", "system"):
            reshaped.append(Turn("user"))
        if turn.role == last.role != "tool" and not (turn.calls or last.calls):
            turn = replace(turn, content=_joined(reshaped.pop().content, turn.content))
        reshaped.append(turn)
    return reshaped


def with_no_system_turn(turns: Turns) -> Turns:
    return alternating([replace(t, role="user") if t.role == "system" else t for t in turns])
