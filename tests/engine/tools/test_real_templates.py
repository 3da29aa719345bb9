"""Every real template writes a call, and the engine reads it back, a byte at a time."""

import contextlib
import functools
import json

import numpy as np
import pytest

from tests.chats import ask
from tests.engine import real_templates
from tests.engine.preparers import prepare
from tests.engine.real_templates import GEMMA_4, HARMONY, QWEN_3, Bytes
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import RequestError
from warmlane_engine.constraints import grammars, trial
from warmlane_engine.data.origins import common_length
from warmlane_engine.input.chats import Chats
from warmlane_engine.input.prepare import Preparer
from warmlane_engine.tools.known_formats import FORMATS

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "code": {"type": "string", "description": "A postal code."},
        "days": {"type": "integer", "description": "How many."},
        "extra": {"type": "object", "description": "More.", "properties": {}},
    },
    "required": ["city"],
}
TOOL = {
    "name": "get_weather",
    "description": "Tells the weather.",
    "parameters": json.dumps(SCHEMA),
}
ARGUMENTS = {
    "city": 'Tromsø, "N"\n🦊',
    "code": "9008",
    "days": 3,
    "extra": {"a": [True, None, "x"]},
}
# A template of each family of formats.
FAMILIES = {
    QWEN_3: "JSON in <tool_call>",
    "meta-llama-Llama-3.2-3B-Instruct": "bare JSON",
    "Qwen3.5-4B": "<function=...><parameter=...>",
    "GLM-4.7-Flash": "<arg_key>",
    "MiniMax-M2": "<invoke>",
    "deepseek-ai-DeepSeek-V3.2": "<invoke>",
    "mistralai-Mistral-Nemo-Instruct-2407": "a JSON list after [TOOL_CALLS]",
    "Mistral-Small-3.2-24B-Instruct-2506": "JSON after [TOOL_CALLS]",
    HARMONY: "harmony",
    GEMMA_4: "Gemma 4",
    "LFM2.5-8B-A1B": "Python",
    "Kimi-K2-Instruct": "JSON after <|tool_call_begin|>",
    "deepseek-ai-DeepSeek-V3.1": "JSON after <｜tool▁call▁begin｜>",  # noqa: RUF001
}
WRITING_NO_CALLS = "LFM2-8B-A1B", "LFM2.5-Instruct"
# These describe tools, in formats that we do not read.
FALLING_BACK = {
    *("GigaChat3-10B-A1.8B", "Kimi-K3", "MiniMax-M3", "meetkai-functionary-medium-v3.2"),
    *("muse-glimmer", "muse-spark", "thinkingmachines-Inkling", "thinkingmachines-Inkling-2-Small"),
}


@pytest.fixture(autouse=True)
def no_trial_process(monkeypatch):
    monkeypatch.setattr(
        grammars, "try_grammar", lambda source, _: trial.Verdict(*trial.translate(source))
    )


@functools.cache
def model(name):
    vocabulary = Bytes(real_templates.source(name))
    if name in WRITING_NO_CALLS:  # Their templates do not tell their format, but their tokens do.
        vocabulary.user_ids = {"<|tool_call_start|>": 256}
    chats = Chats(vocabulary)
    served = api.Model(name="chat", max_input_length=90_000, max_total_tokens=99_000)
    return chats, Preparer(chats, vocabulary, served)


def prompt(name, **request):
    preparer = model(name)[1]
    return preparer.token_texts(preparer.tokenize(api.TokenizeRequest(**request)))[0]


async def answer_to(name, request, script="", generated_ids=(), steps=600):
    """The model wants to write `script`, and then to end. It goes on after whatever is forced."""
    answer = await prepare(model(name)[1], request, generated_ids=generated_ids)
    wanted, tokens = [*script.encode(), 256][len(generated_ids) :], []
    for step in range(steps):
        logits = np.random.default_rng(step).random((1, Bytes.size), np.float32)
        logits[0, 256], logits[0, wanted[:1]] = 50, 100
        sampled = answer.consume(logits, draft=[])
        answer.sequence.tokens += sampled
        wanted = wanted[sampled == wanted[:1] :]
        tokens += (end := answer.progress()).tokens
        if end.HasField("end"):
            break
    return tokens, end


