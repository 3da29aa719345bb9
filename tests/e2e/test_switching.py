"""Cache-aware routing, shadows, warm switches and forgetting, on two engines."""

import contextlib
import json
import signal

import psutil
import pytest

from tests.chats import ENDLESS, ask
from tests.processes import Stack, free_address, wait_until, warmlane
from warmlane.client import Client, WarmlaneError

QUESTIONS = ["Why?", "How so?", "When is that?", "Is it true?"]


def manual(subject):
    return " ".join(f"Rule {number} of the {subject} is to be brief." for number in range(14))


def config(model_table, subject="desk", shadow_fraction=0, leaver_key="leaver-key"):
    return f"""
    admin_keys = ["admin-key"]
    [warming]
    shadow_fraction = {shadow_fraction}
    [models.chat]
    {model_table}engines = 2
    [tenants.web]
    api_keys = ["web-key"]
    system_prompt = "{manual(subject)}"
    [tenants.leaver]
    api_keys = ["{leaver_key}"]
    [tenants.noisy]
    api_keys = ["noisy-key"]
    [tenants.lab]
    api_keys = ["lab-key"]
    [tenants.shy]
    api_keys = ["shy-key"]
    cache = "off"
    """


@pytest.fixture(scope="module")
def pair(tmp_path_factory, model_table):
    with Stack(tmp_path_factory.mktemp("switching"), config=config(model_table)) as stack:
        wait_until(lambda: len(stack.logs("engine linked", service="router")) == 2)
        yield stack
    assert "Traceback" not in stack.stderr and "be brief" not in stack.stderr


def usage(stack, tenant, system=None, question="Hi?"):
    opening = [{"role": "system", "content": system}] if system else []
    with Client(stack.address, f"{tenant}-key") as client:
        return client.generate(messages=[*opening, *ask(question)], max_new_tokens=1).finish.usage


def hit_rate(usage):
    return usage.cached_prompt_tokens / usage.prompt_tokens


def status(stack):
    with Client(stack.address, "admin-key") as admin:
        return admin.status()


def account(stack, tenant):
    return next(each for each in status(stack).tenants if each.name == tenant)


def command(stack, *arguments):
    return warmlane(*arguments, "--state-dir", stack.state_dir)


def tokens_of_web(stack):
    with Client(stack.address, "web-key") as web:
        return web.tokenize(messages=ask("Hi?"))


def reload(stack, text):
    before = len(stack.logs("config reloaded", service="router"))
    stack.rewrite(text)
    wait_until(lambda: len(stack.logs("config reloaded", service="router")) > before)


@contextlib.contextmanager
def busy(stack, streams):
    """A tenant's streams go to different engines, the first to the first."""
    with Client(stack.address, "noisy-key") as noisy, contextlib.ExitStack() as scope:
        for _ in range(streams):
            next(scope.enter_context(contextlib.closing(noisy.stream(**ENDLESS))))
        yield
    wait_until(lambda: not account(stack, "noisy").streams)
    wait_until(lambda: not any(engine.running_sequences for engine in status(stack).engines))


