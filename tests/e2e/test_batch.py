import contextlib
import json
import os
import signal
import subprocess

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from tests import embeddings
from tests.chats import ask, counted
from tests.processes import WARMLANE, Stack, free_address, wait_until, warmlane

TENANTS = """
[tenants.narrow]
api_keys = ["narrow"]
max_streams = 2

[tenants.reports]
api_keys = ["reports"]
max_streams = 8

[tenants.hurried]
api_keys = ["hurried"]
max_runtime = "2s"
"""


@pytest.fixture(scope="module")
def own_stack(tmp_path_factory, model_table):
    config = f'[models.chat]\n{model_table}[models.vectors]\nsource = "{embeddings.MODEL}"{TENANTS}'
    with Stack(tmp_path_factory.mktemp("batch"), config=config) as stack:
        yield stack


class Job:
    def __init__(self, folder, address, lines, key=""):
        source, self.output = folder / "in.jsonl", folder / "out.jsonl"
        source.write_text("".join(f"{n if type(n) is str else json.dumps(n)}\n" for n in lines))
        self.arguments = ["batch", source, self.output, "--address", address]
        self.env = os.environ | {"WARMLANE_API_KEY": key, "TMPDIR": str(folder)}

    def run(self, *flags):
        return warmlane(*self.arguments, *flags, env=self.env)

    @contextlib.contextmanager
    def started(self):
        """Yields once it has written more records."""
        before = self.count()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([WARMLANE, *self.arguments], env=self.env, **pipes) as process:
            try:
                wait_until(lambda: self.count() > before + 2 or process.poll() is not None)
                yield process
            finally:
                process.kill()

    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def records(self):
        with self.output.open("rb") as file:
            return sorted(map(json.loads, file), key=lambda record: record["line"])


def counting(number):
    sampling = {"temperature": 0}
    return {"id": number, "prompt": "1, 2, 3, 4, 5, 6,", "max_new_tokens": 6, "sampling": sampling}


def posted(custom_id, path, **body):
    return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{path}", "body": body}


def test_openais_lines_get_openais_records_and_resume(own_stack, tmp_path):
    count = {"prompt": counting(0)["prompt"], "max_tokens": 6, "temperature": 0}
    chat = {"model": "chat", "messages": ask("Name a colour."), "max_tokens": 2}
    lines = [
        "not JSON",
        posted("chat", "chat/completions", **chat, n=3, logprobs=True),  # Over max_streams.
        posted("count", "completions", **count),
        posted("vectors", "embeddings", model="vectors", input=["a cat", "a dog"]),
        posted("hot", "chat/completions", **chat, n=2, top_p=7),
        posted("absent", "completions", **count, model="gpt-4o"),
        counting(7),
    ]
    job = Job(tmp_path, own_stack.address, lines, "narrow")
    result = job.run()
    assert result.returncode == 3 and result.stdout.startswith("4 answered, 3 failed.")
    *records, own = job.records()
    assert (own["version"], own["id"], own["response"]["text"]) == (1, 7, counted(8))
    assert [r["custom_id"] for r in records] == [None, *(n["custom_id"] for n in lines[1:6])]
    assert {r["version"] for r in records} == {2} and len({r["id"] for r in records}) == 6
    codes = [r["error"] and r["error"]["code"] for r in records]
    assert codes == ["invalid_json", None, None, None, "invalid_field", "model_not_found"]
    responses = [record["response"] for record in records[1:]]
    assert [response["status_code"] for response in responses] == [200, 200, 200, 400, 404]
    assert all(response["request_id"] for response in responses)

    bodies = [response["body"] for response in responses]
    choices = ChatCompletion.model_validate(bodies[0], strict=True).choices
    assert [choice.index for choice in choices if choice.logprobs.content] == [0, 1, 2]
    assert Completion.model_validate(bodies[1], strict=True).choices[0].text == counted(8)
    vectors = CreateEmbeddingResponse.model_validate(bodies[2], strict=True).data
    assert [sum(v * v for v in each.embedding) for each in vectors] == [pytest.approx(1)] * 2
    assert bodies[3]["error"]["param"] == "top_p" and "sampling" not in str(bodies[3])

    *kept, last = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(b"".join(kept) + last[:-9])
    assert job.run().stdout.startswith("4 answered, 3 failed.")
    assert job.output.read_bytes().startswith(b"".join(kept)) and len(job.records()) == 7


