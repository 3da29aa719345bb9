"""The official `huggingface_hub` client, unchanged, and the paths that it does not call."""

import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.web import events, send
from warmlane.client import Client

KEY = {"Authorization": "Bearer team-key"}
COUNT = "1, 2, 3,"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def hub(served):
    with InferenceClient(f"http://{served.http}", token="team-key", provider="hf-inference") as hub:
        yield hub


def test_only_the_root_repeats_the_prompt_unless_told_otherwise(hub, served):
    assert hub.text_generation(COUNT, max_new_tokens=3) == f"{COUNT} 4,"
    assert hub.text_generation(COUNT, max_new_tokens=3, return_full_text=False) == " 4,"
    body = {"inputs": COUNT, "parameters": {"max_new_tokens": 3}}
    reply = send(served.http, "/generate", body, KEY)
    assert reply.json() == {"generated_text": " 4,"}
    assert reply.headers["x-generated-tokens"] == "3"


def test_details_describe_each_token_and_the_stop_string_stays(hub):
    ask = {"details": True, "stop": ["never", ", 5"], "top_n_tokens": 2, "return_full_text": False}
    whole = hub.text_generation(COUNT, **ask)
    details = whole.details
    assert whole.generated_text == "".join(token.text for token in details.tokens) == " 4, 5"
    assert (details.finish_reason, details.seed, details.prefill) == ("stop_sequence", None, [])
    assert [best["id"] for best, _ in details.top_tokens] == [token.id for token in details.tokens]
    assert all(token.logprob < 0 for token in details.tokens)

    streamed = list(hub.text_generation(COUNT, **ask, stream=True))
    assert [event.token.id for event in streamed] == [token.id for token in details.tokens]
    assert [event.generated_text for event in streamed if event.generated_text] == [" 4, 5"]
    assert streamed[-1].details.generated_tokens == details.generated_tokens == len(streamed)


def test_prefill_has_the_prompts_tokens_but_not_in_a_stream(hub, served):
    ask = {"details": True, "decoder_input_details": True, "max_new_tokens": 1}
    first, *others = prefill = hub.text_generation(COUNT, **ask).details.prefill
    assert "".join(token.text for token in prefill) == COUNT
    assert first.logprob is None and all(token.logprob < 0 for token in others)
    reply = send(served.http, "/generate_stream", {"inputs": COUNT, "parameters": ask}, KEY)
    assert reply.status == 422 and "not supported in a stream" in reply.json()["error"]


def test_a_stream_samples_truncates_and_ends_with_its_details(served):
    parameters = {"sample": True, "seed": 9, "truncate": 4, "max_new_tokens": 2, "details": True}
    reply = send(served.http, "/generate_stream", {"inputs": COUNT, "parameters": parameters}, KEY)
    first, last = events(reply.body)
    assert reply.headers["Content-Type"] == "text/event-stream"
    assert (first["index"], first["generated_text"], first["details"]) == (1, None, None)
    assert last["generated_text"] == first["token"]["text"] + last["token"]["text"]
    expected = {"finish_reason": "length", "generated_tokens": 2, "seed": 9, "input_length": 4}
    assert last["details"] == expected


def test_a_grammar_holds_the_answer(hub):
    answer = hub.text_generation(COUNT, grammar={"type": "regex", "value": "yes|no"})
    assert answer.removeprefix(COUNT) in ("yes", "no")


def test_the_token_that_ends_an_answer_is_special(hub):
    turns = f"<|im_start|>user\n{QUESTION[0]['content']}<|im_end|>\n<|im_start|>assistant\n"
    answer = hub.text_generation(
        f"{turns}The capital of France is Paris.", details=True, stop=["<|im_end|>"]
    )
    assert answer.generated_text.endswith("Paris.")
    assert (answer.details.finish_reason, answer.details.tokens[-1].special) == ("eos_token", True)


def test_a_chat_goes_to_the_default_model_whatever_the_placeholder(hub):
    ask = {"messages": QUESTION, "temperature": 0, "max_tokens": 12}
    chunks = hub.chat_completion(**ask, model="tgi", stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "boolean"}}}
    (choice,) = hub.chat_completion(**ask, response_format=form).choices
    assert isinstance(json.loads(choice.message.content), bool)


def test_features_are_extracted(hub, served):
    texts = ["A cat sits.", "A kitten rests.", "Stocks fell."]
    cat, kitten, stocks = hub.feature_extraction(texts, model=f"http://{served.http}/embed")
    assert cat @ kitten > 0.5 > cat @ stocks


def test_tokens_have_their_places_in_the_input(served):
    text = "Héllo \N{SNOWMAN}<|im_end|>"
    tokens = send(served.http, "/tokenize", {"inputs": text}, KEY).json()
    with Client(served.address, "team-key") as client:
        assert [token["id"] for token in tokens] == client.tokenize(prompt=text)
    assert "".join(text[token["start"] : token["stop"]] for token in tokens) == text


def test_info_needs_a_key_and_health_does_not(hub, served):
    info = hub.get_endpoint_info()
    assert (info["model_id"], info["max_input_tokens"]) == ("chat", 512)
    assert send(served.http, "/info").status == 401
    assert send(served.http, "/health").status == 200


def test_info_describes_the_model_that_the_callers_requests_get(served):
    talker = InferenceClient(f"http://{served.http}", provider="hf-inference", token="talker-key")
    assert talker.get_endpoint_info()["model_id"] == "talk"


@pytest.mark.parametrize("stream", [False, True])
def test_refusals_become_the_clients_own_errors(hub, stream):
    with pytest.raises(ValidationError, match="watermark is not supported"):
        hub.text_generation(COUNT, watermark=True, stream=stream)
    with pytest.raises(ValidationError, match="512"):
        hub.text_generation("word " * 600, stream=stream)
