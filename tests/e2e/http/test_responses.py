"""The Responses API, through the official `openai` client."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest

ASK = {"model": "chat", "input": "What is the capital of France?", "temperature": 0}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    days: set[Literal["today"]]


@pytest.fixture
def api(connect):
    with connect() as api:
        yield api


def test_a_response_comes_whole_or_streamed_and_its_input_can_be_counted(api):
    whole = api.responses.create(**ASK)
    assert "Paris" in whole.output_text and whole.status == "completed"
    with api.responses.stream(**ASK) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        last = stream.get_final_response()
    assert "".join(deltas) == last.output_text == whole.output_text and len(deltas) > 1
    counted = api.responses.input_tokens.count(model="chat", input=ASK["input"]).input_tokens
    assert counted == whole.usage.input_tokens == last.usage.input_tokens_details.cached_tokens + 1
    cut = api.responses.create(**ASK, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_pydantic_models_serve_as_formats_and_as_tools(api):
    ask = ASK | {"max_output_tokens": 80}
    parsed = api.responses.parse(**ask, text_format=Weather)
    assert parsed.output_parsed.city == "Paris"
    tools = [openai.pydantic_function_tool(Weather)]
    (call,) = api.responses.parse(**ask, tools=tools, tool_choice="required").output
    assert call.name == "Weather" and isinstance(call.parsed_arguments, Weather)
    chat = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    assert api.chat.completions.create(**chat, tools=tools).usage.completion_tokens == 2


def test_the_agent_example_calls_its_tool_and_answers(served):
    env = {"OPENAI_BASE_URL": f"http://{served.http}/v1", "OPENAI_API_KEY": "team-key"}
    example = Path(__file__).parents[3] / "examples/agent.py"
    printed = subprocess.check_output([sys.executable, example], env=os.environ | env, text=True)
    call, *answer = printed.splitlines()
    assert call.startswith("get_weather(") and call.endswith(" degrees") and answer
