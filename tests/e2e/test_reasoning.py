"""The test model under a template of the config's own, which makes it reason."""

import openai
import pytest

from tests.chats import ask
from tests.processes import Stack, free_address, warmlane
from warmlane.client import Client, WarmlaneError

TEMPLATE = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking %}<think>{{ opener }}{% else %}<think></think>{% endif %}"""
CONFIG = """
chat_template = "thinking.jinja"
chat_template_kwargs = { enable_thinking = true, opener = "" }
sampling = { temperature = 0 }
[tenants.free]
api_keys = ["free"]
[tenants.frugal]
api_keys = ["frugal"]
max_reasoning_tokens = 6
"""
STORY = {"messages": ask("Tell me a long story."), "ignore_eos": True}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory, model_table):
    folder, http = tmp_path_factory.mktemp("thinker"), free_address()
    (folder / "thinking.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    with Stack(folder, "--http", http, config=f"[models.chat]\n{model_table}{CONFIG}") as stack:
        stack.http = http
        yield stack


def test_a_tenants_budget_ends_the_reasoning_and_the_schema_follows(thinker):
    request = STORY | {"json_schema": {"type": "boolean"}, "max_reasoning_tokens": 50}
    with Client(thinker.address, "frugal") as client:
        answer, chunks = client.generate(**request), list(client.stream(**request))
    assert answer.text in ("true", "false") and "think" not in answer.reasoning
    assert len(answer.reasoning.split()) <= 6 < answer.finish.usage.reasoning_tokens <= 10
    assert "".join(chunk.reasoning for chunk in chunks) == answer.reasoning != ""


def test_a_budget_ends_the_line_before_the_closing_marker(thinker):
    with Client(thinker.address, "frugal") as client:
        usage = client.generate(**STORY, max_new_tokens=16).finish.usage
        assert usage.reasoning_tokens == 6 + len(client.tokenize(prompt="\n</think>"))


def test_openais_sdk_gets_reasoning_apart_and_can_turn_it_off(thinker):
    create = openai.OpenAI(
        base_url=f"http://{thinker.http}/v1", api_key="free"
    ).chat.completions.create
    options = {"model": "chat", "messages": STORY["messages"], "max_tokens": 24}
    options["extra_body"] = {"ignore_eos": True, "max_reasoning_tokens": 8}
    whole = create(**options)
    deltas = [chunk.choices[0].delta for chunk in create(**options, stream=True)]
    message = whole.choices[0].message
    assert message.reasoning_content and message.content
    # They agree because the model's temperature of 0 replaces OpenAI's default of 1.
    assert "".join(getattr(d, "reasoning_content", "") for d in deltas) == message.reasoning_content
    assert "".join(delta.content or "" for delta in deltas) == message.content
    assert whole.usage.completion_tokens_details.reasoning_tokens > 8
    plain = create(**options, reasoning_effort="none")
    assert plain.usage.completion_tokens_details.reasoning_tokens == 0


BEGUN = {
    "messages": [*ask("Hi"), {"role": "assistant", "content": "{"}],
    "continue_final_message": True,
}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reasoning_effort": "lots"}, "must be one of none, minimal"),
        ({"max_reasoning_tokens": -1}, "must be 0 or more"),
        ({"chat_template_kwargs": "[]"}, "must be a JSON object"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"continue_final_message": True}, "ends with an assistant's turn"),
        (BEGUN | {"json_schema": "{}"}, "json_schema is for a whole answer"),
        ({"tools": [{"name": "f"}], "allowed_tools": ["g"]}, "none of the tools"),
    ],
)
def test_a_bad_switch_is_named(thinker, fields, message):
    with Client(thinker.address, "free") as client, pytest.raises(WarmlaneError, match=message):
        client.generate(**STORY | fields)


def test_check_says_what_the_model_supports_and_names_a_broken_template(thinker, tmp_path):
    printed = " ".join(warmlane("check", thinker.config_path).stdout.split())
    assert "reasoning between <think> and </think>" in printed and "not its own" in printed
    (config := tmp_path / "warmlane.toml").write_text(thinker.config_path.read_text())
    (tmp_path / "thinking.jinja").write_text("{% for %}")
    fault = "thinking.jinja: this model's chat template is broken"
    assert fault in warmlane("check", config).stderr and "cache every prefix" in printed
