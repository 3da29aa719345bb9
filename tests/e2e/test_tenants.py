"""Keys, limits, status and live config, on one stack."""

import json
import os
import signal

import grpc
import pytest

from tests.chats import CAPITAL, ENDLESS, ask
from tests.processes import Stack, health, wait_until, warmlane
from warmlane.client import Client, WarmlaneError
from warmlane.v1 import inference_pb2 as api

TENANTS = """
[aliases.trial]
targets = {chat = 1}
[tenants.web]
api_keys = ["web-key"]
models = ["trial"]
system_prompt = "You are a lighthouse."
max_input_length = 64
max_new_tokens = 5
[tenants.narrow]
api_keys = ["narrow-key"]
max_streams = 1
[tenants.metered]
api_keys = ["metered-key"]
tokens_per_minute = 10
[tenants.hurried]
api_keys = ["hurried-key"]
max_runtime = "2s"
[tenants.rotating]
api_keys = ["first-key", "file:rotating.key"]
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory, model_table):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "rotating.key").write_text("filed-key\n")
    config = f'admin_keys = ["admin-key"]\n[models.chat]\n{model_table}{TENANTS}'
    with Stack(folder, config=config) as stack:
        yield stack
    assert "-key" not in stack.stderr and "Traceback" not in stack.stderr


def refusal(call, **request):
    with pytest.raises(WarmlaneError) as error:
        call(**request)
    return error.value


def accepts(stack, key):
    with Client(stack.address, key) as client:
        try:
            return bool(client.list_models())
        except WarmlaneError as error:
            assert (error.code, error.reason) == (grpc.StatusCode.UNAUTHENTICATED, "INVALID_KEY")
            return False


def status(stack):
    with Client(stack.address, "admin-key") as admin:
        return admin.status()


def test_only_health_needs_no_key_and_keys_keep_to_their_service(shared):
    assert health(shared.address) == "SERVING"
    assert accepts(shared, "web-key")
    assert not any(accepts(shared, key) for key in (None, "wrong-key", "admin-key"))
    with Client(shared.address) as nobody, Client(shared.address, "web-key") as web:
        assert refusal(nobody.generate, prompt="a").reason == "INVALID_KEY"
        assert refusal(nobody.tokenize, prompt="a").reason == "INVALID_KEY"
        assert refusal(nobody.status).reason == refusal(web.status).reason == "INVALID_KEY"


def test_a_tenant_gets_its_own_models_prompt_and_limits(shared):
    with Client(shared.address, "web-key") as web, Client(shared.address, "narrow-key") as other:
        assert [(m.name, m.max_input_length) for m in web.list_models()] == [("trial", 64)]
        answer = web.generate(messages=ask("Hi"), ignore_eos=True, routing_key="user-7")
        assert (answer.model, len(answer.tokens)) == ("chat", 5)
        spelt_out = [{"role": "system", "content": "You are a lighthouse."}, *ask("Hi")]
        assert web.tokenize(messages=ask("Hi")) == other.tokenize(messages=spelt_out)
        assert answer.finish.usage.prompt_tokens == len(web.tokenize(messages=ask("Hi")))
        denied = refusal(web.generate, prompt="a", model="chat")
        assert denied.code == grpc.StatusCode.PERMISSION_DENIED
        assert "may ask for 5" in refusal(web.generate, prompt="a", max_new_tokens=6).message
        assert refusal(web.generate, prompt=" a" * 65).reason == "PROMPT_TOO_LONG"


def test_a_full_lane_is_refused_with_a_retry_delay_and_status_shows_it(shared):
    with Client(shared.address, "narrow-key") as narrow:
        stream = narrow.stream(**ENDLESS)
        request_id = next(stream).request_id
        full = refusal(narrow.generate, **CAPITAL)
        assert full.code == grpc.StatusCode.RESOURCE_EXHAUSTED and full.retry_after_seconds == 1
        wait_until(lambda: status(shared).engines[0].used_cells)
        flags = ["--address", shared.address, "--state-dir", shared.state_dir]
        rows = [line.split() for line in warmlane("status", *flags).stdout.splitlines()]
        (row,) = [row for row in rows if row[:1] == ["narrow"]]
        assert (row[1], row[-2:]) == ("1/1", ["1", "STREAM_LIMIT"]) and float(row[3]) > 0
        stream.close()
        wait_until(lambda: shared.logs("request finished", request_id=request_id))
        assert "Paris" in narrow.generate(**CAPITAL).text
    state = json.loads(warmlane("status", "--json", *flags).stdout)
    assert (state["used_workers"], state["engines"][0]["state"]) == ("0", "ENGINE_STATE_SERVING")


def test_hanging_up_is_charged(shared):
    with Client(shared.address, "metered-key") as metered:
        stream = metered.stream(prompt=" a" * 100, ignore_eos=True)
        request_id = next(stream).request_id
        stream.close()
        (line,) = wait_until(lambda: shared.logs("request finished", request_id=request_id))
        assert (line["tenant"], line["prompt_tokens"]) == ("metered", 100)
        assert line["status"] == "CANCELLED" and line["thread_seconds"] > 0
        spent = refusal(metered.generate, **CAPITAL)
        assert spent.reason == "TOKEN_RATE_LIMIT" and spent.retry_after_seconds > 300


def test_max_runtime_ends_an_answer_with_its_usage(shared):
    with Client(shared.address, "hurried-key") as hurried:
        answer = hurried.generate(**ENDLESS)
    assert answer.finish.reason == api.FINISH_REASON_TIME_LIMIT
    assert answer.finish.usage.generated_tokens == len(answer.tokens) > 0


def test_the_command_line_takes_its_key_from_the_environment(shared):
    command = ["generate", "Hi", "--address", shared.address]
    assert warmlane(*command, env=os.environ | {"WARMLANE_API_KEY": "web-key"}).returncode == 0
    assert "set WARMLANE_API_KEY" in warmlane(*command).stderr


def test_keys_rotate_and_bad_files_are_refused_under_an_open_stream(shared):
    original = shared.config_path.read_text()
    key, digest = warmlane("key").stdout.split()
    with Client(shared.address, "first-key") as client:
        stream = client.stream(**ENDLESS)
        request_id = next(stream).request_id

        shared.rewrite(original.replace("first-key", digest))
        wait_until(lambda: accepts(shared, key))
        assert not accepts(shared, "first-key")

        (shared.folder / "v2.toml").write_text(original.replace("first-key", "linked-key"))
        (shared.folder / "link").symlink_to("v2.toml")
        (shared.folder / "link").replace(shared.config_path)
        wait_until(lambda: accepts(shared, "linked-key"))

        (shared.folder / "rotating.key").write_text("refiled-key\n")
        shared.process.send_signal(signal.SIGHUP)
        wait_until(lambda: accepts(shared, "refiled-key"))
        assert not accepts(shared, "filed-key")

        for bad, why in (
            ("[tenants", "not valid TOML"),
            (original.split("[alias")[0], "every tenant"),
        ):
            shared.rewrite(bad)
            wait_until(lambda why=why: why in " ".join(status(shared).config_problems))
            assert accepts(shared, "linked-key") and not accepts(shared, None)
        shared.rewrite(original)
        wait_until(lambda: not status(shared).config_problems)

        assert not shared.logs("request finished", request_id=request_id)
        stream.close()
