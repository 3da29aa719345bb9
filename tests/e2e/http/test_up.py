"""The gateway as a child of `up`. This file comes last, since it ends the stack."""

import contextlib

from tests.processes import free_address, warmlane
from tests.web import begin, events, send

KEY = {"Authorization": "Bearer team-key"}


@contextlib.contextmanager
def open_stream(served, tokens):
    body = {"prompt": "1, 2,", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    with contextlib.closing(begin(served.http, "/v1/completions", body, KEY)) as connection:
        yield connection.getresponse()


def is_healthy(served):
    with contextlib.suppress(ConnectionError):
        return send(served.http, "/health").status == 200


def test_a_port_that_is_taken_or_open_to_all_is_one_line(served, tmp_path, model_path):
    up = "up", "--model", model_path, "--listen", free_address(), "--state-dir", tmp_path
    for address, words in [
        (served.http, f"cannot listen on {served.http}: Address already in use."),
        ("0.0.0.0:0", "anyone who can reach 0.0.0.0:0 could use it"),
        ("8080", '--http is "8080", but should be HOST:PORT'),
    ]:
        done = warmlane(*up, "--http", address)
        (line,) = (line for line in done.stderr.splitlines() if not line.startswith("{"))
        assert (done.returncode, done.stdout) == (1, "")
        assert line.startswith(f"error: {words}")


def test_a_new_origin_is_allowed_without_a_restart(served):
    gateways, page = served.children("gateway"), {"Origin": "https://new.example.com"}
    served.rewrite(served.config_path.read_text().replace("//app.", "//new."))
    served.wait_for(
        lambda: send(served.http, "/health", None, page).headers["Access-Control-Allow-Origin"]
    )
    assert served.children("gateway") == gateways


def test_a_stream_hears_that_its_router_died_and_both_come_back(served):
    (gateway,), (router,) = served.children("gateway"), served.children("router")
    with open_stream(served, 3000) as response:
        router.kill()
        first, *_, last = events(response.read())
    assert first["choices"] and last["error"]["code"] == "no_router"
    gateway.kill()
    served.wait_for(lambda: served.logs("gateway died") and is_healthy(served))


def test_sigterm_lets_a_stream_finish(served):
    assert f"http://{served.http}/v1/chat/completions" in served.stdout
    with open_stream(served, 40) as response:
        served.process.terminate()
        *_, last, done = events(response.read())
    assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert served.process.wait(60) == 0
    assert served.logs("gateway draining")
