"""A conversation and its tools, in the form that the model's template can render."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from warmlane.v1.inference_pb2 import Message, Tool, ToolCall
from warmlane_common.errors import RequestError
from warmlane_engine.input.template import ChatTemplate, Json
from warmlane_engine.tools.formats import FORMATS, HERMES, MISTRAL, CallFormat, parameters_of

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write its name and arguments like this, and wait for its result:
<tool_call>
{{"name": "NAME", "arguments": {{...}}}}
</tool_call>"""


class Dialect(NamedTuple):
    calls: CallFormat
    native: bool  # Whether the template renders tools, calls and results by itself.
    has_system: bool = True

    def variables(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Json:
        """The template's `messages` and `tools`."""
        described = [_describe(tool) for tool in tools]
        if self.native:
            return {"messages": self._native_turns(messages), "tools": described or None}
        turns = _plain_turns(messages)
        if described:
            text = _INSTRUCTIONS.format(tools="\n".join(_json(t["function"]) for t in described))
            if turns[0]["role"] == "system":
                turns[0]["content"] += f"\n\n{text}"
            elif self.has_system:
                turns.insert(0, {"role": "system", "content": text})
            else:
                turns[0]["content"] = f"{text}\n\n{turns[0]['content']}"
        return {"messages": turns}

    def _native_turns(self, messages: Sequence[Message]) -> list[Json]:
        turns: list[Json] = []
        names: dict[str, str] = {}
        for message in messages:
            turn: Json = {"role": message.role, "content": message.content}
            if calls := message.tool_calls:
                names = {call.id: call.name for call in calls} | {"": calls[0].name}
                turn["tool_calls"] = [
                    {"type": "function", "id": self._id(call.id), "function": _function(call)}
                    for call in calls
                ]
            if message.role == "tool":
                call_id = message.tool_call_id
                turn |= {"tool_call_id": self._id(call_id), "name": names[call_id]}
            turns.append(turn)
        return turns

    def _id(self, given: str) -> str:
        """Mistral's templates insist on nine letters or digits."""
        if self.calls is not MISTRAL or (len(given) == 9 and given.isalnum()):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]


def dialect_of(template: ChatTemplate) -> Dialect:
    """Renders a sample chat. Unless all of it comes out in a known format, we describe tools."""

    def render(dialect: Dialect, messages: list[Message], tools: list[Tool]) -> str:
        try:
            return template.render(**dialect.variables(messages, tools))
        except RequestError:
            return ""

    tool = Tool(name="probe", description="probe_purpose")
    call = ToolCall(id="123456789", name=tool.name, arguments='{"a": 1}')
    chat = [
        Message(role="user", content="Hi"),
        Message(role="assistant", tool_calls=[call]),
        Message(role="tool", content="probe_result", tool_call_id=call.id),
    ]
    text = render(Dialect(HERMES, native=True), chat, [tool])
    for calls in FORMATS:
        if "probe_purpose" in text and "probe_result" in text and calls.writes(text, tool.name):
            return Dialect(calls, native=True)
    has_system = "probe_purpose" in render(Dialect(HERMES, native=False), chat[:1], [tool])
    return Dialect(HERMES, native=False, has_system=has_system)


def _plain_turns(messages: Sequence[Message]) -> list[Json]:
    turns: list[Json] = []
    after_result = False
    for message in messages:
        role, parts = message.role, [message.content]
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message.content}\n</tool_response>"]
        parts += [f"<tool_call>\n{_json(_function(c))}\n</tool_call>" for c in message.tool_calls]
        if after_result and role == "user":  # Many templates insist that roles alternate.
            parts.insert(0, turns.pop()["content"])
        turns.append({"role": role, "content": "\n".join(filter(None, parts))})
        after_result = message.role == "tool"
    return turns


def _describe(tool: Tool) -> Json:
    facts = {"name": tool.name, "description": tool.description, "parameters": parameters_of(tool)}
    return {"type": "function", "function": facts}


def _function(call: ToolCall) -> Json:
    return {"name": call.name, "arguments": json.loads(call.arguments or "{}")}


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
