"""Whatever has happened to a stack, its first request finds the shared prompt cached."""

import contextlib
import json
import shutil

import psutil
import pytest

from tests.chats import CAPITAL, ask
from tests.conftest import MODEL
from tests.processes import Stack, health, warmlane
from warmlane.client import Client
from warmlane.v1.admin_pb2 import ENGINE_STATE_SERVING

ROLES = ["lighthouse keeper", "ferry captain", "harbour pilot"]
QUESTIONS = ["Where is the zebra?", "Name one quince.", "How tall is a yak?"]
PRIVATE = "My xylophone has a rash that I have never told anyone of, " * 5
TENANTS = """
[tenants.web]
api_keys = ["web-key"]
[tenants.shy]
api_keys = ["shy-key"]
cache = "memory"
"""


def brief(role):
    """A system prompt of about 120 tokens."""
    return f"{role}, " + " ".join(f"rule {n}: a {role} keeps the log." for n in range(10))


def config(source, tenants=TENANTS, engines=1):
    model = f'source = "{source}"\nmax_batch_total_tokens = 2048\nengines = {engines}'
    return f'admin_keys = ["admin-key"]\n[models.chat]\n{model}\n{tenants}'


def cached_part(stack, messages, tenant="web"):
    """How much of all that comes before the last message was cached."""
    with Client(stack.address, f"{tenant}-key") as client:
        usage = client.generate(messages=messages, max_new_tokens=1).finish.usage
        return usage.cached_prompt_tokens / len(client.tokenize(messages=messages[:-1] + ask("")))


def is_warm(stack, role, tenant="web", question="Is it foggy?"):
    messages = [{"role": "system", "content": brief(role)}, *ask(question)]
    return cached_part(stack, messages, tenant) >= 0.9


def teach(stack, role, tenant="web"):
    assert [is_warm(stack, role, tenant, q) for q in QUESTIONS] == [False, True, True]


def status(stack):
    with Client(stack.address, "admin-key") as client:
        return client.status()


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def snapshots(state_dir):
    return sorted(state_dir.glob("warmer/snapshots/*"))


@pytest.fixture(scope="module")
def taught(tmp_path_factory, model_path):
    """A stack that was stopped right after its last request."""
    with Stack(tmp_path_factory.mktemp("taught"), config=config(model_path)) as stack:
        chat = []
        for turn in PRIVATE, "Go on.", "And then?", "Really?":
            chat += [*ask(turn), {"role": "assistant", "content": "I see."}]
            with Client(stack.address, "web-key") as client:
                for _ in range(2):
                    client.generate(messages=chat[:-1], max_new_tokens=1)
        for question in QUESTIONS:  # One person, with three questions about one letter.
            cached_part(stack, [{"role": "system", "content": "Hi."}, *ask(PRIVATE + question)])
        teach(stack, "shy librarian", "shy")
        for role in ROLES:
            teach(stack, role)
    assert stack.process.returncode == 0 and "Traceback" not in stack.stderr
    return stack


@pytest.fixture
def state_dir(taught, tmp_path):
    return shutil.copytree(taught.state_dir, tmp_path / "state")


def test_only_what_many_requests_share_reaches_the_disk(taught):
    stored = on_disk(taught.state_dir)
    assert all(brief(role).encode() in stored for role in ROLES)
    assert len(snapshots(taught.state_dir)) == len(ROLES)
    assert not [
        word for word in (b"xylophone", b"zebra", b"quince", b"librarian") if word in stored
    ]
    assert "lighthouse" not in taught.stderr


def test_a_restart_is_warm_and_so_is_one_after_a_crash(tmp_path, state_dir, model_path):
    with Stack(tmp_path, config=config(model_path)) as stack:
        assert stack.logs("engine warmed", restored=3)
        assert all(is_warm(stack, role) for role in ROLES)
        assert not is_warm(stack, ROLES[0], "shy")
        teach(stack, "tide watcher")
        stack.wait_for(lambda: stack.logs("snapshot saved"))
        everything = [psutil.Process(stack.process.pid), *stack.children()]
        for signal in psutil.Process.suspend, psutil.Process.kill:
            for process in everything:
                with contextlib.suppress(psutil.NoSuchProcess):
                    signal(process)
    with Stack(tmp_path, config=config(model_path)) as stack:
        assert stack.logs("engine warmed", restored=4) and is_warm(stack, "tide watcher")


def test_damaged_snapshots_are_recomputed_and_a_tenant_can_leave_the_disk(
    tmp_path, state_dir, model_path
):
    flipped, truncated, foreign = snapshots(state_dir)
    foreign.write_bytes(data := flipped.read_bytes())
    middle = len(data) // 2
    flipped.write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
    truncated.write_bytes(truncated.read_bytes()[:-1])
    with Stack(tmp_path, config=config(model_path)) as stack:
        assert len(stack.logs("snapshot discarded")) == 3 and not snapshots(state_dir)
        assert all(is_warm(stack, role) for role in ROLES)

        stack.rewrite(config(model_path).replace('["web-key"]', '["web-key"]\ncache = "memory"'))
        stack.wait_for(lambda: b"lighthouse" not in (state_dir / "warmer/prefixes.db").read_bytes())


