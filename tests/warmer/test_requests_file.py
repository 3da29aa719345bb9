import json

import pytest

from tests.processes import warmlane
from tests.warmer.configs import config_of
from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import TenantSettings
from warmlane_common.errors import UserError
from warmlane_warmer.requests_file import read_requests

GOOD = '{"prompt": "café\u2028au lait"}'
MODEL = '[models.chat]\nsource = "org/repo"\n'
TABLES = """
[aliases.next]
targets = {chat = 1, code = 0}
[tenants.web]
api_keys = []
[tenants.bot]
api_keys = []
models = ["code"]
"""


def read(tmp_path, content):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_requests(config_of(f'[warming]\nrequests_file = "{path}"\n{TABLES}'))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    lines, problems = read(tmp_path, f"{GOOD}\r\n\r\n \t\r\n{GOOD}".encode(encoding))
    assert [line.number for line in lines] == [1, 4] and not problems
    assert {line.request.prompt for line in lines} == {"café\u2028au lait"}


@pytest.mark.parametrize(
    ("fields", "audience"),
    [
        ({}, {"web": ["chat"], "bot": ["code"]}),
        ({"model": "chat"}, {"web": ["chat"]}),
        ({"model": "next", "maxNewTokens": 5}, {"web": ["chat", "code"]}),
        ({"model": "code", "tenant": "bot"}, {"bot": ["code"]}),
    ],
)
def test_a_line_is_for_every_tenant_that_could_send_it(tmp_path, fields, audience):
    (line,), _ = read(tmp_path, json.dumps({"prompt": "a"} | fields))
    assert line.models_by_tenant == audience


def test_a_chat_gets_its_tenants_system_prompt_unless_it_has_its_own(tmp_path):
    chats = [[{"role": role, "content": "mine"}] for role in ("user", "system")]
    lines, _ = read(tmp_path, "\n".join(json.dumps({"messages": chat}) for chat in chats))

    def contents(**settings):
        tenant = TenantSettings(api_keys=[], system_prompt="tenant's", **settings)
        return [[m.content for m in line.request_of(tenant).messages] for line in lines]

    assert contents() == [["tenant's", "mine"], ["mine"]]
    assert contents(prepend_system_prompt=True) == [["tenant's", "mine"], ["tenant's\n\nmine"]]


def test_tools_and_constraints_are_replayed_and_a_schema_may_be_an_object(tmp_path):
    schema = {"type": "object"}
    fields = {"tools": [{"name": "a", "parameters": schema}], "tool_choice": "none"}
    fields |= {"messages": [{"role": "user"}], "jsonSchema": schema, "logprobs": 999}
    (line,), _ = read(tmp_path, json.dumps(fields))
    request = line.request_of(TenantSettings(api_keys=[]))
    assert request.json_schema == request.tools[0].parameters == json.dumps(schema)
    assert request.tool_choice == "none" and not request.HasField("logprobs")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"prompt": "secret', "not JSON"),
        ('["secret"]', "one object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"promt": "secret"}', "Did you mean prompt?"),
        ('{"prompt": "secret", "prompt": "b"}', "appears twice"),
        ('{"prompt": ["secret"]}', "prompt should be a string"),
        ('{"prompt": "secret \\ud800"}', "prompt should be a string"),
        ('{"prompt": "secret", "max_new_tokens": 1e999}', "max_new_tokens should be a whole"),
        (
            '{"prompt": "secret", "sampling": {"top_p": 1' + "0" * 400 + "}}",
            "sampling.top_p should be",
        ),
        ('{"messages": ["secret"]}', "messages should be"),
        ('{"messages": [{"role": "secret"}]}', "messages[0].role is wrong; it must be"),
        ('{"prompt": "a", "json_schema": "{secret"}', "json_schema is not JSON"),
        ('{"prompt": "a", "tool_choice": "secret"}', "tool_choice is wrong"),
        ("{}", "either prompt or messages"),
        (json.dumps({"prompt": "secret" * 200_000}), "the limit is 1,048,576"),
        (json.dumps({"messages": [{"role": "user"}] * 1025}), "the limit is 1,024"),
        ('{"prompt": "secret", "tenant": ["web"]}', "tenant should be a string"),
        ('{"prompt": "secret", "tenant": "wbe"}', 'no tenant "wbe"'),
        ('{"prompt": "secret", "model": "gone"}', 'no model "gone"'),
        ('{"prompt": "secret", "model": "chat", "tenant": "bot"}', '"bot" may not use'),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_and_the_rest_go_on(tmp_path, bad, message):
    lines, (problem,) = read(tmp_path, f"{GOOD}\n\n{bad}\n{GOOD}\n")
    assert [line.number for line in lines] == [1, 4]
    assert "requests.jsonl: line 3: " in problem and message in problem and "secret" not in problem


def test_lines_and_their_problems_are_bounded(tmp_path):
    lines, problems = read(tmp_path, "bad\n" * 50 + f"{GOOD}\n" * 2000)
    assert len(lines) == 950 and len(problems) == 11
    assert "line 1001: the limit" in problems[0] and "41 more lines" in problems[-1]


def test_check_finds_the_file_beside_the_config_and_lists_its_bad_lines(tmp_path):
    (tmp_path / "warmlane.toml").write_text(f'{MODEL}[warming]\nrequests_file = "a.jsonl"')
    (tmp_path / "a.jsonl").write_text(f"{{}}\n{GOOD}\nbad\n")
    result = warmlane("check", tmp_path / "warmlane.toml")
    assert result.returncode == 1
    assert [line.split(": ")[2] for line in result.stderr.splitlines()] == ["line 1", "line 3"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('retension = "1d"', "warming.retension is not a setting. Did you mean retention"),
        ("timeout = 60", "warming.timeout is 60, but should be a duration"),
    ],
)
def test_a_bad_warming_table_is_one_line(tmp_path, setting, message):
    (tmp_path / "warmlane.toml").write_text(f"{MODEL}[warming]\n{setting}")
    with pytest.raises(UserError, match=message):
        ConfigSource(tmp_path / "warmlane.toml").load()
