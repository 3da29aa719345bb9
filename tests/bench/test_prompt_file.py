from itertools import islice

import pytest

from warmlane_bench.prompt_file import cycled, read_prompts
from warmlane_bench.targets import Request
from warmlane_common.errors import UserError


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "prompts").write_bytes(text.encode(encoding))
        return read_prompts(tmp_path / "prompts", tokens=48)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_read_the_same_however_they_were_saved(read, encoding):
    assert read("\r\nWhy?\r\n \r\n{name} é", encoding) == [
        Request([user("Why?")], 48),
        Request([user("{name} é")], 48),
    ]
    lines = '\r\n{"prompt": "a\u2028b", "id": 1}\r\n\r\n'
    lines += '{"messages": [{"role": "user", "content": "c"}], "max_new_tokens": 3}'
    assert read(lines, encoding) == [Request("a\u2028b", 48), Request([user("c")], 3)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "secret', "not JSON"),
        ('["secret"]', "one object"),
        ('{"text": "secret"}', "either prompt or messages"),
        ('{"prompt": ["secret"]}', "prompt should be a string"),
        ('{"prompt": "secret\\ud800"}', "surrogate"),
        ('{"prompt": "secret", "max_new_token": 3}', "Did you mean max_new_tokens"),
        ('{"prompt": "secret", "max_new_tokens": NaN}', "whole number"),
        ('{"messages": [{"role": "secret"}]}', r"messages\[0\].role"),
    ],
)
def test_a_bad_line_is_named_and_not_quoted(read, line, cause):
    with pytest.raises(UserError, match=f"line 3: .*{cause}") as error:
        read(f'{{"prompt": "fine"}}\n\n{line}\n')
    assert "secret" not in str(error.value)


def test_joined_files_each_bring_a_bom_and_any_white_space_is_blank(read):
    text = '\ufeff{"prompt": "a"}\u00a0\r\u3000\r\ufeff{"prompt": "b"}'
    assert read(text) == [Request("a", 48), Request("b", 48)]


def test_an_empty_file_is_refused(read):
    with pytest.raises(UserError, match="has no prompts"):
        read("\n\n")


def test_a_short_file_never_repeats_a_question_but_keeps_its_system_prompt():
    system = {"role": "system", "content": "Be brief."}
    requests = islice(cycled([Request([system, user("Why?")], 1)]), 3)
    assert [request.prompt for request in requests] == [
        [system, user(text)] for text in ("Why?", "2. Why?", "3. Why?")
    ]
