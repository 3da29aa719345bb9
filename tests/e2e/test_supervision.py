"""`up` restarts what dies, and follows its config."""

import os
import signal
import socket

import psutil
import pytest

from tests.chats import CAPITAL, ENDLESS, count_to, counted, text_of
from tests.processes import Stack, health, warmlane
from warmlane.client import Client, WarmlaneError
from warmlane_common.machine import read_topology

KEY = "the-key-of-the-only-tenant"
TENANT = f'[tenants.team]\napi_keys = ["{KEY}"]\n'


def table(name, source, **keys):
    keys = {"engines": 1, "max_batch_total_tokens": 2048} | keys
    lines = [f"[models.{name}]", f'source = "{source}"', *(f"{k} = {v}" for k, v in keys.items())]
    return "\n".join(lines) + "\n"


def status(stack):
    return warmlane("status", "--address", stack.address, "--state-dir", stack.state_dir).stdout


@pytest.fixture(scope="module")
def silent_hub():
    """Takes connections and never answers, so a pull from it goes on until it is ended."""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        yield f"http://127.0.0.1:{hub.getsockname()[1]}"


@pytest.fixture(scope="module")
def base(model_path):
    return f'drain_timeout = "100ms"\nmemory_budget = "2GB"\n{TENANT}{table("chat", model_path)}'


@pytest.fixture(scope="module")
def env(tmp_path_factory, silent_hub):
    cache = str(tmp_path_factory.mktemp("cache"))
    return {"HF_ENDPOINT": silent_hub, "HF_HUB_OFFLINE": "0", "WARMLANE_CACHE": cache}


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory, base, env):
    with Stack(tmp_path_factory.mktemp("supervised"), config=base, env=env) as stack:
        yield stack
    assert stack.process.returncode == 0 and "Traceback" not in stack.stderr


@pytest.fixture
def stack(shared_stack, base):
    """Each test finds a router, a warmer and one engine, as `base` says."""
    stack = shared_stack
    stack.rewrite(base)
    with Client(stack.address, api_key=KEY) as client:
        stack.wait_for(lambda: limits(client) == {"chat": 2048} and len(stack.children()) == 3)
    return stack


@pytest.fixture
def client(stack):
    with Client(stack.address, api_key=KEY) as client:
        yield client


def limits(client):
    return {model.name: model.max_total_tokens for model in client.list_models()}


def masks(process):
    return {frozenset(os.sched_getaffinity(thread.id)) for thread in process.threads()}


def pulls(stack):
    return stack.children("warmlane_cli.supervisor.model_files")


def test_a_killed_engine_is_restarted_and_its_stream_goes_on(stack, client):
    (engine,) = stack.engines("chat")
    stream = client.stream(**count_to(30))
    first = next(stream)
    engine.kill()
    assert text_of([first, *stream]) == counted(30)
    assert stack.engines("chat") not in ([], [engine])
    assert stack.logs("engine died", model="chat")


@pytest.mark.parametrize("fault", ["not TOML", "no tenants"])
def test_a_killed_router_comes_back_with_the_last_good_config(stack, base, fault):
    (router,), engines = stack.children("router"), stack.engines("chat")
    stack.rewrite("[models" if fault == "not TOML" else base.replace(TENANT, ""))
    router.kill()
    stack.wait_for(lambda: not router.is_running() and health(stack.address) == "SERVING")
    with Client(stack.address, api_key=KEY) as client:
        assert "Paris" in client.generate(**CAPITAL).text
    with Client(stack.address) as stranger, pytest.raises(WarmlaneError, match="UNAUTHENTICATED"):
        stranger.list_models()
    stack.wait_for(lambda: ("TOML" if fault == "not TOML" else "every tenant") in status(stack))
    assert stack.engines("chat") == engines


