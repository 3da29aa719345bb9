from datetime import date

import pytest

from tests.chats import ask
from warmlane_common.errors import RequestError, UserError
from warmlane_engine.input.chats import read_template
from warmlane_engine.input.template import ChatTemplate


def render(source):
    return ChatTemplate(source, "<s>", "</s>").render(ask("é<{{ 1 + 1 }}"))


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}", "<s>é<{{ 1 + 1 }}</s>"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "é<{{ 1 + 1 }}"}'),
        ("{{ strftime_now('%Y') }}", str(date.today().year)),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("a{% generation %}b{% endgeneration %}c", "abc"),
        ("  {% if add_generation_prompt %}\nyes{% endif %}", "yes"),
    ],
)
def test_templates_get_what_hugging_face_gives_them(source, text):
    assert render(source) == text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{% for %}", "template is broken"),
        (None, "no chat template. Send a prompt"),
    ],
)
def test_a_template_that_fails_refuses_the_request(source, message):
    with pytest.raises(RequestError, match=message):
        render(source)


@pytest.mark.parametrize(("text", "fault"), [("\n", "is empty"), ("chatml", "never uses")])
def test_a_file_that_is_no_template_is_named(tmp_path, text, fault):
    (path := tmp_path / "chat.jinja").write_text(text)
    with pytest.raises(UserError, match=f"chat.jinja .*{fault}"):
        read_template(str(path))
