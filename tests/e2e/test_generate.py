import asyncio
import hashlib
import math

import grpc
import pytest

from tests.chats import CAPITAL, COUNTING, ENDLESS, ask, count_to, counted, text_of
from warmlane.client import AsyncClient, WarmlaneError
from warmlane.v1 import inference_pb2 as api


def test_the_model_answers_and_ends_its_turn(client):
    answer = client.generate(**CAPITAL)
    assert answer.text == "The capital of France is Paris."
    assert answer.finish.reason == api.FINISH_REASON_END_OF_TEXT
    assert answer.model == "chat"
    assert answer.finish.usage.generated_tokens == len(answer.tokens)
    assert answer.finish.usage.prompt_tokens == len(client.tokenize(messages=CAPITAL["messages"]))
    timings = answer.finish.timings
    assert timings.queued.ToTimedelta() < timings.first_token.ToTimedelta()
    assert timings.first_token.ToTimedelta() < timings.total.ToTimedelta()


def test_a_stream_names_itself_first_and_finishes_last(client):
    first, *middle, last = chunks = list(client.stream(**count_to(18)))
    assert text_of(chunks) == counted(18)
    assert first.request_id and first.model == "chat"
    assert not any(chunk.request_id or chunk.model for chunk in [*middle, last])
    assert not any(chunk.HasField("finish") for chunk in [first, *middle])
    assert last.finish.reason == api.FINISH_REASON_MAX_TOKENS


@pytest.mark.parametrize(
    ("stop", "text"),
    [("aris", "The capital of France is P"), ("tal of Fr", "The capi"), ("The", "")],
)
def test_unary_and_stream_end_just_before_a_stop_string(client, stop, text):
    answer = client.generate(**CAPITAL, stop=["France is Lyon", stop])
    assert answer.text == text_of(client.stream(**CAPITAL, stop=stop)) == text
    assert answer.finish.reason == api.FINISH_REASON_STOP_SEQUENCE


