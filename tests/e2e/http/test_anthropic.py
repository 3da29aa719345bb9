"""The official `anthropic` client, unchanged."""

from typing import Literal

import anthropic
import pydantic
import pytest

from tests.chats import ask

QUESTION = {"model": "chat", "messages": ask("What is the capital of France?")}
ASK = QUESTION | {"max_tokens": 4096, "extra_body": {"temperature": 0}}  # More than fits.
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}


@pytest.fixture
def connect(served):
    return lambda key: anthropic.Anthropic(base_url=f"http://{served.http}", api_key=key)


@pytest.fixture
def api(connect):
    with connect("migrant-key") as api:
        yield api


def test_a_message_comes_whole_or_streamed_and_its_input_can_be_counted(api, served):
    whole = api.messages.create(**ASK)
    assert "Paris" in whole.content[0].text and whole.stop_reason == "end_turn"
    assert served.wait_for(lambda: served.logs("request finished", request_id=whole._request_id))
    with api.messages.stream(**ASK, stop_sequences=["Paris"]) as stream:
        text, last = "".join(stream.text_stream), stream.get_final_message()
    assert text == whole.content[0].text.partition("Paris")[0]
    assert (last.stop_reason, last.stop_sequence) == ("stop_sequence", "Paris")
    counted = api.messages.count_tokens(**QUESTION).input_tokens
    assert (last.usage.input_tokens, last.usage.cache_read_input_tokens) == (1, counted - 1)
    assert "chat" in [model.id for model in api.models.list()]


def test_a_tool_loop_and_a_format(api):
    class Place(pydantic.BaseModel):
        city: Literal["Paris"]

    tools = [{"name": "weather", "input_schema": CITY}]
    with api.messages.stream(**ASK, tools=tools, tool_choice={"type": "any"}) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    turns = [*ASK["messages"], {"role": "assistant", "content": first.content}, *ask([result])]
    answer = api.messages.create(**ASK | {"messages": turns, "max_tokens": 3}, tools=tools)
    assert (answer.stop_reason, answer.usage.output_tokens) == ("max_tokens", 3)
    assert api.messages.parse(**ASK, output_format=Place).parsed_output.city == "Paris"


def test_the_tool_runner_falls_back_to_sending_whole_conversations(api):
    asked = []

    @anthropic.beta_tool
    def weather(city: Literal["Paris"]) -> str:
        """Gives a city's weather."""
        asked.append(city)
        return "Sunny"

    options = {"tools": [weather], "tool_choice": {"type": "any"}, "max_iterations": 2}
    assert len(list(api.beta.messages.tool_runner(**ASK, **options))) == 2
    assert asked[0] == "Paris"


@pytest.mark.parametrize(
    ("key", "fields", "kind", "words"),
    [
        ("wrong", {}, "authentication_error", "not valid"),
        ("migrant-key", {"model": "claude"}, "not_found_error", 'no model "claude"'),
        ("migrant-key", {"messages": ask("a " * 600)}, "invalid_request_error", "is too long"),
        ("team-key", {}, "invalid_request_error", "max_tokens is 4,096"),
    ],
)
def test_errors_have_anthropics_shape(connect, key, fields, kind, words):
    with connect(key) as api, pytest.raises(anthropic.APIStatusError) as refused:
        api.messages.create(**ASK | fields)
    error = refused.value.body["error"]
    assert error["type"] == kind and words in error["message"] and refused.value.request_id
