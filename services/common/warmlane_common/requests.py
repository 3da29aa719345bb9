"""The rules for a request's input, which hold for a live one and for one that is replayed."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from warmlane.v1.inference_pb2 import (
    DetokenizeRequest,
    EmbedRequest,
    GenerateRequest,
    Message,
    RerankRequest,
    TokenizeRequest,
    Tool,
)
from warmlane_common.errors import Reason, RequestError, invalid, quote

MAX_REQUEST_BYTES = 2**20
MAX_ROUTING_KEY_BYTES = 256
MAX_MESSAGES = 1024
MAX_TOOLS = 128
MAX_TOOL_CALLS = 4096  # In all of a chat's messages.
MAX_JSON_VALUES = 100_000  # In all of a request's JSON.
MAX_CONSTRAINT_BYTES = 2**16
MAX_JSON_DEPTH = 64
MAX_LOGPROBS = 20
# The most logprobs in one answer. A router holds them until they are read: about 1 MiB in all.
MAX_ALTERNATIVES = 20_480
ROLES = ("system", "user", "assistant", "tool")
CONSTRAINTS = ("json_schema", "regex", "grammar")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
TOOL_MODES = ("auto", "none", "required")

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:/=+@|-]{1,128}")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")

Request = GenerateRequest | TokenizeRequest | DetokenizeRequest | EmbedRequest | RerankRequest
Show = Callable[[str], str]  # Formats a bad value for an error message.


class SystemPrompt(NamedTuple):
    """A tenant's. A chat gets it if it has no system message, or else if it is `prepended`."""

    text: str = ""
    prepended: bool = False

    def applies_to(self, request: GenerateRequest | TokenizeRequest) -> bool:
        roles = (message.role for message in request.messages)
        return bool(self.text and request.messages) and (self.prepended or "system" not in roles)

    def add_to(self, request: GenerateRequest | TokenizeRequest) -> None:
        if not self.applies_to(request):
            return
        if (first := request.messages[0]).role == "system":
            first.content = f"{self.text}\n\n{first.content}"
        else:
            request.messages.insert(0, Message(role="system", content=self.text))


def caller_request_id(headers: Mapping[str, str]) -> str:
    """The caller's own id for its request, if that looks like an id and so is safe to log."""
    given = headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else ""


def check_input(request: GenerateRequest | TokenizeRequest, show: Show = quote) -> None:
    """Call `check_items` first."""
    if bool(request.prompt) == bool(request.messages):
        state = "set" if request.prompt else "empty"
        raise invalid(f"prompt and messages are both {state}. Set either prompt or messages.")
    if request.tools and request.prompt:
        raise invalid("tools need messages, since no template is applied to a prompt.")
    texts = [call.arguments for message in request.messages for call in message.tool_calls]
    texts += (tool.parameters for tool in request.tools)
    if sum(map(len, texts)) > MAX_JSON_VALUES and sum(map(_values, texts)) > MAX_JSON_VALUES:
        raise invalid(
            f"the arguments of tool_calls and the parameters of tools have over "
            f"{MAX_JSON_VALUES:,} JSON values in all."
        )
    _check_messages(request.messages, show)
    _check_tools(request.tools, show)
    _check_switches(request, show)


def check_template_kwargs(text: str) -> None:
    _check_constraint_size("chat_template_kwargs", text)
    if own := _json_object("chat_template_kwargs", text).keys() & _OWN_VARIABLES:
        raise invalid(f"chat_template_kwargs cannot set {min(own)}, which warmlane sets itself.")


def check_size(size_bytes: int, limit_bytes: int = MAX_REQUEST_BYTES) -> None:
    if size_bytes > (limit := min(MAX_REQUEST_BYTES, limit_bytes)):
        raise RequestError(
            Reason.REQUEST_TOO_LARGE,
            f"the request has {size_bytes:,} bytes; the limit is {limit:,}. Shorten it.",
        )


def check_items(request: GenerateRequest | TokenizeRequest) -> int:
    """Bounds the messages, calls and tools without looking into them, and returns their number."""
    check_count("messages", len(request.messages), MAX_MESSAGES)
    check_count("tools", len(request.tools), MAX_TOOLS)
    if (calls := sum(len(message.tool_calls) for message in request.messages)) > MAX_TOOL_CALLS:
        raise invalid(f"messages has {calls:,} tool_calls in all; the limit is {MAX_TOOL_CALLS:,}.")
    return len(request.messages) + len(request.tools) + calls


def check_count(field: str, count: int, limit: int) -> int:
    if count > limit:
        raise invalid(f"{field} has {count:,} entries; the limit is {limit:,}.")
    return count


def has_too_many_values(text: str) -> bool:
    """Whether JSON has over MAX_JSON_VALUES values. It is far quicker than parsing them."""
    return len(text) > MAX_JSON_VALUES and _values(text) > MAX_JSON_VALUES


