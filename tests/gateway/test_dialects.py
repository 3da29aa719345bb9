"""The Responses and Messages APIs, against chat completions and the SDKs' own types."""

import json

import grpc
import pydantic
import pytest
from anthropic.types import Message as TheirMessage
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import Response as TheirResponse
from openai.types.responses import ResponseStreamEvent

from warmlane.client import WarmlaneError
from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects import errors
from warmlane_common.dialects.anthropic.message import Message
from warmlane_common.dialects.anthropic.request import MessagesRequest
from warmlane_common.dialects.bodies import check
from warmlane_common.dialects.openai.chat_request import ChatRequest
from warmlane_common.dialects.openai.embeddings import EmbeddingRequest
from warmlane_common.dialects.openai.response import Response
from warmlane_common.dialects.openai.response_request import ResponseRequest
from warmlane_common.dialects.tgi.requests import Generation

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    ChatRequest: {"messages": HELLO},
    ResponseRequest: {"input": "Hello"},
    MessagesRequest: {"messages": HELLO, "max_tokens": 9},
    EmbeddingRequest: {"input": "Hello"},
    Generation: {"inputs": "Hello"},
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def asked(kind, **fields):
    return check(kind, BODIES[kind] | fields)


def test_one_conversation_is_the_same_request_in_all_three_dialects():
    calls = [{"id": n, "function": {"name": "f", "arguments": '{"a": 1}'}} for n in "xy"]
    (chat,) = asked(
        ChatRequest,
        messages=[
            {"role": "system", "content": "Rules"},
            *HELLO,
            {"role": "assistant", "content": "So", "reasoning": "Hm", "tool_calls": calls},
            *({"role": "tool", "content": n * 2, "tool_call_id": n} for n in "xy"),
            *HELLO,
        ],
        tools=[{"function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
        tool_choice={"function": {"name": "f"}},
        max_tokens=9,
        reasoning_effort="high",
        json_schema=SCHEMA,
        user="ann",
        temperature=0.5,
        top_k=3,
    ).requests()
    call = {"type": "function_call", "name": "f", "arguments": '{"a": 1}'}
    response = asked(
        ResponseRequest,
        instructions="Rules",
        input=[
            *HELLO,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
            *(call | {"call_id": n} for n in "xy"),
            *({"type": "function_call_output", "call_id": n, "output": n * 2} for n in "xy"),
            *HELLO,
        ],
        tools=[{"type": "function", "name": "f", "parameters": SCHEMA, "strict": True}],
        tool_choice={"type": "function", "name": "f"},
        text={"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
        max_output_tokens=9,
        reasoning={"effort": "high"},
        user="ann",
        temperature=0.5,
        top_k=3,
    )
    uses = [{"type": "tool_use", "id": n, "name": "f", "input": {"a": 1}} for n in "xy"]
    said = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "So"}, *uses]
    results = [{"type": "tool_result", "tool_use_id": n, "content": n * 2} for n in "xy"]
    message = asked(
        MessagesRequest,
        system="Rules",
        messages=[
            *HELLO,
            {"role": "assistant", "content": said},
            {"role": "user", "content": [*results, {"type": "text", "text": "Hello"}]},
        ],
        tools=[{"name": "f", "input_schema": SCHEMA, "strict": True}],
        tool_choice={"type": "tool", "name": "f"},
        output_config={"effort": "high", "format": {"type": "json_schema", "schema": SCHEMA}},
        thinking={"type": "adaptive"},
        metadata={"user_id": "ann"},
        temperature=0.5,
        top_k=3,
    )
    assert response.request() == chat == message.request()
    assert chat.routing_key == "ann" and chat.messages[2].reasoning == "Hm"
    assert message.tokenize_request().tools == chat.tools


def test_anthropics_callers_get_no_thinking_unless_they_ask_and_can_prefill():
    assert asked(MessagesRequest).request().reasoning_effort == "none"
    thinking = asked(MessagesRequest, thinking={"type": "enabled", "budget_tokens": 7}).request()
    assert (thinking.reasoning_effort, thinking.max_reasoning_tokens) == ("medium", 7)
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    assert asked(MessagesRequest, messages=begun).request().continue_final_message


def test_an_empty_stop_is_none_and_any_user_makes_a_routing_key():
    (request,) = asked(ChatRequest, stop="", user="é" * 200).requests()
    assert not request.stop and len(request.routing_key) == 64
    assert asked(ChatRequest, user=7).requests()[0].routing_key == "7"
    assert asked(ChatRequest, user="ann", routing_key="own").requests()[0].routing_key == "own"


IMAGE = [{"role": "user", "content": [{"type": "image", "source": {}}]}]


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (ResponseRequest, {"previous_response_id": "r"}, "previous_response_id is not supported,"),
        (ResponseRequest, {"tools": [{"type": "web_search"}]}, 'tools[0].type is "web_search"'),
        (ResponseRequest, {"input": [{"type": "item_reference"}]}, 'input[0].type is "item_ref'),
        (ResponseRequest, {"input": IMAGE}, 'input[0].content[0].type is "image"'),
        (ResponseRequest, {"input": []}, "input is empty"),
        (ResponseRequest, {"tool_choice": {"type": "file_search"}}, 'type is "file_search"'),
        (MessagesRequest, {"tools": [{"type": "bash_20250124"}]}, 'tools[0].type is "bash_2025'),
        (MessagesRequest, {"messages": IMAGE}, 'messages[0].content[0].type is "image"'),
        (MessagesRequest, {"max_tokens": None}, "max_tokens is required"),
        (EmbeddingRequest, {"input": [[9906]]}, "check_embedding_ctx_length=False"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(kind, fields, message):
    with pytest.raises(errors.HttpError) as refused:
        asked(kind, **fields).request()
    assert message in refused.value.message


LATE = {"instructions": "Rules", "input": [*HELLO, *HELLO]}
CALL = {"type": "function_call", "call_id": "x", "name": "f", "arguments": "{}"}
CALLED = {"input": [*HELLO, CALL, CALL]}
USE = {"type": "tool_use", "id": "x", "name": "f", "input": {}}
USED = {"messages": [{"role": "assistant", "content": [{"text": "So"}, USE]}]}
USED_INPUT = "messages[0].content[1].input"
UNENFORCEABLE = "response_format.value cannot be enforced: min_new_tokens"


@pytest.mark.parametrize(
    ("kind", "fields", "ours", "theirs"),
    [
        (ChatRequest, {}, "max_new_tokens is 9 (max_new_tokens).", "max_tokens is 9 (max_new_"),
        (ChatRequest, {"n_predict": 9}, "max_new_tokens is 9.", "n_predict is 9."),
        (ChatRequest, {}, 'sampling.top_p is "min_new_tokens".', 'top_p is "min_new_tokens".'),
        (ChatRequest, {}, "tools[2].name is bad.", "tools[2].function.name is bad."),
        (ResponseRequest, LATE, "messages[2].tool_call_id is bad.", "input[1].call_id is bad."),
        (ResponseRequest, CALLED, "messages[1].tool_calls[1].name is", "input[2].name is"),
        (MessagesRequest, USED, "messages[0].tool_calls[0].arguments", USED_INPUT),
        (ChatRequest, {}, "regex cannot be enforced: min_new_tokens", UNENFORCEABLE),
        (ResponseRequest, {}, "json_schema is bad.", "text.format.schema is bad."),
        (MessagesRequest, {}, "stop[1] has 300 bytes.", "stop_sequences[1] has 300 bytes."),
        (MessagesRequest, {}, "tools[0].parameters is bad.", "tools[0].input_schema is bad."),
        (EmbeddingRequest, {}, "inputs[3] is empty.", "input[3] is empty."),
        (Generation, {}, "sampling.top_p is 2.", "parameters.top_p is 2."),
    ],
)
def test_an_error_names_the_callers_field(kind, fields, ours, theirs):
    refusal = WarmlaneError(ours, grpc.StatusCode.INVALID_ARGUMENT, "INVALID_FIELD")
    error = errors.from_router(refusal, name_of=asked(kind, **fields).name_of)
    assert error.message.startswith(theirs) and error.parameter == theirs.split()[0]


CALLS = [{"id": n, "name": "f", "arguments": '{"a": 1}'} for n in "xy"]
USAGE = {"prompt_tokens": 10, "cached_prompt_tokens": 4, "generated_tokens": 7}
FINISH = {"reason": "FINISH_REASON_TOOL_CALLS", "usage": USAGE | {"reasoning_tokens": 2}}
CHUNKS = [
    {"request_id": "id", "model": "chat", "reasoning": "H"},
    {"reasoning": "m", "text": "S"},
    {},
    {"text": "o", "tool_calls": CALLS, "finish": FINISH | {"unenforced": ["json_schema#/not"]}},
]
WHOLE = CHUNKS[0] | CHUNKS[-1] | {"reasoning": "Hm", "text": "So"}


def streamed(blocks, event_type):
    events = [e for chunk in CHUNKS for e in blocks.events(0, api.GenerateStreamResponse(**chunk))]
    adapter = pydantic.TypeAdapter(event_type)
    return [adapter.validate_json(json.dumps(event), strict=True) for event in events]


def test_a_response_has_its_items_in_order_whole_and_streamed():
    request = asked(ResponseRequest, tools=[{"name": "f"}])
    whole = TheirResponse.model_validate(Response(request, 1).whole(api.GenerateResponse(**WHOLE)))
    assert [item.type for item in whole.output] == ["reasoning", "message", *["function_call"] * 2]
    assert (whole.output[0].content[0].text, whole.output_text) == ("Hm", "So")
    assert whole.usage.output_tokens_details.reasoning_tokens == 2
    assert whole.unenforced == ["text.format.schema#/not"]
    events = streamed(Response(request, 1), ResponseStreamEvent)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [e.delta for e in events if hasattr(e, "delta")] == [*"HmSo", *['{"a": 1}'] * 2]
    assert [e.item for e in events if e.type == "response.output_item.done"] == whole.output
    assert (events[-1].type, events[-1].response) == ("response.completed", whole)


def test_a_response_that_is_cut_off_says_so_in_its_last_item():
    cut = api.GenerateResponse(
        reasoning="Hm", text="So", finish={"reason": "FINISH_REASON_MAX_TOKENS"}
    )
    whole = Response(asked(ResponseRequest, metadata={"a": "b"}), 1).whole(cut)
    assert [item["status"] for item in whole["output"]] == ["completed", "incomplete"]
    assert (whole["status"], whole["metadata"]) == ("incomplete", {"a": "b"})


def test_parameters_that_are_not_json_are_left_for_the_router_to_refuse():
    request = asked(ResponseRequest, tools=[{"name": "f", "parameters": "{"}])
    assert Response(request, 1).request.tools[0].parameters == "{"


def test_a_message_has_its_blocks_in_order_whole_and_streamed():
    request = asked(MessagesRequest, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    whole = TheirMessage.model_validate(Message(request).whole(api.GenerateResponse(**WHOLE)))
    thinking, text, call = whole.content
    assert (thinking.thinking, text.text, call.input) == ("Hm", "So", {"a": 1})
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (6, 4)
    _, *events, ending, _ = streamed(Message(request), RawMessageStreamEvent)
    stages = [f"{event.type.removeprefix('content_block_')}{event.index}" for event in events]
    assert " ".join(stages) == (
        "start0 delta0 delta0 stop0 start1 delta1 delta1 stop1 start2 delta2 stop2"
    )
    assert ending.delta.stop_reason == whole.stop_reason == "tool_use"
