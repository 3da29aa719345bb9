"""A request of the Responses API."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from warmlane_common.dialects.answer_format import ANY_TEXT, AnswerFormat
from warmlane_common.dialects.as_chat import AsChat, Turn, called, returned, said, thought
from warmlane_common.dialects.bodies import (
    OR_TEXT,
    Fields,
    Items,
    Names,
    Neutral,
    Positive,
    Refused,
    by_type,
)
from warmlane_common.dialects.errors import Json, invalid
from warmlane_common.dialects.openai.chat_request import Function
from warmlane_common.dialects.openai.options import BOOKKEEPING
from warmlane_common.errors import quote

_NEEDING_STORAGE = "previous_response_id", "conversation", "prompt"


class _Part(Fields):
    harmless = ("annotations", "logprobs", "parsed", "cache_control", "prompt_cache_breakpoint")

    text: str


_PART_TYPES = "input_text", "output_text", "text", "reasoning_text", "summary_text"
_Parts = Annotated[Items[Annotated[_Part, by_type(**dict.fromkeys(_PART_TYPES, _Part))]], OR_TEXT]


class _Item(Fields):
    harmless = ("id", "status", "phase", "parsed_arguments", "encrypted_content", "provider_data")


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts

    def turn(self) -> Json:
        return said(self.role, (part.text for part in self.content))


class _Reasoning(_Item):
    content: _Parts = Field(default=[])
    summary: _Parts = Field(default=[])

    def turn(self) -> Json:
        return thought("\n".join(part.text for part in self.content or self.summary))


class _Call(_Item):
    call_id: str
    name: str
    arguments: str

    def turn(self) -> Json:
        return called(self.call_id, self.name, self.arguments)


class _Result(_Item):
    call_id: str
    name: str = ""
    output: _Parts

    def turn(self) -> Json:
        return returned(self.call_id, (part.text for part in self.output))


_AnyItem = Annotated[
    _Message | _Reasoning | _Call | _Result,
    by_type(
        message=_Message, reasoning=_Reasoning, function_call=_Call, function_call_output=_Result
    ),
]


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _Format(AnswerFormat):
    harmless = ("name", "description", "strict")


class _TextOptions(Fields):
    unsupported: ClassVar[Neutral] = {"verbosity": ["medium"]}

    format: _Format | None = None


class _ReasoningOptions(Fields):
    harmless = ("summary", "generate_summary", "context")  # The reasoning always comes whole.

    effort: str | None = None


class ResponseRequest(AsChat):
    harmless = (*BOOKKEEPING, "max_tool_calls", "stream_options")
    unsupported: ClassVar[Neutral] = {
        "background": [False],
        "context_management": [[]],
        "top_logprobs": [0],
    }
    names: ClassVar[Names] = {
        **AsChat.names,
        "messages": "input",
        "max_new_tokens": "max_output_tokens",
        "json_schema": "text.format.schema",
        "reasoning_effort": "reasoning.effort",
        "allowed_tools": "tool_choice.tools",
        "truncate": 'truncation to "auto"',
        r"(.*)\.tool_call_id": r"\1.call_id",
        "tool_calls": "function calls",
    }

    input: Annotated[Items[_AnyItem], BeforeValidator(_as_items), Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Items[Annotated[Function, by_type(function=Function)]] = Field(default=[])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Items[str] = Field(default=[])
    metadata: dict[str, str] = Field(default={})

    @model_validator(mode="before")
    @classmethod
    def _refuse_stored_state(cls, given: Any) -> Any:
        for name in _NEEDING_STORAGE:
            if isinstance(given, dict) and given.get(name) is not None:
                raise Refused(name, "is not supported, since nothing is stored. Send all of input")
        return given

    @model_validator(mode="after")
    def _check_include(self) -> Self:
        """Its other values ask for parts of what is never in a response, such as a web search."""
        if "message.output_text.logprobs" in self.include:
            raise Refused("include", "asks for logprobs, which only /v1/chat/completions gives")
        return self

    def _turns(self) -> Iterator[Turn]:
        if self.instructions:
            yield "instructions", said("system", [self.instructions])
        yield from ((f"input[{index}]", item.turn()) for index, item in enumerate(self.input))

    def _chat_fields(self) -> Json:
        return {
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": tool} for tool in self.tools],
            "tool_choice": _nested(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format or ANY_TEXT,
            "truncate": self.truncation == "auto",
        }


def _nested(choice: Any) -> Any:
    """A chat completion has the same choices, one level deeper."""
    match choice:
        case {"type": "allowed_tools", "tools": [*tools]}:
            return {"allowed_tools": choice | {"tools": [{"function": tool} for tool in tools]}}
        case {"type": "function"}:
            return {"function": choice}
        case {"type": str(hosted)} if hosted != "allowed_tools":
            raise invalid("tool_choice.type", f"is {quote(hosted)}, but no tool is hosted here")
    return choice