def test_another_quantization_starts_warm_at_a_restart_and_at_a_reload(
    tmp_path, state_dir, model_path
):
    with Stack(tmp_path, config=config(f"{MODEL}:Q8_0")) as stack:
        assert stack.logs("engine warmed", recomputed=3) and not stack.logs("snapshot discarded")
        assert all(is_warm(stack, role) for role in ROLES)

        (old,) = stack.engines("chat")
        teach(stack, "shy librarian", "shy")
        stack.rewrite(config(model_path))
        stack.wait_for(lambda: not old.is_running())
        assert is_warm(stack, "shy librarian", "shy") and is_warm(stack, ROLES[0])
    assert b"librarian" not in on_disk(state_dir)


def test_a_system_prompt_displaces_what_is_hot_in_a_full_cache(tmp_path, state_dir, model_path):
    def with_prompt(role):
        text = config(model_path).replace("2048", "256")
        return text.replace('["web-key"]', f'["web-key"]\nsystem_prompt = "{brief(role)}"')

    with Stack(tmp_path, config=with_prompt("first mate")) as stack:
        assert stack.logs("engine warmed")[0]["without_room"]
        assert all(cached_part(stack, ask(question)) >= 0.9 for question in QUESTIONS)
        stack.rewrite(with_prompt("deck hand"))
        stack.wait_for(lambda: stack.logs("config switched"))
        assert cached_part(stack, ask("Is it foggy?")) >= 0.9


@pytest.fixture(scope="module")
def pair(tmp_path_factory, model_path):
    """Two engines, a warm-up file, and a tenant with a system prompt."""
    folder = tmp_path_factory.mktemp("pair")
    line = {"tenant": "shy", "messages": [{"role": "system", "content": brief("filed clerk")}]}
    (folder / "warm.jsonl").write_text(f"\ufeff\r\nnot JSON\r\n{json.dumps(line)}\r\n")
    tenants = f"""
        [warming]\nrequests_file = "warm.jsonl"\nshadow_fraction = 1
        {TENANTS}
        [tenants.app]\napi_keys = ["app-key"]\nsystem_prompt = "{brief("first mate")}"
    """
    with Stack(folder, config=config(model_path, tenants, engines=2)) as stack:
        yield stack
    assert "Traceback" not in stack.stderr


def test_the_engine_that_takes_over_has_the_shadowed_prefix(pair):
    def the_only_busy_engine():
        busy = [engine.address for engine in status(pair).engines if engine.running_sequences]
        return len(busy) == 1 and busy[0]

    # One request teaches the warmer nothing, so only its shadow can warm the other engine.
    messages = [{"role": "system", "content": brief("night watch")}, *ask("Who goes there?")]
    with Client(pair.address, "web-key") as client:
        stream = client.stream(messages=messages, ignore_eos=True)
        next(stream)
        pair.wait_for(lambda: status(pair).warmer.shadowed_requests)
        (served,) = pair.children(f"--listen={pair.wait_for(the_only_busy_engine)}")
        stream.close()
    served.kill()
    pair.wait_for(lambda: pair.logs("engine unlinked"))
    assert is_warm(pair, "night watch")
    pair.wait_for(lambda: all(e.state == ENGINE_STATE_SERVING for e in status(pair).engines))


def test_configured_prompts_are_warm_from_the_start_and_after_an_edit(pair):
    assert is_warm(pair, "filed clerk", "shy")
    (problem,) = status(pair).warmer.problems
    assert "warm.jsonl: line 2: not JSON" in problem
    assert cached_part(pair, ask("Is it foggy?"), "app") >= 0.9

    with Client(pair.address, "app-key") as client:
        before = client.tokenize(messages=ask(""))
        pair.rewrite(pair.config_path.read_text().replace("first mate", "deck hand"))
        pair.wait_for(lambda: client.tokenize(messages=ask("")) != before)
    assert cached_part(pair, ask("Is it foggy?"), "app") >= 0.9


def test_forgetting_a_tenant_clears_the_disk_and_the_engines(pair):
    for question in QUESTIONS:
        is_warm(pair, "old salt", question=question)
    pair.wait_for(lambda: snapshots(pair.state_dir))
    result = warmlane("forget", "web", "--address", pair.address, "--state-dir", pair.state_dir)
    assert result.returncode == 0, result.stderr
    assert b"old salt" not in on_disk(pair.state_dir) and not is_warm(pair, "old salt")


def test_a_warmer_that_stays_dead_costs_only_warmth(pair):
    def kill_warmer():
        for warmer in pair.children("warmer"):
            with contextlib.suppress(psutil.NoSuchProcess):
                warmer.kill()

    kill_warmer()
    with Client(pair.address, "web-key") as client:
        assert "Paris" in client.generate(**CAPITAL).text
        for engine in pair.engines("chat"):
            engine.kill()
        pair.wait_for(lambda: kill_warmer() or pair.logs("engine opens cold"))
        pair.wait_for(lambda: health(pair.address) == "SERVING")
        assert "Paris" in client.generate(**CAPITAL).text
