"""From a body to the router's requests."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmlane_common.dialects import bodies
from warmlane_common.dialects.errors import HttpError
from warmlane_common.dialects.openai.chat_request import ChatRequest
from warmlane_common.dialects.openai.completion import CompletionRequest
from warmlane_common.dialects.tgi.requests import Generation, Parameters
from warmlane_gateway import codec

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"b": {}, "a": {}}}


def parse(kind, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return bodies.check(kind, codec.decode(data))


def tgi(**parameters):
    return parse(Generation, {"inputs": "Hello", "parameters": parameters}).request(streamed=False)


def chats(**fields):
    return parse(ChatRequest, {"messages": HELLO} | fields).requests()


def completions(**fields):
    return parse(CompletionRequest, {"prompt": "Hello"} | fields).requests()


def test_each_api_has_its_own_defaults():
    (chat,), (completion,) = chats(), completions()
    assert (tgi().sampling.temperature, tgi().max_new_tokens) == (0, 100)
    assert (completion.default_temperature, completion.max_new_tokens) == (1, 16)
    assert (chat.default_temperature, chat.HasField("max_new_tokens")) == (1, False)


@pytest.mark.parametrize(
    ("parameters", "temperature"),
    [
        ({"do_sample": True}, 1),
        ({"sample": True}, 1),
        ({"top_k": 5}, 1),
        ({"temperature": 0.5, "do_sample": False}, 0.5),
        ({"temperature": 1.0, "seed": 7, "repetition_penalty": 1.2}, 0),
        ({"temperature": 0, "do_sample": True}, 0),
    ],
)
def test_tgi_samples_when_asked_to_or_given_a_filter(parameters, temperature):
    assert tgi(**parameters).sampling.temperature == temperature


def test_nulls_neutral_values_and_harmless_parameters_change_nothing():
    assert tgi(best_of=1, watermark=False, adapter_id=None, top_k=None, stop=[]) == tgi()
    assert (
        chats(safety_identifier="u", store=True, metadata={}, modalities=["text"], seed=-1)
        == chats()
    )
    assert chats(model="tgi", max_tokens=-1, top_k=-1, mirostat=0, cache_prompt=True) == chats()


def test_the_extras_of_llama_server_arrive():
    (request,) = chats(
        top_k=3, min_p=0.1, repeat_penalty=1.5, ignore_eos=True, n_predict=9, grammar='root ::= "a"'
    )
    sampling = request.sampling
    assert (sampling.top_k, sampling.min_p, sampling.repetition_penalty) == (3, 0.1, 1.5)
    assert (request.ignore_eos, request.max_new_tokens) == (True, 9)
    assert request.grammar == 'root ::= "a"'


def test_a_schema_arrives_in_its_own_order_however_it_is_wrapped():
    requests = [
        tgi(grammar={"type": "json", "value": SCHEMA}),
        tgi(grammar={"type": "json", "value": json.dumps(SCHEMA)}),
        tgi(grammar={"type": "json_schema", "value": {"name": "n", "schema": SCHEMA}}),
        *chats(response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}),
        *chats(response_format={"type": "json_object", "value": SCHEMA}),
        *chats(response_format={"type": "json_object", "schema": SCHEMA}),
        *chats(json_schema=SCHEMA),
    ]
    assert {request.json_schema for request in requests} == {json.dumps(SCHEMA)}


def test_choices_get_seeds_of_their_own_and_one_routing_key():
    requests = completions(prompt=["a", "b"], n=2, seed=1)
    assert [request.prompt for request in requests] == ["a", "a", "b", "b"]
    first, second, third, _ = (request.sampling.seed for request in requests)
    assert first == third == 1
    assert second not in [1, *(request.sampling.seed for request in completions(n=2, seed=2))]
    (key,) = {request.routing_key for request in requests}
    assert key


def test_our_own_parameters_reach_the_router():
    (request,) = chats(truncate=True, batch_priority=True)
    assert request.truncate and request.batch_priority


def test_a_conversation_with_parts_and_calls_arrives_whole():
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    (request,) = chats(
        messages=[
            {"role": "developer", "content": parts},
            {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
            {"role": "tool", "content": "2", "tool_call_id": "c1", "name": "f"},
        ],
        tool_choice={"type": "function", "function": {"name": "f"}},
    )
    system, assistant, tool = request.messages
    assert (system.role, system.content) == ("system", "a\nb")
    assert (assistant.tool_calls[0].arguments, tool.tool_call_id) == ('{"x": 1}', "c1")
    assert request.tool_choice == "f"


def test_reasoning_strict_tools_and_names_reach_the_router():
    tool = {"type": "function", "function": {"name": "f", "strict": True}}
    (request,) = chats(
        messages=[{"role": "assistant", "content": "a", "reasoning_content": "Hm", "name": "Bot"}],
        tools=[tool],
        tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool]}},
        reasoning_effort="low",
        chat_template_kwargs={"a": 1},
    )
    assert (request.messages[0].reasoning, request.messages[0].name) == ("Hm", "Bot")
    assert (request.tools[0].strict, request.tool_choice) == (True, "auto")
    assert (request.allowed_tools, request.reasoning_effort) == (["f"], "low")
    assert request.chat_template_kwargs == '{"a": 1}'


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize(
    ("send", "fields", "message"),
    [
        (tgi, {"best_of": 2}, "parameters.best_of is not supported. Leave it out, or send 1."),
        (tgi, {"max_tokens": 5}, "The nearest parameter is max_new_tokens."),
        (tgi, {"max_new_tokens": 2**31}, "parameters.max_new_tokens should be less than or equal"),
        (tgi, {"temperature": 10**400}, "parameters.temperature should be a"),
        (tgi, {"stop": 3}, "parameters.stop should be a string or an array of strings."),
        (tgi, {"grammar": {"type": "regex"}}, "parameters.grammar.value is required."),
        (tgi, {"grammar": {"type": "json", "value": {}, "schema": SCHEMA}}, "is given twice"),
        (chats, {"mirostat": 2}, "mirostat is not supported"),
        (chats, {"stream": "yes"}, "stream should be a valid boolean."),
        (chats, {"messages": []}, "messages is empty."),
        (chats, {"messages": HELLO * 3000}, "messages has over 2,048 entries."),
        (chats, {"messages": ["Hello"]}, "messages[0] should be an object."),
        (chats, {"messages": IMAGE}, 'messages[0].content[0].type is "image_url", but only "text"'),
        (chats, {"logit_bias": {"hi": 1}}, "logit_bias should have token ids as its keys."),
        (chats, {"top_logprobs": 2}, "top_logprobs needs logprobs to be true."),
        (chats, {"logprobs": True, "top_logprobs": 21}, "top_logprobs should be less than or"),
        (tgi, {"top_n_tokens": 21}, "parameters.top_n_tokens should be less than or equal"),
        (chats, {"max_tokens": 5, "n_predict": 6}, "max_tokens differs from n_predict."),
        (chats, {"tool_choice": {"function": {"name": "none"}}}, "tool_choice should be"),
        (chats, {"add_generation_prompt": False}, "must be the opposite of continue_final"),
        (chats, {"n": 33}, "n asks for 33 choices in all; the limit is 32."),
        (completions, {"prompt": [1, 2]}, "prompt should be text. Token ids are not supported."),
        (completions, {"suffix": "end"}, "suffix is not supported"),
    ],
)
def test_a_refusal_names_the_parameter(send, fields, message):
    with pytest.raises(HttpError) as refused:
        send(**fields)
    assert refused.value.status == 422
    assert message in refused.value.message


@pytest.mark.parametrize(
    "body",
    [b"", b'{"inputs": "a"', b'{"inputs": "\\ud800"}', b'{"inputs": "\xff"}', b'{"inputs": NaN}'],
)
def test_a_body_that_is_not_json_is_refused(body):
    for data in body, b"[" * 100_000, b"1" * 100_000:
        with pytest.raises(HttpError) as refused:
            parse(Generation, data)
        assert refused.value.status == 400


def test_a_bom_is_no_obstacle():
    assert parse(Generation, b'\xef\xbb\xbf{"inputs": "a"}\r\n').inputs == "a"


WORDS = ["type", "text", "role", "user", "content", "function", "name", "value", "schema", "7"]
ANY_JSON = st.recursive(
    st.sampled_from([None, True, -1, 0, 2, 0.5, 2**31, 2**64, 1e308, "", "json_schema", *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=4,
)


@settings(max_examples=60)
@given(ANY_JSON)
def test_any_value_of_any_parameter_is_served_or_refused(value):
    for send, kind in (tgi, Parameters), (chats, ChatRequest), (completions, CompletionRequest):
        for name in [*kind.model_fields, *kind.unsupported]:
            try:
                send(**{name: value})
            except HttpError as error:
                assert error.status == 422
