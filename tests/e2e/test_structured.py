"""Constraints, tools and logprobs, from the real model."""

import asyncio
import json
import math
import re

import grpc
import jsonschema
import pytest

from tests.chats import CAPITAL, COUNTING, ask, count_to, counted, text_of
from tests.processes import Stack, wait_until, warmlane
from warmlane.client import AsyncClient, WarmlaneError
from warmlane.v1 import inference_pb2 as api

END_ID = 2
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The forecast for a city.", "parameters": CITY}
CALLED = {"role": "assistant", "tool_calls": [{"id": "1", "name": "weather"}]}
# Unconstrained, the model would count on. Its drafts do, so they are wrong at every semicolon.
SPELLED = counted(30).replace("0,", "0;")
SPELLING = COUNTING | {"regex": SPELLED.replace("11", "1[01]")}


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, model_path):
    config = f'[models.default]\nsource = "{model_path}"\nmax_batch_total_tokens = 256\n'
    with Stack(tmp_path_factory.mktemp("cramped"), config=config) as stack:
        yield stack


async def test_each_sequence_of_a_batch_keeps_to_its_own_constraint(stack):
    question = {"messages": ask("Is the weather fine in Paris?"), "temperature": 1, "seed": 1}
    async with AsyncClient(stack.address) as client:
        schema, regex, lark, gbnf, free = await asyncio.gather(
            client.generate(**question, json_schema=CITY),
            client.generate(**question, regex=r"[0-9]{3}-[A-F]{2}"),
            client.generate(**question, grammar='start: "sky: " ("blue" | "grey")'),
            client.generate(**question, grammar='root ::= ("yes" | "no") "!"'),
            client.generate(**count_to(12)),
        )
    jsonschema.validate(json.loads(schema.text), CITY)
    assert re.fullmatch(r"[0-9]{3}-[A-F]{2}", regex.text)
    assert lark.text in ("sky: blue", "sky: grey") and gbnf.text in ("yes!", "no!")
    assert {a.finish.reason for a in (schema, regex, lark, gbnf)} == {api.FINISH_REASON_END_OF_TEXT}
    assert free.text == counted(12)


def test_an_answer_has_only_listed_keys_and_names_what_it_was_not_held_to(client):
    days = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "maxItems": 2}
    schema = {"type": "object", "properties": {"days": days}, "required": ["days"]}
    question = ask("Write JSON with the days 1 and 2, and the city Paris.")
    answer = client.generate(messages=question, json_schema=schema, temperature=0)
    assert json.loads(answer.text).keys() == {"days"}
    assert answer.finish.unenforced == ["json_schema#/properties/days/uniqueItems"]


async def test_constraints_survive_preemption(cramped):
    async with AsyncClient(cramped.address) as client:
        answers = await asyncio.gather(*(client.generate(**SPELLING) for _ in range(4)))
    assert sum(len(answer.tokens) for answer in answers) > 256
    assert [answer.text for answer in answers] == [SPELLED] * 4


async def test_a_constraint_and_a_call_survive_the_death_of_their_engine(cramped):
    note = {"properties": {"n": {"const": counted(22)}}, "required": ["n"]}
    tools = [{"name": "save", "parameters": note | {"additionalProperties": False}}]
    async with AsyncClient(cramped.address) as client:
        saving = client.generate(messages=ask("Go."), tools=tools, tool_choice="required")
        call = asyncio.create_task(saving)
        await client.tokenize(prompt="a")
        stream = client.stream(**SPELLING)
        chunks = [await anext(stream)]
        while len(text_of(chunks)) < 6:  # The call is open too by now, and far from its end.
            chunks.append(await anext(stream))
        cramped.engines("default")[0].kill()
        assert text_of(chunks + [chunk async for chunk in stream]) == SPELLED
        assert json.loads((await call).tool_calls[0].arguments) == {"n": counted(22)}
    wait_until(lambda: len(cramped.logs("request finished", failovers=1)) == 2)