def test_a_router_killed_during_a_failed_switch_still_serves_the_old_model(stack, base, tmp_path):
    (router,) = stack.children("router")
    tenants = TENANT + '[tenants.late]\napi_keys = ["late-key"]\n'
    stack.rewrite(base.split(TENANT)[0] + tenants + table("next", tmp_path / "missing.gguf"))
    stack.wait_for(lambda: stack.logs("model failed", model="next"))
    stack.rewrite("[models")  # So the new key can only have come from `up`.
    router.kill()
    stack.wait_for(lambda: not router.is_running() and health(stack.address) == "SERVING")
    with Client(stack.address, KEY) as client, Client(stack.address, "late-key") as late:
        for name in "", "chat":
            assert client.generate(model=name, **CAPITAL).model == "chat"
        assert [model.name for model in late.list_models()] == ["next"]


def test_a_model_comes_and_goes_and_its_neighbour_only_changes_cores(
    stack, client, base, model_path
):
    (chat,) = stack.engines("chat")
    stack.rewrite(base + table("code", model_path))
    stack.wait_for(lambda: limits(client).get("code"))
    (code,) = stack.engines("code")
    topology = read_topology()
    if pinned := topology.nodes and topology.cores > 1:
        (chat_cpus,), (code_cpus,) = masks(chat), masks(code)
        assert not chat_cpus & code_cpus

    stream = client.stream(model="code", **count_to(40))
    first = next(stream)
    stack.rewrite(base)
    assert text_of([first, *stream]) == counted(40)
    stack.wait_for(lambda: stack.children("engine") == [chat])
    if pinned:
        stack.wait_for(lambda: masks(chat) == {frozenset(os.sched_getaffinity(0))})


def test_a_changed_model_is_replaced_while_its_old_engine_finishes_a_stream(stack, client, base):
    (old,) = stack.engines("chat")
    drains = len(stack.logs("engine draining"))
    stream = client.stream(**ENDLESS)
    next(stream)
    stack.rewrite(base + "max_total_tokens = 1024\n")
    while len(stack.logs("engine draining")) == drains:
        assert client.generate(**count_to(8)).text == counted(8)
    stack.wait_for(lambda: limits(client) == {"chat": 1024})
    assert "Paris" in client.generate(**CAPITAL).text
    assert old.is_running() and next(stream)
    assert stack.logs("engine draining")[-1]["limit_seconds"] == 600  # The tenant's max_runtime.
    stream.close()
    stack.wait_for(lambda: not old.is_running())


def test_a_model_that_fails_leaves_the_old_one_serving(stack, client, base, model_path, tmp_path):
    (old,) = stack.engines("chat")
    (tmp_path / "broken.gguf").write_text("<html>")
    stack.rewrite(base.replace(str(model_path), str(tmp_path / "broken.gguf")))
    stack.wait_for(lambda: "not a GGUF file" in status(stack))

    # It would fit in the budget alone, but not in what "chat" has left of it.
    stack.rewrite(base + table("code", model_path, max_batch_total_tokens=49152))
    stack.wait_for(lambda: "part of memory_budget" in status(stack))

    stack.rewrite(base.replace('"2GB"', '"100TB"').replace("= 2048", f"= {2**30}"))
    stack.wait_for(lambda: "does not fit in this machine's memory" in status(stack))

    stack.rewrite(base + "max_total_tokens = 1024\n")
    (new,) = stack.wait_for(lambda: set(stack.engines("chat")) - {old})
    new.kill()
    stack.wait_for(lambda: "models.chat: the engine ended" in status(stack))
    assert stack.engines("chat") == [old]
    assert "Paris" in client.generate(**CAPITAL).text

    stack.process.send_signal(signal.SIGHUP)
    stack.wait_for(lambda: limits(client) == {"chat": 1024})
    assert "the engine ended" not in status(stack)


def test_a_further_edit_ends_a_pull_that_it_does_not_need(stack, base):
    stack.rewrite(base + table("slow", "some/model"))
    (pull,) = stack.wait_for(lambda: pulls(stack))
    stack.rewrite(base)
    stack.wait_for(lambda: not pull.is_running())
    assert not stack.logs("model failed", model="slow")


def test_sigterm_ends_a_pull(tmp_path, env):
    stack = Stack(tmp_path, "--model", "some/model", env=env)
    try:
        stack.wait_for(lambda: pulls(stack))
        children = stack.children()
    finally:
        stack.__exit__()
    assert stack.process.returncode == 0
    assert not any(map(psutil.Process.is_running, children))
