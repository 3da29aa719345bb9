import itertools
import json
import random

import pytest

from warmlane.v1.inference_pb2 import EmbedRequest
from warmlane_batch.input_file import MAX_LINE_BYTES, digest_of, open_input
from warmlane_batch.order import prefix_key
from warmlane_batch.requests import parse
from warmlane_common.errors import UserError


def test_lines_keep_their_numbers_past_blank_and_huge_ones(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_bytes(b"\xef\xbb\xbf{}\r\n \r\n" + b"x" * 2 * MAX_LINE_BYTES + b"\n[]")
    with open_input(path) as source:
        lines = list(source)
        assert [(line.number, line.content) for line in lines] == [
            (1, b"{}"),
            (3, None),
            (4, b"[]"),
        ]
        assert [source.read_again(n.number, n.offset, digest_of(n)) for n in lines] == lines
    assert parse(None)[1].reason == "REQUEST_TOO_LARGE"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_is_refused_as_a_whole(tmp_path, encoding):
    (path := tmp_path / "in.jsonl").write_text("{}\n", encoding)
    with pytest.raises(UserError, match="Save it as UTF-8"), open_input(path):
        pass


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([{"prompt": "a"}] * 2),
        json.dumps([{"prompt": "a" * MAX_LINE_BYTES}]),
        "\ufeff\r\n" + json.dumps([{"prompt": "a"}] * 2, indent=2) + "\r\n\r\n",
        '[{"prompt": "a"},\n{"prompt": "b"}]\n',
    ],
    ids=itertools.count(),
)
def test_a_file_that_is_one_array_is_named_with_its_cure(tmp_path, text):
    (path := tmp_path / "in.json").write_text(text)
    with pytest.raises(UserError, match=r"is one JSON array.* jq -c '\.\[\]' "), open_input(path):
        pass


@pytest.mark.parametrize("text", ['["a"]\n{}\n["b"]', '[bad\n{}\n{"prompt": "a"}'])
def test_a_first_line_with_a_bracket_is_only_a_bad_line(tmp_path, text):
    (path := tmp_path / "in.jsonl").write_text(text)
    with open_input(path) as source:
        assert len(list(source)) == 3


def test_content_may_be_empty_or_left_out_of_an_assistants_call():
    call = {"role": "assistant", "content": None, "toolCalls": [{"name": "now"}]}
    _, request = parse(json.dumps({"messages": [{"role": "user", "content": ""}, call]}).encode())
    assert [message.role for message in request.messages] == ["user", "assistant"]


def test_a_line_is_a_request_at_batch_priority_with_schemas_as_objects_or_text():
    schema = {"type": "object", "title": "é"}
    tools = [{"parameters": schema}, {"parameters": json.dumps(schema)}]
    fields = {
        "id": 7,
        "jsonSchema": schema,
        "tools": tools,
        "batch_priority": False,
        "inputs": None,
    }
    fields["sampling"] = {"temperature": 0, "logit_bias": {"5": -100}}
    given_id, request = parse(json.dumps(fields).encode())
    texts = [request.json_schema, *(tool.parameters for tool in request.tools)]
    assert given_id == 7 and request.batch_priority and list(map(json.loads, texts)) == [schema] * 3
    assert request.sampling.HasField("temperature") and request.sampling.logit_bias == {5: -100}
    assert parse(b'{"inputs": ["a"]}') == (None, EmbedRequest(inputs=["a"], batch_priority=True))


@pytest.mark.parametrize(
    ("content", "reason", "message"),
    [
        (b'{"prompt": "secret', "INVALID_JSON", "not JSON"),
        (b'["secret"]', "INVALID_JSON", "one object"),
        (b"[" * 100_000, "INVALID_JSON", "nested too deeply"),
        (b'{"prompt": "secret\xe9"}', "INVALID_JSON", "byte 19 is not UTF-8"),
        (b'{"id": ["secret"]}', "INVALID_FIELD", "id should be"),
        (b'{"max_tokens": 5}', "INVALID_FIELD", "Did you mean max_new_tokens?"),
        (b'{"temperature": 0}', "INVALID_FIELD", "Did you mean sampling.temperature?"),
        (b'{"input": ["secret"]}', "INVALID_FIELD", "Did you mean inputs?"),
        (b'{"messages": [{"contnt": ""}]}', "INVALID_FIELD", "messages[0]. Did you mean content?"),
        (b'{"messages": ["secret"]}', "INVALID_FIELD", "messages should be a list"),
        (b'{"messages": [{"content": null}]}', "INVALID_FIELD", "[0].content is required"),
        (b'{"messages": [{"role": "assistant"}]}', "INVALID_FIELD", "[0].content is required"),
        (b'{"messages": [{"tool_calls": [{}]}]}', "INVALID_FIELD", "[0].content is required"),
        (b'{"custom_id": "a", "prompt": "secret"}', "INVALID_FIELD", "its request in body"),
        (b'{"messages": 5}', "INVALID_FIELD", "messages should be a list"),
        (b'{"stop": "secret"}', "INVALID_FIELD", "stop should be a list"),
        (b'{"prompt": "secret\\ud800"}', "INVALID_FIELD", "prompt should be a string"),
        (b'{"id": "\\ud800", "prompt": "a"}', "INVALID_FIELD", "id should be a string"),
        (
            b'{"sampling": {"top_p": "secret"}}',
            "INVALID_FIELD",
            "sampling.top_p should be a number",
        ),
        (b'{"ignore_eos": true, "ignoreEos": false}', "INVALID_FIELD", "appears twice"),
        (b'{"inputs": ["a"], "prompt": "secret"}', "INVALID_FIELD", "asks for embeddings"),
    ],
    ids=itertools.count(),
)
def test_a_bad_line_is_explained_and_not_quoted(content, reason, message):
    prefix_key(content)
    _, failure = parse(content)
    assert failure.reason == reason
    assert message in failure.message and "secret" not in failure.message


def test_shuffled_lines_come_together_by_model_then_system_prompt_then_document():
    draws = random.Random(0)

    def text(size):
        return draws.randbytes(size // 2).hex()

    preamble = text(2000)
    systems = [preamble + text(20) for _ in range(5)]
    documents = [text(1000) for _ in range(5)]
    lines = list(itertools.product("ab", systems, documents, range(4)))
    draws.shuffle(lines)

    def key(line):
        model, system, document, _ = line
        turns = [("system", system), ("user", document + text(100))]
        messages = [{"role": role, "content": content} for role, content in turns]
        return prefix_key(
            json.dumps({"id": text(8), "messages": messages, "model": model}).encode()
        )

    lines.sort(key=key)
    runs = [len(list(itertools.groupby(line[:depth] for line in lines))) for depth in (1, 2, 3)]
    assert runs == [2, 10, 50]


def test_the_key_of_a_huge_prompt_is_small():
    assert 0 < len(prefix_key(json.dumps({"prompt": "a" * 2**20}).encode())) < 200