def test_a_demanded_call_fits_its_schema_and_its_result_is_read(client):
    messages = ask("What is the weather in Paris?")
    request = {"tools": [{"name": "time"}, WEATHER], "temperature": 0}
    *earlier, last = chunks = list(
        client.stream(messages=messages, tool_choice="weather", **request)
    )
    (call,) = last.tool_calls
    jsonschema.validate(json.loads(call.arguments), CITY)
    assert (call.name, text_of(chunks)) == ("weather", "")
    assert last.finish.reason == api.FINISH_REASON_TOOL_CALLS
    assert not any(chunk.tool_calls for chunk in earlier)
    assert last.finish.usage.prompt_tokens == len(
        client.tokenize(messages=messages, tools=request["tools"])
    )
    messages.append({"role": "assistant", "tool_calls": [call]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees."})
    answer = client.generate(messages=messages, **request, tool_choice="none", max_new_tokens=30)
    assert "23" in answer.text


def test_logprobs_are_the_models_own_and_come_only_on_request(client):
    plain = client.generate(**CAPITAL)
    assert not any(token.HasField("logprob") or token.alternatives for token in plain.tokens)
    assert [token.control for token in plain.tokens[-2:]] == [False, True]
    first = plain.tokens[0]
    request = CAPITAL | {"max_new_tokens": 1, "logit_bias": {first.id: -100}}
    (token,) = client.generate(**request, logprobs=20).tokens
    best, second, *_ = token.alternatives
    assert (best.id, best.text) == (first.id, first.text)
    assert (second.id, second.logprob) == (token.id, token.logprob)
    logprobs = [other.logprob for other in token.alternatives]
    assert logprobs == sorted(logprobs, reverse=True) and len(logprobs) == 20
    assert sum(map(math.exp, logprobs)) <= 1
    (token,) = client.generate(**request, logprobs=0).tokens
    assert token.logprob < 0 and not token.alternatives


def test_the_model_ends_as_soon_as_min_new_tokens_lets_it(client):
    answer = client.generate(**CAPITAL, logit_bias={END_ID: 100}, min_new_tokens=3)
    assert [token.control for token in answer.tokens] == [False] * 3 + [True]


def tool(**fields):
    return {"messages": ask("a"), "tools": [{"name": "a"} | fields]}


BAD_REQUESTS = [
    ({"logprobs": 21}, "logprobs is 21"),
    ({"logprobs": 20, "max_new_tokens": 1025}, "the limit is 1,024"),
    ({"min_new_tokens": -1}, "min_new_tokens is -1"),
    ({"min_new_tokens": 5, "max_new_tokens": 4}, "above max_new_tokens"),
    ({"max_input_length": -1}, "max_input_length is -1"),
    ({"prompt": "a b c", "max_input_length": 2}, "3 tokens; this request accepts 2"),
    ({"logit_bias": {1: math.nan}}, "logit_bias[1] is nan"),
    ({"logit_bias": dict.fromkeys(range(1025), 1)}, "1,025 entries"),
    ({"logit_bias": {-1: 1}}, "ids from 0 to 49151"),
    ({"logit_bias": {49152: 1}}, "ids from 0 to 49151"),
    ({"regex": "a", "grammar": "b"}, "regex and grammar are both set"),
    ({"regex": "a" * 65537}, "regex has 65,537 bytes"),
    ({"regex": "(a"}, "regex cannot be enforced: unclosed group"),
    ({"json_schema": "{"}, "json_schema is not JSON"),
    ({"json_schema": "[]"}, "must be a JSON object"),
    ({"json_schema": '{"const": NaN}'}, "out of range"),
    ({"json_schema": '{"const": "\\udc00"}'}, "surrogate"),
    ({"json_schema": '{"items":' * 64 + "{}" + "}" * 64}, "the limit is 64 levels"),
    ({"json_schema": "[" * 60_000}, "the limit is 64 levels"),
    ({"tools": [WEATHER]}, "tools need messages"),
    ({"tool_choice": "required"}, "there are no tools"),
    (tool() | {"tool_choice": "b"}, 'tool_choice is "b"'),
    (tool() | {"grammar": "a"}, "no way to call tools"),
    (tool() | {"tools": [WEATHER] * 2}, "the same name"),
    (tool() | {"tools": [WEATHER] * 129}, "129 entries"),
    (tool(name="auto"), "tools[0].name"),
    (tool(name='a"\n'), "tools[0].name"),
    (tool(parameters='{"type": "array"}'), "tools[0].parameters must"),
    ({"messages": [CALLED, *ask("a"), {"role": "tool"}]}, "messages[2] is a tool's turn"),
    ({"messages": [CALLED, {"role": "tool", "tool_call_id": "2"}]}, "messages[1].tool_call_id"),
    ({"messages": [CALLED | {"role": "user"}]}, "only an assistant's"),
]


def test_bad_requests_are_refused_and_a_grammar_that_breaks_down_ends_alone(client):
    bystander = client.stream(**count_to(30))
    chunks = [next(bystander)]
    breaks_down = {"regex": "[0-9]a{1000000000}|b.*", "logit_bias": {39: 100}}, "regex cannot be"
    for request, message in [breaks_down, *BAD_REQUESTS]:
        with pytest.raises(WarmlaneError) as error:
            client.generate(**request if "messages" in request else {"prompt": "a"} | request)
        assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT
        assert message in error.value.message and len(error.value.message) < 400
    assert text_of([*chunks, *bystander]) == counted(30)


def test_the_command_reads_a_schema_that_was_saved_on_windows(stack, tmp_path):
    schema = tmp_path / "city.json"
    schema.write_bytes(json.dumps(CITY, indent=2).replace("\n", "\r\n").encode("utf-16"))
    result = warmlane("generate", "Paris?", "--json-schema", schema, "--address", stack.address)
    jsonschema.validate(json.loads(result.stdout), CITY)
