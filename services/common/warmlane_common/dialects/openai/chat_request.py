"""A chat completion's request."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.bodies import (
    OR_TEXT,
    Count,
    Fields,
    Items,
    JsonText,
    Names,
    Neutral,
    Refused,
    by_type,
)
from warmlane_common.dialects.openai.options import UNLIMITED, Options
from warmlane_common.requests import MAX_LOGPROBS, TOOL_MODES


class _ToolChoice(NamedTuple):
    mode: str = ""  # Or a tool's name.
    allowed: tuple[str, ...] = ()


def _as_tool_choice(choice: Any) -> _ToolChoice:
    match choice:
        case str(mode):
            return _ToolChoice(mode)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}}:
            return _ToolChoice(mode, tuple(map(_name_of, tools)))
    return _ToolChoice(_name_of(choice))


def _name_of(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}} if name not in ("", *TOOL_MODES):
            return name
    raise ValueError('should be "auto", "none", "required", one function or allowed_tools')


class _Part(Fields):
    harmless = ("cache_control", "prompt_cache_breakpoint")

    text: str


class _Invocation(Fields):
    harmless = ("parsed_arguments", "description")  # Clients add these to what they send back.

    name: str
    arguments: Annotated[JsonText, BeforeValidator(lambda given: given or {})] = "{}"


class _Call(Fields):
    harmless = ("index", "provider_specific_fields")

    id: str = ""
    function: _Invocation


class _Message(Fields):
    harmless = ("annotations", "parsed", "provider_specific_fields")
    unsupported: ClassVar[Neutral] = {
        "audio": [],
        "function_call": [],
        "refusal": [""],
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[Annotated[_Part, by_type(text=_Part)]], OR_TEXT] = Field(default=[])
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # As vLLM and Ollama call it.
    tool_calls: Items[Annotated[_Call, by_type(function=_Call)]] = Field(default=[])
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise Refused("content", "is required")
        return self

    def message(self) -> api.Message:
        return api.Message(
            role="system" if self.role == "developer" else self.role,
            content="\n".join(part.text for part in self.content),
            tool_calls=[
                api.ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)
                for call in self.tool_calls
            ],
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning_content or self.reasoning,
            name="" if self.role == "tool" else self.name,  # There it only repeats the call's name.
        )


class Function(Fields):
    name: str
    description: str = ""
    parameters: JsonText | None = None
    strict: bool = False


class _Tool(Fields):
    function: Function


class ChatRequest(Options):
    harmless = (*Options.harmless, "prediction")  # A prediction affects only speed.
    unsupported: ClassVar[Neutral] = {
        **Options.unsupported,
        **{name: [] for name in ("audio", "function_call", "moderation", "web_search_options")},
        "functions": [[]],
        "modalities": [["text"]],
        "tool_prompt": [""],
        "verbosity": ["medium"],
    }
    names: ClassVar[Names] = {
        **Options.names,
        "allowed_tools": "tool_choice.allowed_tools",
        r"(tools\[\d+\]|.*tool_calls\[\d+\])\.(\w+)": r"\1.function.\2",
    }

    messages: Annotated[Items[_Message], Field(min_length=1)]
    tools: Items[Annotated[_Tool, by_type(function=_Tool)]] = Field(default=[])
    tool_choice: Annotated[_ToolChoice, PlainValidator(_as_tool_choice)] = _ToolChoice()
    reasoning_effort: str = ""
    max_reasoning_tokens: Count | None = None
    chat_template_kwargs: JsonText | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's callers turn it off in order to continue.
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[Count, Field(le=MAX_LOGPROBS)] = 0

    @model_validator(mode="after")
    def _check_support(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise Refused("top_logprobs", "needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise Refused("add_generation_prompt", "must be the opposite of continue_final_message")
        return self

    def wanted_calls(self, calls: Sequence[api.ToolCall]) -> Sequence[api.ToolCall]:
        return calls if self.parallel_tool_calls else calls[:1]

    def requests(self) -> list[api.GenerateRequest]:
        functions = [tool.function for tool in self.tools]
        chat = api.GenerateRequest(
            messages=[each.message() for each in self.messages],
            tools=[
                api.Tool(
                    name=f.name,
                    description=f.description,
                    parameters=f.parameters or "",
                    strict=f.strict,
                )
                for f in functions
            ],
            tool_choice=self.tool_choice.mode,
            allowed_tools=self.tool_choice.allowed,
            reasoning_effort=self.reasoning_effort,
            max_reasoning_tokens=self.max_reasoning_tokens,
            chat_template_kwargs=self.chat_template_kwargs or "",
            continue_final_message=self.continue_final_message,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return self.fan_out([chat], default_tokens=UNLIMITED)
