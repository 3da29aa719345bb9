import itertools
import json

import pytest

from warmlane.v1.inference_pb2 import GenerateResponse
from warmlane_batch import openai_lines, records
from warmlane_batch.order import prefix_key
from warmlane_common.files import Line

HELLO = {"role": "user", "content": "Hello"}
CHAT = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions"}


def line(body=None, **changes):
    return json.dumps(CHAT | {"body": {"messages": [HELLO]} | (body or {})} | changes).encode()


def error_record(content):
    record = records.openai_error(Line(1, 0, content), *openai_lines.parse(content))
    stored = records.encode(record)
    assert records.decode(stored, 0).outcome == "failed"
    return json.loads(stored)


@pytest.mark.parametrize(
    ("url", "body", "count"),
    [
        ("/v1/chat/completions", {"messages": [HELLO], "n": 3, "batch_priority": False}, 3),
        ("/chat/completions", {"messages": [HELLO], "stream": False}, 1),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 2}, 4),
        ("/v1/embeddings", {"input": ["a", "b"]}, 1),
    ],
)
def test_every_request_of_a_line_has_batch_priority(url, body, count):
    content = json.dumps({"custom_id": 0, "url": url, "body": body}).encode()
    custom_id, call = openai_lines.parse(content)
    assert custom_id == 0 and [each.batch_priority for each in call.requests] == [True] * count


@pytest.mark.parametrize(
    ("content", "custom_id", "code", "message"),
    [
        (line(custom_id=None), None, "invalid_field", "custom_id is required"),
        (line(custom_id=""), None, "invalid_field", "custom_id should be a string"),
        (line(custom_id=["a"]), None, "invalid_field", "custom_id should be a string"),
        (line(custom_id="\ud800"), None, "invalid_json", "not JSON"),
        (line(url="/v1/images"), "a", "invalid_url", "must be one of /v1/chat/completions, "),
        (line(url=None), "a", "invalid_field", "url is required"),
        (line(method="GET"), "a", "invalid_field", "it must be POST"),
        (line(bodi={}), "a", "invalid_field", "The nearest parameter is body"),
        (json.dumps(CHAT | {"body": "{}"}).encode(), "a", "invalid_field", "should be an object"),
        (line({"stop": "\ud800"}), "a", "invalid_json", "not JSON"),
        (line({"user": json.loads("[" * 300 + "]" * 300)}), "a", "invalid_json", "recursion"),
        (line()[:-1], None, "invalid_json", "one whole object"),
        (None, None, "request_too_large", "over the limit"),
    ],
    ids=itertools.count(),
)
def test_a_line_that_reaches_no_endpoint_has_no_response(content, custom_id, code, message):
    prefix_key(content)
    record = error_record(content)
    assert (record["custom_id"], record["response"]) == (custom_id, None)
    assert record["error"]["code"] == code and message in record["error"]["message"]


@pytest.mark.parametrize(
    ("body", "parameter"),
    [
        ({"stream": True}, "stream"),
        ({"n": 33}, "n"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"messages": [{"role": "user", "content": None}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": []}]}, "messages[0].content"),
        ({"messages": [HELLO, {"role": "assistant"}, HELLO]}, "messages[1].content"),
    ],
)
def test_a_bad_body_gets_the_endpoints_error(body, parameter):
    record = error_record(line(body))
    details = record["response"]["body"]["error"]
    assert (record["response"]["status_code"], details["param"]) == (400, parameter)
    assert record["error"] == {"code": "invalid_field", "message": details["message"]}


def test_a_whole_number_may_have_a_point():
    _, call = openai_lines.parse(line({"max_tokens": 20.0, "temperature": 1.0}))
    assert (call.requests[0].max_new_tokens, call.requests[0].sampling.temperature) == (20, 1)


def test_an_assistants_call_needs_no_content():
    turn = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "now"}}]}
    _, call = openai_lines.parse(line({"messages": [HELLO, turn]}))
    assert call.requests[0].messages[1].tool_calls[0].name == "now"


def test_a_line_is_ours_if_it_has_its_input_at_the_top():
    contents = line(), b'{"body": {}}', b'{"custom_id": "a", "prompt": "b"}', b"{}", b"bad"
    assert list(map(openai_lines.is_openai, contents)) == [True, True, False, False, None]


def test_both_kinds_of_line_are_ordered_by_the_same_prefix():
    assert prefix_key(line()) == prefix_key(json.dumps({"messages": [HELLO]}).encode()) != b""


@pytest.mark.parametrize(("reason", "outcome"), [("MAX_TOKENS", "answered"), ("TIME_LIMIT", "cut")])
def test_a_stored_answer_tells_whether_max_runtime_cut_a_choice(reason, outcome):
    custom_id, call = openai_lines.parse(content := line({"n": 2}))
    answers = [GenerateResponse(finish={"reason": r}) for r in (1, f"FINISH_REASON_{reason}")]
    record = records.openai_answer(Line(1, 0, content), custom_id, call.body_of(answers), answers)
    stored = records.encode(record)
    assert records.decode(stored, 0).outcome == outcome
    assert all(records.is_torn(stored[:size]) for size in range(1, len(stored)))
