"""A request of the Messages API."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from warmlane_common.dialects.as_chat import AsChat, Turn, called, returned, said, thought
from warmlane_common.dialects.bodies import (
    OR_TEXT,
    Count,
    Fields,
    Items,
    JsonText,
    Names,
    Neutral,
    Positive,
    Refused,
    Stops,
    by_type,
)
from warmlane_common.dialects.errors import Json


class _Block(Fields):
    harmless = ("cache_control", "citations", "caller", "signature", "parsed_output")


class _Text(_Block):
    text: str


_Texts = Annotated[Items[Annotated[_Text, by_type(text=_Text)]], OR_TEXT]


class _Thinking(_Block):
    thinking: str


class _RedactedThinking(_Block):
    data: str  # Only Anthropic can read it.


class _ToolUse(_Block):
    id: str
    name: str
    input: JsonText


class _ToolResult(_Block):
    tool_use_id: str
    content: _Texts = Field(default=[])
    is_error: bool = False


_BY_TYPE = by_type(
    text=_Text,
    thinking=_Thinking,
    redacted_thinking=_RedactedThinking,
    tool_use=_ToolUse,
    tool_result=_ToolResult,
)


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[_Block, _BY_TYPE]], OR_TEXT]

    def turns(self, place: str) -> Iterator[Turn]:
        texts = []
        for index, block in enumerate(self.content):
            own_place = f"{place}.content[{index}]"
            match block:
                case _Text():
                    texts.append(block.text)
                case _Thinking():
                    yield own_place, thought(block.thinking)
                case _ToolUse():
                    yield own_place, called(block.id, block.name, block.input)
                case _ToolResult():
                    result = ["Error:"] * block.is_error + [part.text for part in block.content]
                    yield own_place, returned(block.tool_use_id, result)
        if texts or not self.content:
            yield place, said(self.role, texts)


class _Tool(Fields):
    harmless = ("cache_control", "eager_input_streaming", "defer_loading", "allowed_callers")

    name: str
    description: str = ""
    parameters: JsonText = Field(alias="input_schema")
    strict: bool = False


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise Refused("name", "is required")
        return self

    def as_chat(self) -> str | Json:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _ThinkingSwitch(Fields):
    harmless = ("display",)

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class _Format(Fields):
    text: JsonText = Field(alias="schema")


_MaybeFormat = Annotated[_Format | None, by_type(json_schema=_Format)]


class _OutputConfig(Fields):
    effort: str = "medium"
    format: _MaybeFormat = None


class _Metadata(Fields):
    user_id: str = ""


class CountRequest(AsChat):
    harmless = ("cache_control", "inference_geo", "service_tier", "speed")
    unsupported: ClassVar[Neutral] = {"container": [], "mcp_servers": [[]], "thread": []}
    names: ClassVar[Names] = {
        **AsChat.names,
        "max_new_tokens": "max_tokens",
        "json_schema": "output_config.format.schema",
        "reasoning_effort": "output_config.effort",
        r"stop(\[\d+\])?": r"stop_sequences\1",
        r"(tools\[\d+\])\.parameters": r"\1.input_schema",
        r"(.*)\.tool_call_id": r"\1.tool_use_id",
        r"(.*)\.arguments": r"\1.input",
        "tool_calls": "tool_use blocks",
        "continue_final_message": "prefill",
    }

    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: _Texts = Field(default=[])
    max_tokens: Positive | None = None
    stop_sequences: Stops = Field(default=[])
    tools: Items[Annotated[_Tool, by_type(custom=_Tool)]] = Field(default=[])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    # Callers who do not ask for thinking expect the first block to be text.
    thinking: _ThinkingSwitch = _ThinkingSwitch(type="disabled")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _MaybeFormat = None  # Its name while it was in beta.
    metadata: _Metadata = _Metadata()
    truncate: bool = False

    def _turns(self) -> Iterator[Turn]:
        if any(texts := [part.text for part in self.system]):
            yield "system", said("system", texts)
        for index, message in enumerate(self.messages):
            yield from message.turns(f"messages[{index}]")

    def _chat_fields(self) -> Json:
        answer_format = self.output_config.format or self.output_format
        thinks = self.thinking.type != "disabled"
        return {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [{"function": tool.model_dump()} for tool in self.tools],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort if thinks else "none",
            "max_reasoning_tokens": self.thinking.budget_tokens,
            "json_schema": answer_format and answer_format.text,
            "continue_final_message": self._merged.ends_with_assistant,
            "truncate": self.truncate,
            "user": self.metadata.user_id,
        }


class MessagesRequest(CountRequest):
    max_tokens: Positive
