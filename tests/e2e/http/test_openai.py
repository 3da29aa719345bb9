"""The official `openai` client, unchanged."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from warmlane.client import Client

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Of /v1/completions.

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "chat", "temperature": 0}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    sunny: bool


@pytest.fixture
def api(connect):
    with connect() as api:
        yield api


def test_a_chat_is_answered_whole_and_streamed_and_then_from_the_cache(api, served):
    ask = GREEDY | {"messages": QUESTION, "max_completion_tokens": 20}
    whole = api.chat.completions.create(**ask)
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, whole.model) == ("stop", "chat")
    assert served.wait_for(lambda: served.logs("request finished", request_id=whole._request_id))

    stream = api.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    *chunks, last = stream
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content
    assert (chunks[-1].choices[0].finish_reason, last.choices) == ("stop", [])
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1
    assert {c.id for c in chunks} == {f"chatcmpl-{stream.response.headers['x-request-id']}"}


def test_n_choices_differ_and_share_one_prompt(api):
    ask = {"model": "chat", "messages": QUESTION, "max_tokens": 6, "temperature": 2, "seed": 5}
    one = api.chat.completions.create(**ask)
    with api.chat.completions.stream(**ask, n=3, stream_options={"include_usage": True}) as stream:
        three = stream.until_done().current_completion_snapshot
    assert len({choice.message.content for choice in three.choices}) == 3
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    assert three.usage.completion_tokens > one.usage.completion_tokens


def test_a_list_of_prompts_is_completed_in_order(api):
    done = api.completions.create(
        **GREEDY, prompt=["1, 2, 3,", "a, b, c,"], n=2, stop=[" 5", " e"], echo=True
    )
    assert [c.text for c in done.choices] == ["1, 2, 3, 4,"] * 2 + ["a, b, c, d,"] * 2
    assert [(c.index, c.finish_reason) for c in done.choices] == [(n, "stop") for n in range(4)]


def test_logprobs_come_in_the_shapes_of_both_endpoints(api):
    (chat,) = api.chat.completions.create(
        **GREEDY, messages=QUESTION, max_tokens=3, logprobs=True, top_logprobs=2
    ).choices
    assert b"".join(bytes(t.bytes) for t in chat.logprobs.content) == chat.message.content.encode()
    for token in chat.logprobs.content:
        best, second = token.top_logprobs
        assert 0 > token.logprob == best.logprob > second.logprob

    chunks = api.completions.create(**GREEDY, prompt="1, 2,", max_tokens=3, logprobs=2, stream=True)
    parts = [chunk.choices[0].logprobs for chunk in chunks]
    assert [token for part in parts for token in part.tokens] == [" ", "3", ","]
    assert [offset for part in parts for offset in part.text_offset] == [5, 6, 7]
    assert parts[0].top_logprobs[0][" "] == parts[0].token_logprobs[0] < 0


def test_an_answer_is_held_to_its_response_format(api):
    ask = GREEDY | {"messages": QUESTION}
    (choice,) = api.chat.completions.parse(**ask, max_tokens=40, response_format=Weather).choices
    assert isinstance(choice.message.parsed, Weather)
    any_object = {"type": "json_object"}
    (choice,) = api.chat.completions.create(**ask, max_tokens=2, response_format=any_object).choices
    assert choice.message.content.startswith("{")


def test_a_streamed_tool_call_can_be_sent_back_with_its_result(api):
    ask = GREEDY | {"tools": [openai.pydantic_function_tool(Weather)], "max_tokens": 60}
    with api.chat.completions.stream(**ask, messages=QUESTION, tool_choice="required") as stream:
        (choice,) = stream.get_final_completion().choices
    call = choice.message.tool_calls[0]
    assert choice.finish_reason == "tool_calls"
    assert Weather(**json.loads(call.function.arguments))

    result = {"role": "tool", "tool_call_id": call.id, "content": "It rains."}
    ask |= {"messages": [*QUESTION, choice.message, result], "max_tokens": 2}
    assert api.chat.completions.create(**ask, tool_choice="none").choices[0].message.content


def test_embeddings_equal_those_of_grpc_in_either_encoding(api, served):
    texts = ["A cat sits.", "Stocks fell."]
    with Client(served.address, "team-key") as client:
        expected = client.embed(texts, model="vectors")
    for encoding in {}, {"encoding_format": "float"}:
        got = api.embeddings.create(model="vectors", input=texts, dimensions=384, **encoding)
        assert got.usage.total_tokens == expected.usage.prompt_tokens
        for ours, theirs in zip(got.data, expected.embeddings, strict=True):
            assert ours.embedding == pytest.approx(theirs.values, abs=1e-3)
    with pytest.raises(openai.BadRequestError, match="dimensions is 385"):
        api.embeddings.create(model="vectors", input="A cat.", dimensions=385)


def test_a_tenant_sees_its_own_models(api, connect):
    names = ["chat", "hf.co/smol:135m", "ranker", "talk", "vectors"]
    assert [model.id for model in api.models.list()] == names
    assert api.models.retrieve("vectors").embedding_dimensions == 384
    with pytest.raises(openai.NotFoundError):
        connect("narrow-key").models.retrieve("vectors")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("key", "fields", "status", "code"),
    [
        ("wrong-key", {}, 401, "invalid_api_key"),
        ("narrow-key", {"model": "vectors"}, 403, "model_not_allowed"),
        ("team-key", {"model": "gpt-4"}, 404, "model_not_found"),
        ("team-key", {"prompt": "word " * 600}, 400, "context_length_exceeded"),
        ("team-key", {"top_p": 2}, 400, "invalid_field"),
        ("team-key", {"suffix": "end"}, 400, "invalid_field"),
    ],
)
def test_a_refusal_has_its_status_for_a_stream_too(connect, stream, key, fields, status, code):
    with pytest.raises(openai.APIStatusError) as refused:
        connect(key).completions.create(**{"model": "chat", "prompt": "Hi"} | fields, stream=stream)
    assert (refused.value.status_code, refused.value.code) == (status, code)
    assert refused.value.request_id


def test_a_spent_budget_says_when_to_retry(connect):
    ask = {"model": "chat", "prompt": "Hi", "max_tokens": 1}
    connect("slow-key").completions.create(**ask)
    with pytest.raises(openai.RateLimitError) as refused:
        connect("slow-key").completions.create(**ask, stream=True)
    assert 1 < int(refused.value.response.headers["Retry-After"]) <= 60