@contextlib.contextmanager
def paused(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def on_disk(stack, text):
    files = [path for path in stack.state_dir.rglob("*") if path.suffix != ".kv" and path.is_file()]
    return any(text.encode() in path.read_bytes() for path in files)


def stored(stack, tenant):
    return [p for p in status(stack).warmer.prefixes if p.tenant == tenant and p.snapshot_bytes]


def test_a_prefix_goes_back_to_its_engine_and_is_nobody_elses_hit(pair):
    with busy(pair, streams=1):  # So the prefix starts on the engine that is second choice.
        assert hit_rate(usage(pair, "lab", manual("lab"))) == 0
    again = usage(pair, "lab", manual("lab"), "Why?")
    assert hit_rate(again) > 0.9
    hit = {"tenant": "lab", "cached_prompt_tokens": again.cached_prompt_tokens}
    wait_until(lambda: pair.logs("request finished", **hit))
    assert account(pair, "lab").cached_prompt_tokens == again.cached_prompt_tokens
    assert [hit_rate(usage(pair, "shy", manual("lab"))) for _ in range(2)] == [0, 0]


def test_a_new_system_prompt_is_warm_under_load_and_a_revoked_key_does_not_wait(pair, model_table):
    old = tokens_of_web(pair)
    with busy(pair, streams=2):
        with paused(pair.children("warmer")[0]):
            reload(pair, config(model_table, "front office", leaver_key="another-key"))
            with pytest.raises(WarmlaneError, match="not valid"):
                usage(pair, "leaver")
            assert tokens_of_web(pair) == old
            assert "warming chat for web" in status(pair).config_problems[0]
        wait_until(lambda: pair.logs("config switched", warming="OK"))
        first = usage(pair, "web")
    assert first.prompt_tokens > len(old) and hit_rate(first) > 0.9
    web = account(pair, "web")
    tokenizing = pair.logs("request finished", tenant="web", rpc="Tokenize")
    billed = first.thread_seconds + sum(line["thread_seconds"] for line in tokenizing)
    assert web.prompt_tokens == first.prompt_tokens
    assert web.thread_seconds == pytest.approx(billed, abs=1e-4 * len(tokenizing))


def test_shadows_warm_the_other_engine_unbilled_and_forget_leaves_nothing(pair, model_table):
    reload(pair, config(model_table, "front office", shadow_fraction=1))
    secret = manual("vault")
    paid = [usage(pair, "leaver", secret, question) for question in QUESTIONS]
    wait_until(lambda: status(pair).warmer.shadowed_requests == len(QUESTIONS))
    leaver = account(pair, "leaver")
    assert leaver.prompt_tokens == sum(each.prompt_tokens for each in paid)
    assert leaver.thread_seconds == pytest.approx(sum(each.thread_seconds for each in paid))

    prefix, *_ = wait_until(lambda: stored(pair, "leaver"))
    report = command(pair, "status").stdout
    assert prefix.id in report and "vault" not in report
    assert f"{leaver.cached_prompt_tokens / leaver.prompt_tokens:.0%}" in report
    assert on_disk(pair, secret) and list(pair.state_dir.rglob(f"{prefix.id}*"))

    def cached_cells():
        return [engine.cached_cells for engine in status(pair).engines]

    before = cached_cells()
    reload(pair, config(model_table, "front office"))
    assert (
        "Engines cleared: 2. Stored prefixes deleted: 1" in command(pair, "forget", "leaver").stdout
    )
    assert not on_disk(pair, "vault") and not list(pair.state_dir.rglob(f"{prefix.id}*"))
    wait_until(
        lambda: all(b - n >= prefix.tokens for b, n in zip(before, cached_cells(), strict=True))
    )
    assert hit_rate(usage(pair, "leaver", secret)) == 0
    assert hit_rate(usage(pair, "web")) > 0.9
    assert "no tenant can be called" in command(pair, "forget", "a b").stderr


def test_a_dead_warmer_stops_no_switch_but_fails_a_forget(pair, model_table):
    old = tokens_of_web(pair)

    def kill_warmer():
        for warmer in pair.children("warmer"):
            with contextlib.suppress(psutil.NoSuchProcess):
                warmer.kill()

    kill_warmer()
    pair.rewrite(config(model_table, "big back room"))
    wait_until(lambda: kill_warmer() or pair.logs("config switched", warming="UNAVAILABLE"))
    with paused(pair.process):  # Or `up` would bring the warmer back at once.
        kill_warmer()
        assert tokens_of_web(pair) != old
        assert "warmer" not in json.loads(command(pair, "status", "--json").stdout)
        failed = command(pair, "forget", "leaver")
        assert failed.returncode == 1 and "left in the warmer (it does not answer)" in failed.stderr
    wait_until(lambda: status(pair).HasField("warmer"))
    assert command(pair, "forget", "leaver").returncode == 0


def test_forget_clears_the_state_folder_of_a_stack_only_once_it_has_stopped(pair):
    for question in QUESTIONS:
        usage(pair, "lab", manual("lab"), question)
    wait_until(lambda: stored(pair, "lab"))
    elsewhere = ["--address", free_address(), "--state-dir", pair.state_dir]
    assert "Pass its --address" in warmlane("forget", "lab", *elsewhere).stderr
    pair.process.terminate()
    pair.process.wait(60)
    assert on_disk(pair, manual("lab"))
    assert "found no running warmlane" in command(pair, "status").stderr
    assert "No router answers. Prefixes deleted from" in command(pair, "forget", "lab").stdout
    assert "No router answers at" in warmlane("forget", "lab", *elsewhere).stdout
    assert not on_disk(pair, "of the lab")