def _values(text: str) -> int:
    """Exact up to the limit, and above the limit otherwise."""
    # A value has at most four quotes: its own, and those of its name.
    most_quotes = 4 * MAX_JSON_VALUES
    parts = text.replace("\\\\", "").replace('\\"', "").split('"', most_quotes + 1)
    outside_strings = "".join(parts[::2])
    return max(sum(map(outside_strings.count, ",[{")), (len(parts) + 2) // 4)


def check_constraints(request: GenerateRequest, show: Show = quote) -> None:
    """Checks their form. Only the engine can tell whether a grammar can be enforced."""
    choice = request.tool_choice
    if choice and choice not in (*TOOL_MODES, *(tool.name for tool in request.tools)):
        raise invalid(
            f"tool_choice is {show(choice)}; it must be {', '.join(TOOL_MODES)} "
            "or the name of one of the tools."
        )
    if choice == "required" and not request.tools:
        raise invalid("tool_choice asks for a call, but there are no tools.")
    fields = [name for name in CONSTRAINTS if getattr(request, name)]
    if len(fields) > 1:
        raise invalid(f"{fields[0]} and {fields[1]} are both set. Set one of them.")
    if request.grammar and request.tools and choice != "none":
        raise invalid('grammar leaves no way to call tools. Set tool_choice to "none".')
    names = {tool.name for tool in request.tools}
    if unknown := next((name for name in request.allowed_tools if name not in names), None):
        raise invalid(f"allowed_tools has {show(unknown)}, which is none of the tools.")
    if "" in request.allowed_tools or (choice in names and request.allowed_tools):
        raise invalid('allowed_tools needs names, and a tool_choice of "auto" or "required".')
    for name in fields:
        _check_constraint_size(name, getattr(request, name))
    if request.json_schema:
        if request.continue_final_message and request.messages[-1].content:
            raise invalid("json_schema is for a whole answer, so leave out the one that has begun.")
        _json_object("json_schema", request.json_schema)


def _check_switches(request: GenerateRequest | TokenizeRequest, show: Show) -> None:
    if (effort := request.reasoning_effort) and effort not in EFFORTS:
        raise invalid(
            f"reasoning_effort is {show(effort)}; it must be one of {', '.join(EFFORTS)}."
        )
    if request.chat_template_kwargs:
        check_template_kwargs(request.chat_template_kwargs)
    if request.continue_final_message:
        *earlier, last = request.messages or [Message()]
        if not earlier or last.role != "assistant" or last.tool_calls:
            raise invalid(
                "continue_final_message needs a chat that ends with an assistant's turn, "
                "with no tool_calls and after some other turn."
            )


def _check_messages(messages: Sequence[Message], show: Show) -> None:
    open_calls: set[str] = set()
    for index, message in enumerate(messages):
        field, role = f"messages[{index}]", message.role
        if role not in ROLES:
            raise invalid(f"{field}.role is {show(role)}; it must be one of {', '.join(ROLES)}.")
        if message.tool_calls and role != "assistant":
            raise invalid(f"{field} has tool_calls, which only an assistant's turn may have.")
        if message.reasoning and role != "assistant":
            raise invalid(f"{field} has reasoning, which only an assistant's turn may have.")
        if message.tool_call_id and role != "tool":
            raise invalid(f"{field} has a tool_call_id, which only a tool's turn may have.")
        check_count(f"{field}.tool_calls", len(message.tool_calls), MAX_TOOLS)
        # With no other turn between a call and its result, truncation keeps both or neither.
        if role != "tool":
            open_calls = {call.id for call in message.tool_calls}
        elif not open_calls:
            raise invalid(f"{field} is a tool's turn, but does not follow one with tool_calls.")
        elif message.tool_call_id and message.tool_call_id not in open_calls:
            raise invalid(
                f"{field}.tool_call_id is {show(message.tool_call_id)}; "
                "it must be the id of one of the tool_calls just before it."
            )
        for number, call in enumerate(message.tool_calls):
            _check_name(f"{field}.tool_calls[{number}].name", call.name, show)
            _json(f"{field}.tool_calls[{number}].arguments", call.arguments, may_be_cut=True)


def _check_tools(tools: Sequence[Tool], show: Show) -> None:
    names = [tool.name for tool in tools]
    for index, tool in enumerate(tools):
        _check_name(f"tools[{index}].name", tool.name, show)
        if (first := names.index(tool.name)) < index:
            raise invalid(f"tools[{first}] and tools[{index}] have the same name.")
        _check_constraint_size(field := f"tools[{index}].parameters", tool.parameters)
        if _json_object(field, tool.parameters or "{}").get("type", "object") != "object":
            raise invalid(f'{field} must have the type "object", since arguments have names.')


def _check_name(field: str, name: str, show: Show) -> None:
    if not _TOOL_NAME.fullmatch(name) or name in TOOL_MODES:
        raise invalid(
            f'{field} is {show(name)}; it must be 1 to 64 letters, digits, "_", "-" or ".", '
            f"and none of {', '.join(TOOL_MODES)}."
        )


def _check_constraint_size(field: str, text: str) -> None:
    if (size := len(text.encode())) > MAX_CONSTRAINT_BYTES:
        raise invalid(f"{field} has {size:,} bytes; the limit is {MAX_CONSTRAINT_BYTES:,}.")


def _json_object(field: str, text: str) -> dict[str, Any]:
    if not isinstance(value := _json(field, text), dict):
        raise invalid(f"{field} must be a JSON object.")
    return value


def _json(field: str, text: str, may_be_cut: bool = False) -> Any:
    too_deep = invalid(f"{field} is nested too deeply; the limit is {MAX_JSON_DEPTH} levels.")
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except json.JSONDecodeError as error:
        if may_be_cut:
            return None
        place = f"line {error.lineno}, column {error.colno}"
        raise invalid(
            f"{field} is not JSON ({error.msg.removesuffix(' at')} at {place})."
        ) from None
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise invalid(f"{field} has a number out of range, or half a surrogate pair.") from None
    level: list[Any] = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        members = (m for node in level for m in (node.values() if type(node) is dict else node))
        if not (level := [member for member in members if type(member) in (dict, list)]):
            return value
    raise too_deep