def outcome(tokens, end):
    calls = [(call.name, json.loads(call.arguments)) for call in end.tool_calls]
    return "".join(t.reasoning for t in tokens), "".join(t.text for t in tokens), calls


def written_call(name, arguments):
    """What the template writes for a call: from the prompt's end to where the next turn begins."""
    call = {"id": "abcdefghi", "name": "get_weather", "arguments": json.dumps(arguments)}
    turn = {"role": "assistant", "tool_calls": [call]}
    result = {"role": "tool", "content": "RESULT", "tool_call_id": "abcdefghi"}
    before = prompt(name, messages=ask("QUESTION"), tools=[TOOL]).partition("QUESTION")[2]
    after = prompt(name, messages=[*ask("QUESTION"), turn, result], tools=[TOOL])
    after = after.partition("QUESTION")[2].partition("RESULT")[0]
    start = common_length(before, after)
    tag = after.rfind("<", 0, start)  # The two may part within a tag.
    return after[tag if tag > after.rfind(">", 0, start) else start :]


@functools.cache
def tool_templates():
    def describes_tools(name):
        with contextlib.suppress(RequestError):
            function = TOOL | {"parameters": SCHEMA}
            tools = [{"type": "function", "function": function}]
            return "Tells the" in model(name)[0].plain.template.render(ask("Hi"), tools)
        return False

    return [name for name in real_templates.names() if describes_tools(name)]


async def test_a_call_is_read_back_from_what_each_template_writes():
    passing = []
    for name in tool_templates():
        request = {"messages": ask("Well?"), "tools": [TOOL], "reasoning_effort": "none"}
        # This template does not escape quotes, so nobody could read them back.
        arguments = ARGUMENTS | ({"city": "Tromsø"} if name == "LFM2.5-VL" else {})
        if model(name)[0].with_tools.is_native:
            *_, calls = outcome(
                *await answer_to(name, request, written_call(name, arguments), steps=2000)
            )
            assert calls == [("get_weather", arguments)], name
            passing.append(name)
        else:
            assert "<tool_call>\n{" in written_call(name, arguments), name
    assert set(tool_templates()) - set(passing) == FALLING_BACK and len(passing) >= 55


@pytest.mark.parametrize(("name", "label"), FAMILIES.items())
def test_each_family_has_its_own_format(name, label):
    assert model(name)[0].with_tools.calls.label.startswith(label)


@pytest.mark.parametrize("calls", FORMATS, ids=lambda calls: calls.label)
def test_each_format_reads_what_it_writes(calls):
    written = [("get_weather", ARGUMENTS), ("time", {})]
    found, end = calls.read(text := calls.write(written), 0, {"get_weather": SCHEMA, "time": {}})
    assert [(call.name, json.loads(call.arguments)) for call in found] == written
    assert not text[end:].strip()
    assert calls.read(text[: text.index("9008")], 0, {"get_weather": SCHEMA}) == ([], 0)


STRICT = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["°C"]},
        "days": {"type": "integer", "minimum": 7, "maximum": 7},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    },
    "required": ["unit", "days"],
    "additionalProperties": False,
}
STRICT_TOOLS = [{"name": "other"}, {"name": "get_weather", "parameters": json.dumps(STRICT)}]


def script_of(name, arguments, tool="get_weather"):
    return model(name)[0].with_tools.calls.write([(tool, arguments)])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("how", ["strict", "required", "allowed"])
