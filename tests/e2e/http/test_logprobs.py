"""The logprobs of a prompt as evaluation harnesses read them, and the bytes of tokens."""

import itertools

import openai
import pytest

from warmlane.v1.inference_pb2 import GenerateResponse, Token
from warmlane_common.dialects.logprobs import shown_bytes
from warmlane_common.dialects.openai.completion import CompletionChoices, CompletionRequest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Of /v1/completions.

ECHO = {"model": "chat", "temperature": 0, "echo": True, "logprobs": 1}
PROMPT = "A 🦊 counts: 1, 2,"


@pytest.fixture
def api(connect):
    with connect() as api:
        yield api


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echo_has_an_entry_for_each_token_whole_or_streamed(api, max_tokens):
    done = api.completions.create(**ECHO, prompt=PROMPT, max_tokens=max_tokens)
    (choice,) = done.choices
    found = choice.logprobs
    assert choice.text == "".join(found.tokens) == PROMPT + " 3"[:max_tokens]
    assert (choice.finish_reason, done.usage.completion_tokens) == ("length", max_tokens)
    assert len(found.tokens) == done.usage.total_tokens
    assert found.text_offset == [0, *itertools.accumulate(map(len, found.tokens[:-1]))]
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    for logprob, top in zip(found.token_logprobs[1:], found.top_logprobs[1:], strict=True):
        assert logprob <= max(top.values()) < 0

    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = api.completions.create(**ECHO, **streamed, prompt=PROMPT, max_tokens=max_tokens)
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join(part.text for part in parts) == choice.text and last.usage == done.usage
    assert [n for part in parts for n in part.logprobs.text_offset] == found.text_offset


def test_a_harness_ranks_endings_by_the_entries_between_its_context_and_the_last(api):
    context = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    context += "The capital of France is"
    length = api.completions.create(**ECHO, prompt=context, max_tokens=0).usage.prompt_tokens
    prompts = [f"{context} Paris.", f"{context} Rome."]
    right, wrong = (
        c.logprobs for c in api.completions.create(**ECHO, prompt=prompts, max_tokens=1).choices
    )
    assert right.tokens[length:] == [" Paris", ".", ""]  # The last one ends the text.
    assert sum(right.token_logprobs[length:-1]) > -1 > -5 > sum(wrong.token_logprobs[length:-1])
    for found, is_greedy in (right, True), (wrong, False):
        best = [max(top.values()) for top in found.top_logprobs[length:-1]]
        assert (best == found.token_logprobs[length:-1]) == is_greedy


def test_an_answer_of_no_tokens_needs_echo(api):
    with pytest.raises(openai.APIStatusError, match="max_tokens is 0"):
        api.completions.create(model="chat", prompt=PROMPT, max_tokens=0)


@pytest.mark.parametrize(
    ("prompt", "texts", "offsets"),
    [
        ("Hi you", ["<s>", " Hi", " you"], [0, 0, 2]),
        ("a b</s>b", [" a", " b", "</s>", " b"], [0, 1, 3, 7]),
        ("a\4b", ["a", "b"], [0, 2]),
        ("cut a a", ["<s>", " a"], [5, 5]),
    ],
)
def test_offsets_pass_over_what_was_added_dropped_or_truncated(prompt, texts, offsets):
    choices = CompletionChoices(CompletionRequest(prompt=prompt, echo=True, logprobs=0), created=0)
    answer = GenerateResponse(prompt_tokens=[Token(text=text) for text in texts])
    (choice,) = choices.whole([answer], "id")["choices"]
    assert choice["logprobs"]["text_offset"] == offsets


def test_each_token_of_an_emoji_has_its_own_bytes(api):
    (choice,) = api.chat.completions.create(
        model="chat",
        messages=[{"role": "user", "content": "Send a fox."}],
        logprobs=True,
        top_logprobs=5,
        temperature=0,
        extra_body={"grammar": 'root ::= "🦊"'},
    ).choices
    tokens = choice.logprobs.content
    assert len(tokens) == 3 and all(token.bytes for token in tokens)
    assert (
        b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content == "🦊"
    )
    assert len({bytes(other.bytes) for other in tokens[-1].top_logprobs}) == 5


def test_text_that_a_stop_string_took_is_not_among_the_bytes():
    assert shown_bytes(Token(text=" P", piece=b" Paris")) == b" P"
    assert shown_bytes(Token(text=" ", piece=b" \xf0\x9f")) == b" \xf0\x9f"