def test_a_job_outlives_a_kill_an_interrupt_and_its_router(own_stack, tmp_path):
    lines = [counting(number) for number in range(1, 61)]
    lines[9], lines[19] = "not JSON", counting(20) | {"max_new_tokens": 0}
    job = Job(tmp_path, own_stack.address, lines, "reports")
    with job.started() as process:
        process.kill()
    with job.output.open("ab") as file:
        file.write(b'{"version":1,"li')
    with job.started() as process:
        process.send_signal(signal.SIGINT)
        assert "left" in process.communicate()[1] and process.returncode == 130
    with job.started() as process:
        own_stack.children("router")[0].kill()
        assert job.count() < 60
        assert process.communicate(timeout=120)[0].startswith("58 answered, 2 failed.")
        assert process.returncode == 3
    records = job.records()
    assert [record["line"] for record in records] == list(range(1, 61))
    errors = {r["line"]: (r["id"], r["error"]["reason"]) for r in records if "error" in r}
    assert errors == {10: (None, "INVALID_JSON"), 20: (20, "INVALID_FIELD")}
    for record in (record for record in records if "response" in record):
        assert record["id"] == record["line"] and record["response"]["text"] == counted(8)
        assert "tokens" not in record["response"]
    assert own_stack.logs("request finished", reason="STREAM_LIMIT")
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]


def test_an_answer_cut_by_max_runtime_says_so(own_stack, tmp_path):
    job = Job(tmp_path, own_stack.address, [{"prompt": "Once", "ignore_eos": True}], "hurried")
    assert job.run().stdout.startswith("1 answered (1 cut short by max_runtime), 0 failed.")
    assert job.records()[0]["response"]["finish"]["reason"] == "FINISH_REASON_TIME_LIMIT"


def test_a_wrong_key_or_address_stops_the_job_with_one_line(own_stack, tmp_path):
    for address, cause in (own_stack.address, "WARMLANE_API_KEY"), (free_address(), "no router"):
        job = Job(tmp_path, address, [counting(1)], "wrong")
        result = job.run()
        assert result.returncode == 1 and cause in result.stderr and result.stderr.count("\n") == 1
        assert job.records() == []


def test_a_full_disk_leaves_whole_records_and_the_job_resumes(stack, tmp_path):
    job = Job(tmp_path, stack.address, [counting(number) for number in range(8)])
    limited = ["sh", "-c", 'ulimit -f 2 && exec "$@"', "sh", WARMLANE, *job.arguments]
    result = subprocess.run(limited, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and result.stderr.startswith("error: cannot write")
    assert 0 < len(job.records()) < 8
    assert job.run().returncode == 0 and [r["id"] for r in job.records()] == list(range(8))


def test_a_line_may_have_a_schema_as_an_object_and_ask_for_logprobs(stack, tmp_path):
    line = {"messages": ask("Is ice cold?"), "json_schema": {"type": "boolean"}, "logprobs": 2}
    job = Job(tmp_path, stack.address, [line | {"max_new_tokens": 8}])
    assert job.run().returncode == 0
    response = job.records()[0]["response"]
    assert json.loads(response["text"]) in (True, False)
    assert len(response["tokens"][0]["alternatives"]) == 2


def test_a_request_over_the_limit_fails_its_own_line(stack, tmp_path):
    # The schema grows when it is written again, past the size at which gRPC drops a message.
    swelling = '{"prompt": "a", "json_schema": {"enum": [' + "1e15," * 300_000 + "1]}}"
    job = Job(tmp_path, stack.address, [{"prompt": "secret" * 200_000}, swelling])
    assert job.run().returncode == 3
    errors = [record["error"] for record in job.records()]
    assert [error["reason"] for error in errors] == ["REQUEST_TOO_LARGE"] * 2
    assert "limit is 1,048,576" in errors[0]["message"] and "secret" not in str(errors)