async def test_a_constrained_call_has_the_models_own_form(name, how):
    request = {"messages": ask("Well?"), "reasoning_effort": "none"} | {
        "strict": {"tools": [tool | {"strict": True} for tool in STRICT_TOOLS]},
        "required": {"tools": STRICT_TOOLS, "tool_choice": "required"},
        "allowed": {"tools": STRICT_TOOLS, "allowed_tools": ["get_weather"]},
    }[how]
    good = {"unit": "°C", "days": 7, "note": "a <b> c"}
    tokens, end = await answer_to(name, request, script := script_of(name, good))
    assert outcome(tokens, end) == ("", "", [("get_weather", good)])
    assert script[:-60].encode() in bytes(token.id for token in tokens if token.id < 256)
    bad = script_of(name, {"unit": "°C", "days": 8}, "other" if how == "allowed" else "get_weather")
    calls = outcome(*await answer_to(name, request, bad, steps=len(bad) + 50))[2]
    assert all(tool == "get_weather" for tool, _ in calls)
    assert how == "allowed" or all(given["days"] == 7 for _, given in calls)


@pytest.mark.parametrize("name", FAMILIES)
async def test_strict_tools_leave_room_for_an_answer_and_for_a_response_format(name):
    tools = [tool | {"strict": True} for tool in STRICT_TOOLS]
    request = {"messages": ask("Well?"), "tools": tools, "reasoning_effort": "none"}
    assert outcome(*await answer_to(name, request, "It is 5 < 6.")) == ("", "It is 5 < 6.", [])
    request["json_schema"] = '{"enum": [42]}'
    assert outcome(*await answer_to(name, request, FINAL * (name == HARMONY) + "42")) == (
        "",
        "42",
        [],
    )
    call = script_of(name, good := {"unit": "°C", "days": 7})
    assert outcome(*await answer_to(name, request, call)) == ("", "", [("get_weather", good)])


@pytest.mark.parametrize("name", FAMILIES)
async def test_calls_get_no_invented_keys_and_what_is_not_enforced_is_named(name):
    tags = {"type": "array", "items": {"$ref": "#/properties/n"}, "uniqueItems": True}
    tagged = {"properties": {"tags": tags, "n": {"type": "integer"}}, "required": ["tags"]}
    tools = [
        {"name": "other", "parameters": '{"type": "object", "properties": {}}', "strict": True},
        {"name": "get_weather", "parameters": json.dumps(tagged), "strict": True},
    ]
    request = {"messages": ask("Well?"), "tools": tools, "reasoning_effort": "none"}
    tokens, end = await answer_to(name, request, script_of(name, {"tags": [1, 2]}))
    assert outcome(tokens, end)[2] == [("get_weather", {"tags": [1, 2]})]
    assert end.unenforced == ["tools[1].parameters#/properties/tags/uniqueItems"]
    script = script_of(name, {"type": "object"}, "other")
    tokens, end = await answer_to(name, request | {"tool_choice": "other"}, script)
    assert outcome(tokens, end)[2] == [("other", {})] and not end.unenforced
    assert b"object" not in bytes(token.id for token in tokens if token.id < 256)


FINAL = "<|channel|>final<|message|>"
THOUGHTS = {
    QWEN_3: "<think>\n{}\n</think>\n\n{}",
    "Qwen3.5-4B": "{}\n</think>\n\n{}",  # Its template opens the block.
    HARMONY: "<|channel|>analysis<|message|>{}<|end|><|start|>assistant" + FINAL + "{}",
    GEMMA_4: "<|channel>thought\n{}\n<channel|>{}",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]{}[/THINK]{}",
}


@pytest.mark.parametrize("name", THOUGHTS)
async def test_reasoning_is_apart_and_stops_and_schemas_come_after_it(name):
    request = {"messages": ask("Well?"), "reasoning_effort": "high", "stop": ["STOP"]}
    script = THOUGHTS[name].format("Hm, é STOP <a>", "12 STOP 3")
    whole, end = await answer_to(name, request, script)
    assert outcome(whole, end) == ("Hm, é STOP <a>", "12 ", [])
    assert 14 < end.usage.reasoning_tokens < len(whole) - 7
    for steps in range(1, len(whole), 2):  # Wherever its engine dies.
        sent, _ = await answer_to(name, request, script, steps=steps)
        more, last = await answer_to(name, request, script, [token.id for token in sent])
        assert (sent + more, last.usage.reasoning_tokens) == (whole, end.usage.reasoning_tokens)
    constrained = await answer_to(name, request | {"regex": "[0-9]{2}"}, script)
    assert outcome(*constrained) == ("Hm, é STOP <a>", "12", [])