def test_a_control_token_stops_an_answer_only_if_a_stop_string_has_all_of_it(client):
    turns = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello!<|im_end|>"
    request = {"prompt": turns, "temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    unstopped = client.generate(**request, stop=["start", "<"])
    assert unstopped.tokens[1].id == client.tokenize(prompt="<|im_start|>")[0]
    assert unstopped.finish.reason == api.FINISH_REASON_MAX_TOKENS
    for stop, text in ("<|im_start|>", "\n"), ("\n<|im_start|>", ""):
        answer = client.generate(**request, stop=stop)
        chunks = list(client.stream(**request, stop=stop))
        assert answer.text == text_of(chunks) == text
        for finish in answer.finish, chunks[-1].finish:
            assert (finish.reason, finish.stop) == (api.FINISH_REASON_STOP_SEQUENCE, stop)


def test_a_prompt_has_the_logprobs_that_its_tokens_get_one_by_one(client):
    prompt = "<|im_start|>" + "The quick brown fox jumps over a lazy dog, " * 4 + "or a 🦊"
    request = {"prompt": prompt, "max_new_tokens": 2, "logprobs": 2, "temperature": 0}
    plain = client.generate(**request)
    answer = client.generate(**request, prompt_logprobs=True)
    tokens = answer.prompt_tokens
    assert not plain.prompt_tokens and answer.finish.usage.cached_prompt_tokens == 0
    assert [token.id for token in tokens] == client.tokenize(prompt=prompt)
    assert "".join(t.text for t in tokens) == b"".join(t.piece for t in tokens).decode() == prompt
    assert [token.HasField("logprob") for token in tokens] == [False] + [True] * (len(tokens) - 1)
    for position in 1, 2, 9, 31, 32, 33, 42:  # Steps score 32 at most.
        before, scored = "".join(token.text for token in tokens[:position]), tokens[position]
        forced = {"prompt": before, "max_new_tokens": 1, "logit_bias": {scored.id: 100}}
        (alone,) = client.generate(**request | forced).tokens
        ours, theirs = ([t.logprob, t.alternatives[0].logprob] for t in (scored, alone))
        # With quantized products, another batch moves a logprob by up to 0.5 in this model.
        assert alone.id == scored.id and ours == pytest.approx(theirs, abs=0.7)

    first, *others = client.stream(**request, prompt_logprobs=True)
    assert len(first.prompt_tokens) == len(tokens) and not any(c.prompt_tokens for c in others)
    (only,) = client.generate(**request | {"prompt": "a"}, prompt_logprobs=True).prompt_tokens
    assert only.text == "a"


def test_characters_that_span_tokens_arrive_whole(client):
    for max_new_tokens in (7, 8, 9):
        chunks = list(client.stream(prompt="🦊" * 8, temperature=0, max_new_tokens=max_new_tokens))
        assert set(text_of(chunks)) == {"🦊"}
        assert len(text_of(chunks)) < max_new_tokens


def test_the_returned_seed_repeats_the_answer(client):
    request = ENDLESS | {"temperature": 1, "max_new_tokens": 24}
    client.generate(**request)
    first = client.generate(**request)
    assert client.generate(**request, seed=first.finish.seed).text == first.text
    assert client.generate(**request, seed=first.finish.seed + 1).text != first.text


def test_ignore_eos_runs_to_the_limit(client):
    answer = client.generate(**CAPITAL, ignore_eos=True)
    assert (answer.finish.reason, len(answer.tokens)) == (api.FINISH_REASON_MAX_TOKENS, 12)


async def test_sixteen_callers_stream_from_one_batch(stack):
    events = []

    async def call(client):
        chunks = []
        async for chunk in client.stream(**count_to(18)):
            events.append("last" if chunk.HasField("finish") else "more" if chunks else "first")
            chunks.append(chunk)
        return text_of(chunks)

    async with AsyncClient(stack.address) as client:
        assert await asyncio.gather(*(call(client) for _ in range(16))) == [counted(18)] * 16
    assert events[: events.index("last")].count("first") == 16


async def test_the_asyncio_client_offers_every_call(stack, client):
    async with AsyncClient(stack.address) as asynchronous:
        assert "Paris" in (await asynchronous.generate(**CAPITAL)).text
        assert await asynchronous.tokenize(prompt="hello") == client.tokenize(prompt="hello")
        assert await asynchronous.list_models() == client.list_models()
        with pytest.raises(WarmlaneError, match="NOT_FOUND") as error:
            await anext(asynchronous.stream(model="nope", prompt="hello"))
    assert error.value.reason == "MODEL_NOT_FOUND"


def test_models_are_listed_with_their_digest_and_limits(client, model_path):
    digest = f"sha256:{hashlib.sha256(model_path.read_bytes()).hexdigest()}"
    limits = {"max_input_length": 1024, "max_total_tokens": 2048}
    assert client.list_models() == [
        api.Model(name="chat", digest=digest, is_default=True, **limits)
    ]


BAD_REQUESTS = [
    ({}, "INVALID_FIELD", "both empty"),
    ({"prompt": "a", "messages": ask("b")}, "INVALID_FIELD", "both set"),
    ({"messages": [{"role": "x" * 50_000}]}, "INVALID_FIELD", 'messages[0].role is "xxx'),
    ({"messages": ask("a") * 1025}, "INVALID_FIELD", "1,025 entries; the limit is 1,024"),
    ({"prompt": "a", "stop": ["x"] * 17}, "INVALID_FIELD", "17 strings; the limit is 16"),
    ({"prompt": "a", "stop": [""]}, "INVALID_FIELD", "stop[0] has 0 bytes"),
    ({"prompt": "a", "temperature": math.nan}, "INVALID_FIELD", "sampling.temperature is nan"),
    ({"prompt": "a", "top_p": -0.5}, "INVALID_FIELD", "sampling.top_p is -0.5"),
    ({"prompt": "a", "top_k": -1}, "INVALID_FIELD", "sampling.top_k is -1"),
    ({"prompt": "a", "repetition_penalty": 0}, "INVALID_FIELD", "repetition_penalty is 0"),
    ({"prompt": "a", "presence_penalty": math.inf}, "INVALID_FIELD", "presence_penalty is inf"),
    ({"prompt": "a", "max_new_tokens": 0}, "INVALID_FIELD", "max_new_tokens is 0"),
    ({"prompt": "a", "max_new_tokens": 2048}, "INVALID_FIELD", "(max_total_tokens)"),
    ({"prompt": "\x04"}, "INVALID_FIELD", "nothing that the model can read"),
    ({"prompt": "a" * 2**21}, "REQUEST_TOO_LARGE", "the limit is 1,048,576"),
    ({"prompt": " a" * 5120}, "PROMPT_TOO_LONG", '5,120 tokens; model "chat" accepts 1,024'),
    ({"prompt": " a" * 99, "max_new_tokens": 2000}, "PROMPT_TOO_LONG", "2,048 together"),
    (
        {"prompt": " a" * 1024, "logprobs": 20, "prompt_logprobs": True},
        "INVALID_FIELD",
        "allows 1,024 tokens in the prompt and the answer together; they would have 1,025",
    ),
]


def test_bad_requests_are_refused_while_another_stream_goes_on(client):
    bystander = client.stream(**count_to(18))
    chunks = [next(bystander)]
    for request, reason, message in BAD_REQUESTS:
        with pytest.raises(WarmlaneError) as error:
            client.generate(**request)
        assert (error.value.code, error.value.reason) == (grpc.StatusCode.INVALID_ARGUMENT, reason)
        assert message in error.value.message
        assert len(error.value.message) < 400
    assert text_of([*chunks, *bystander]) == counted(18)


@pytest.mark.parametrize(
    "odd",
    [
        {"prompt": "a\0b"},
        {"messages": ask("")},
        {"prompt": "a", "temperature": 100, "top_k": 2**31 - 1, "seed": 2**64 - 1},
        {"prompt": "a", "temperature": 1e-300, "repetition_penalty": 0.01},
        {"prompt": "a", "top_p": 0, "typical_p": 0, "min_p": 1},
    ],
)
def test_odd_requests_are_served(client, odd):
    assert len(client.generate(**odd, max_new_tokens=3, ignore_eos=True).tokens) == 3


def test_truncate_cuts_a_prompt_to_what_fits_beside_the_answer(client):
    prompt = "Never mind this. " * 500 + COUNTING["prompt"]
    answer = client.generate(
        prompt=prompt, truncate=True, max_new_tokens=2000, stop=" 9", temperature=0
    )
    assert (answer.finish.usage.prompt_tokens, answer.text) == (48, " 7, 8,")


def test_a_request_leaves_one_log_line_and_none_of_its_text(stack, client):
    answer = client.generate(messages=ask("Repeat: xylophone"), max_new_tokens=8, stop="zebra")
    (line,) = stack.logs("request finished", request_id=answer.request_id)
    assert (line["status"], line["model"]) == ("OK", "chat")
    assert line["generated_tokens"] == len(answer.tokens)
    assert "xylophone" not in stack.stderr and "zebra" not in stack.stderr
