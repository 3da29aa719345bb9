"""Renders a chat with a model's template, in the first shape that the template loses nothing of."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from warmlane_common.errors import Reason, RequestError
from warmlane_engine.input import conversation
from warmlane_engine.input.conversation import Call, Turns
from warmlane_engine.input.template import ChatTemplate
from warmlane_engine.tools.formats import CallFormat
from warmlane_engine.tools.known_formats import HERMES
from warmlane_engine.tools.syntaxes import dump
from warmlane_engine.tools.values import Json

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write its name and arguments like this, and wait for its result:
{example}"""
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"  # Templates do not agree.
_TAG = "zq{}qz"


@dataclass(frozen=True)
class Dialect:
    """What a template can do by itself. `probe.py` finds that out."""

    template: ChatTemplate
    calls: CallFormat = HERMES
    describes_tools: bool = False
    writes_calls: bool = False
    shows_names: bool = False
    misplaces_text: bool = False  # It writes the text beside a call after the call's result.
    wants_parts: bool = False
    wants_reasoning: bool = False  # It fails on an assistant's turn that has no such field.
    wants_tools: bool = False  # It fails unless `tools` is a list.

    @property
    def is_native(self) -> bool:
        """Whether the model is asked for calls in its own format."""
        return self.describes_tools or self.writes_calls

    def render(self, turns: Turns, tools: list[Json], options: Json) -> str:
        if self.describes_tools or not tools:
            text = self._render_some_shape(turns, tools, options)
            if all(tool["function"]["name"] in text for tool in tools):  # A switch may hide them.
                return text
        turns = conversation.with_system_text(turns, self._describe(tools))
        return self._render_some_shape(turns, [], options)

    def _render_some_shape(self, turns: Turns, tools: list[Json], options: Json) -> str:
        refusal = None
        for shape in self._shapes(turns):
            try:
                if self._keeps_all_text(shape, tools, options):
                    return self._render_tools_somehow(shape, tools, options)
            except RequestError as error:
                refusal = refusal or str(error)
        dropped = "the model's chat template leaves out some of these messages."
        raise RequestError(Reason.TEMPLATE_REFUSED, refusal or dropped)

    def render_as_it_is(self, turns: Turns, tools: list[Json], options: Json) -> str:
        listed = list(tools) if tools or self.wants_tools else None
        return self.template.render(self._messages(turns), listed, options)

    def _shapes(self, turns: Turns) -> Iterator[Turns]:
        """The chat, and then ever simpler shapes of it."""
        if not self.shows_names:
            turns = conversation.with_names_as_text(turns)
        if not self.writes_calls:
            turns = conversation.with_calls_as_text(turns, self.calls)
        if not self.is_native:
            turns = conversation.with_results_as_text(turns)
        if self.misplaces_text:
            turns = conversation.with_text_before_calls(turns)
        shapes = [turns]
        yield turns
        merged = conversation.with_one_system_turn(turns)
        alternating = conversation.alternating(merged)
        as_text = conversation.with_calls_as_text(alternating, self.calls)
        plain = conversation.alternating(conversation.with_results_as_text(as_text))
        for shape in (
            merged,
            alternating,
            conversation.with_one_call_a_turn(alternating),
            conversation.with_no_system_turn(alternating),
            as_text,
            plain,
            conversation.with_no_system_turn(plain),
        ):
            if shape not in shapes:
                shapes.append(shape)
                yield shape

    def _keeps_all_text(self, turns: Turns, tools: list[Json], options: Json) -> bool:
        """Renders tags in place of the texts, since templates trim and escape the real ones."""
        tags: list[str] = []

        def tag() -> str:
            tags.append(_TAG.format(len(tags)))
            return tags[-1]

        tagged = [
            replace(
                turn,
                content=turn.content.strip() and tag(),
                reasoning=turn.reasoning and "reasoning",
                calls=tuple(call._replace(arguments={"a": tag()}) for call in turn.calls),
            )
            for turn in turns
        ]
        bare_tools = [_with_parameters(tool, _NO_PARAMETERS) for tool in tools]
        text = self.render_as_it_is(tagged, bare_tools, options)
        return set(tags) <= set(re.findall(_TAG.format(r"\d+"), text))

    def _render_tools_somehow(self, turns: Turns, tools: list[Json], options: Json) -> str:
        """Many templates walk through a schema, and fail on one that they did not foresee."""
        if tools:
            with contextlib.suppress(RequestError):
                return self.render_as_it_is(turns, tools, options)
        simple = [_with_parameters(t, _simplified(t["function"]["parameters"])) for t in tools]
        return self.render_as_it_is(turns, simple, options)

    def _describe(self, tools: list[Json]) -> str:
        example = self.calls.write([("NAME", {})]).replace("{}", "{...}")
        listing = "\n".join(dump(tool["function"]) for tool in tools)
        return _INSTRUCTIONS.format(tools=listing, example=example)

    def _messages(self, turns: Turns) -> list[Json]:
        messages: list[Json] = []
        names: dict[str, str] = {}
        for turn in turns:
            parts = [{"type": "text", "text": turn.content}]
            message: Json = {
                "role": turn.role,
                "content": parts if self.wants_parts else turn.content,
            }
            if turn.reasoning or (self.wants_reasoning and turn.role == "assistant"):
                message |= dict.fromkeys(_REASONING_FIELDS, turn.reasoning)
            if turn.calls:
                names |= {call.id: call.name for call in turn.calls} | {"": turn.calls[0].name}
                message["tool_calls"] = list(map(self._call, turn.calls))
            if turn.role == "tool":
                message["tool_call_id"] = self._id(turn.call_id)
            if name := turn.name or (names.get(turn.call_id) if turn.role == "tool" else ""):
                message["name"] = name
            messages.append(message)
        return messages

    def _call(self, call: Call) -> Json:
        function = {"name": call.name, "arguments": call.arguments}
        return {"type": "function", "id": self._id(call.id), "function": function}

    def _id(self, given: str) -> str:
        """Mistral's templates insist on nine letters or digits."""
        if "[TOOL_CALLS]" not in self.calls.markers or (len(given) == 9 and given.isalnum()):
            return given
        return hashlib.sha256(given.encode(errors="ignore")).hexdigest()[:9]


_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}


def _with_parameters(tool: Json, parameters: Json) -> Json:
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _simplified(schema: Json) -> Json:
    """Gives each property one type. Its whole schema moves into its description."""

    def simple(own: Any) -> Json:
        kinds = own.get("type") if isinstance(own, dict) else None
        kinds = kinds if isinstance(kinds, list) else [kinds]
        scalars = (kind for kind in kinds if kind in ("integer", "number", "boolean"))
        return {"type": next(scalars, "string"), "description": f"JSON Schema: {dump(own)}"}

    properties = given if isinstance(given := schema.get("properties"), dict) else {}
    required = given if isinstance(given := schema.get("required"), list) else []
    simplified = {key: simple(own) for key, own in properties.items()}
    return _NO_PARAMETERS | {"properties": simplified, "required": required}