@pytest.mark.parametrize("name", THOUGHTS)
async def test_a_budget_ends_the_reasoning_and_the_answer_follows(name):
    request = {"messages": ask("Well?"), "reasoning_effort": "high", "max_reasoning_tokens": 40}
    script = THOUGHTS[name].format("x" * 200, "")
    whole, end = await answer_to(name, request | {"regex": "xx"}, script)
    reasoning, text, _ = outcome(whole, end)
    assert 0 < len(reasoning) <= 40 and text == "xx"


async def test_a_call_within_the_reasoning_is_not_made():
    considered, made = (script_of(QWEN_3, {"city": city}) for city in ("Oslo", "Bergen"))
    request = {"messages": ask("Well?"), "tools": [TOOL]}
    result = outcome(*await answer_to(QWEN_3, request, THOUGHTS[QWEN_3].format(considered, made)))
    assert result == (considered, "", [("get_weather", {"city": "Bergen"})])


def test_callers_switch_reasoning_by_effort_or_by_the_templates_own_variable():
    question, closed = ask("Well?"), "<think>\n\n</think>\n\n"
    assert not prompt(QWEN_3, messages=question).endswith(closed)
    assert prompt(QWEN_3, messages=question, reasoning_effort="none").endswith(closed)
    switch = '{"enable_thinking": false}'
    assert prompt(QWEN_3, messages=question, chat_template_kwargs=switch).endswith(closed)
    assert "Reasoning: high" in prompt(HARMONY, messages=question, reasoning_effort="high")


def test_a_final_message_is_continued_on_request():
    chat = {"messages": [*ask("Well?"), {"role": "assistant", "content": "It is"}]}
    for name, end in [
        (QWEN_3, "<|im_start|>assistant\nIt is"),
        ("Qwen3.5-4B", "<think>\n</think>\n\nIt is"),
        (HARMONY, "<|start|>assistant<|channel|>final<|message|>It is"),
    ]:
        assert prompt(name, continue_final_message=True, **chat).endswith(end)


def awkward_chat():
    calls = [
        {"id": "a", "name": "get_weather", "arguments": '{"city": "Text5"}'},
        {"id": "b", "name": "get_weather", "arguments": '{"city": "Text6'},
    ]
    return [
        {"role": "system", "content": "Text0"},
        {"role": "system", "content": "Text1"},
        {"role": "user", "content": "Text2", "name": "Text3"},
        {"role": "assistant", "content": "Text4", "reasoning": "Hm", "tool_calls": calls},
        {"role": "tool", "content": "Text7", "tool_call_id": "a"},
        {"role": "tool", "content": "Text8", "tool_call_id": "b"},
        {"role": "assistant", "content": "Text9"},
        {"role": "user", "content": "Text10"},
        {"role": "user", "content": "Text11"},
    ]


def test_an_ordinary_chat_fits_every_template_of_a_chat_model():
    nullable = {"properties": {"city": {"type": ["string", "null"]}, "any": {}}}
    tools, refused = [TOOL | {"parameters": json.dumps(nullable)}], set()
    for name in real_templates.names():
        try:
            texts = [prompt(name, messages=awkward_chat(), tools=given) for given in (tools, [])]
        except RequestError as error:
            assert error.reason == "TEMPLATE_REFUSED"
            refused.add(name)
        else:
            assert all(f"Text{n}" in text for n in range(12) for text in texts), name
            assert "Tells the" in texts[0], name
    assert {name for name in refused if not name.endswith(("-tts", "-ASR"))} == {
        "fireworks-ai-llama-3-firefunction-v2",  # It needs variables of its own.
        "google-translategemma-4b-it",  # It takes only texts with their languages.
    }


def tool_loop(**turn):
    call = {"id": "abcdefghi", "name": "get_weather", "arguments": "{}"}
    return [
        {"role": "system", "content": "RULES"},
        *ask("Well?"),
        {"role": "assistant", "tool_calls": [call], **turn},
        {"role": "tool", "content": "RESULT", "tool_call_id": "abcdefghi"},
    ]


def test_a_tool_loop_keeps_its_order_its_reasoning_and_the_models_own_form():
    talking = tool_loop(content="TEXT", reasoning="THOUGHT")
    gemma = prompt(GEMMA_4, messages=talking, tools=[TOOL])
    assert gemma.index("TEXT") < gemma.index("RESULT") and gemma.endswith("<tool_response|>")
    assert "THOUGHT" in prompt(HARMONY, messages=talking, tools=[TOOL])
    nemo = prompt("mistralai-Mistral-Nemo-Instruct-2407", messages=tool_loop(), tools=[TOOL])
    assert "RULES" in nemo and nemo.endswith("[/TOOL_RESULTS]")


@pytest.mark.parametrize(
    ("name", "script"),
    [
        (QWEN_3, '<tool_call>{"name":"get_weather","arguments":{"city":"O"},"days":3}</tool_call>'),
        (QWEN_3, '<tool_call>{"name":"get_weather","arguments":{}},"days":3}</tool_call>'),
        ("meta-llama-Llama-3.2-3B-Instruct", '{"name":"get_weather"} is the tool for that.'),
        (
            "Qwen3.5-4B",
            "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n"
            "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
async def test_a_call_that_is_written_wrongly_comes_back_as_text(name, script):
    request = {"messages": ask("Well?"), "tools": [TOOL], "reasoning_effort": "none"}
    assert outcome(*await answer_to(name, request, script)) == ("", script, [])


async def test_a_template_like_smollm3s_describes_tools_and_leaves_calls_to_the_content():
    source = """{% if tools and '/plain' not in messages[0].content %}{{ tools }}
Answer in <tool_call></tool_call>.{% endif %}
{% for m in messages %}{{ m.content.replace('/plain', '') }}</s>{% endfor %}"""
    chats = Chats(Bytes(source))

    def render(messages):
        request = api.TokenizeRequest(messages=messages, tools=[TOOL])
        text, _ = chats.render(request, chats.turns(request.messages))
        return bytes(i % 256 for i in chats.tokenizer.encode_rendered(text, reading)).decode()

    reading = chats.tokenizer.reading()
    assert chats.with_tools.is_native and chats.with_tools.calls.label == FAMILIES[QWEN_3]
    assert '<tool_call>\n{"name": "get_weather"' in render(tool_loop())
    assert "Tells the weather" in render([{"role": "system", "content": "/plain"}, *ask("Hi")])
    # A switch counts only as a word, so deleting it makes no control token and spoils no text.
    assert render(ask("a /plain b </pl/plains> </plain/s> x.org/plains")).endswith(
        "a  b </pl/plains> </plain/s> x.org/plains\0"
    )


def test_a_reasoning_marker_in_a_past_answer_cuts_nothing_off():
    said = {"role": "assistant", "content": "Close it with </think> always"}
    assert said["content"] in prompt(QWEN_3, messages=[*ask("How?"), said, *ask("Why?")])


def test_a_template_that_wants_parts_gets_them_and_one_that_drops_text_is_refused():
    def render(source):
        chats = Chats(Bytes(source))
        return chats.render(api.TokenizeRequest(), chats.turns([api.Message(**ask("Hi")[0])]))[0]

    loop = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    assert render(loop) == "Hi"
    with pytest.raises(RequestError, match="leaves out some of these messages"):
        render("{% for m in messages %}{{ m.role }}{% endfor %}")


def test_a_named_template_for_tools_is_used_only_with_tools():
    vocabulary = Bytes("plain {{ messages[0].content }}")
    vocabulary.tool_use_template = real_templates.source(
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
    )
    chats = Chats(vocabulary)
    turns = chats.turns([api.Message(role="user", content="Hi")])
    assert chats.render(api.TokenizeRequest(), turns)[0] == "plain Hi"
    assert "<tools>" in chats.render(api.TokenizeRequest(tools=[TOOL]), turns)[0]
