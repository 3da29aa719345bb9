"""Windowed, hybrid, recurrent and expert models are as warm as Llama, and answer as when cold."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import tiny_chat_models
from tests.chats import ask, text_of
from tests.processes import Stack, patching, warmlane
from tests.tiny_chat_models import ARCHITECTURES
from warmlane.client import Client

RULES = " ".join(f"Rule {n}: keep log {n * 7 % 31}." for n in range(12))  # 15 windows long.
# Each token of their answers leads by 0.03 or more, which is four times what rounding moves it by.
QUESTIONS = [
    "Where is the zebra?",
    "Is the ferry late?",
    "Are the nets mended?",
    "Does the wind turn?",
]
TENANTS = f"""
[tenants.web]
api_keys = ["web-key"]
[tenants.other]
api_keys = ["other-key"]
[tenants.app]
api_keys = ["app-key"]
system_prompt = "{RULES}"
[tenants.cold]
api_keys = ["cold-key"]
cache = "off"
"""
# While a file says so, an engine pauses after each pass so that its tokens are sent, and then dies.
DYING = """
import os, sys, time
from warmlane_engine.backend.context import Context
def run(self, plan, run=Context.run, os=os, time=time, passes=[],
        path={folder!r} + next(a for a in sys.orig_argv if a.startswith("--name="))[7:]):
    if plan.passes and os.path.exists(path):
        time.sleep(0.05)
        passes.append(1)
        if len(passes) == 4:
            os.remove(path)
            os._exit(1)
    return run(self, plan)
Context.run = run
"""


def chat(question, system=RULES):
    return [{"role": "system", "content": system}, *ask(question)]


def request(model, messages):
    return {"model": model, "messages": messages, "temperature": 0, "max_new_tokens": 16}


def answer(stack, tenant, model, messages):
    with Client(stack.address, f"{tenant}-key") as client:
        response = client.generate(**request(model, messages))
    return response.text, response.finish.usage.cached_prompt_tokens


def cached_tokens(stack, model, messages):
    """Also checks the answer against a cold run's."""
    text, cached = answer(stack, "web", model, messages)
    assert answer(stack, "cold", model, messages) == (text, 0)
    return cached


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """It has been restarted. `before` has each model's cached tokens from its first life."""
    folder = tmp_path_factory.mktemp("architectures")
    config = 'admin_keys = ["admin-key"]\nmemory_budget = "2GiB"\n'
    for name in ARCHITECTURES:
        path = tiny_chat_models.write(folder / f"{name}.gguf", name)
        config += f'[models.{name}]\nsource = "{path}"\nmax_batch_total_tokens = 2048\n'
    config += TENANTS
    before = {}
    with Stack(folder, config=config) as stack:
        for model in ARCHITECTURES:
            text, _ = answer(stack, "cold", model, first := chat(QUESTIONS[0]))
            turn = [*first, {"role": "assistant", "content": text}, *ask("And then?")]
            chats = first, chat(QUESTIONS[1]), turn, chat(QUESTIONS[2])
            before[model] = [cached_tokens(stack, model, messages) for messages in chats]
    assert "Traceback" not in stack.stderr
    env = patching(folder / "patch", engine=DYING.format(folder=f"{folder}/die-"))
    with Stack(folder, config=config, env=env) as stack:
        stack.before = before
        yield stack
    assert "Traceback" not in stack.stderr


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_a_second_user_and_a_second_turn_are_warm(stack, model):
    first, second_user, second_turn, _ = stack.before[model]
    assert first == 0 and second_user >= len(RULES)
    assert second_turn >= second_user + len(QUESTIONS[0]) + 15  # With the first answer.


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_a_restart_is_warm_from_a_snapshot_and_only_for_its_tenant(stack, model):
    assert stack.logs("engine warmed", model=model, restored=1)
    assert cached_tokens(stack, model, chat(QUESTIONS[3])) >= len(RULES)
    assert answer(stack, "other", model, chat(QUESTIONS[3]))[1] == 0


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_a_tenants_system_prompt_is_warm_from_the_start(stack, model):
    text, cached = answer(stack, "app", model, ask(QUESTIONS[1]))
    assert cached >= len(RULES) and text == answer(stack, "cold", model, chat(QUESTIONS[1]))[0]


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_the_answer_depends_on_the_system_prompt(stack, model):
    chats = chat(QUESTIONS[3]), chat(QUESTIONS[3], RULES.swapcase())
    ours, another = (answer(stack, "cold", model, messages)[0] for messages in chats)
    assert ours != another and len(ours) == 16


def test_an_answer_survives_the_death_of_its_engine(stack):
    def survives(model):
        expected, _ = answer(stack, "cold", model, messages := chat(QUESTIONS[1]))
        (stack.folder / f"die-{model}").touch()
        with Client(stack.address, "web-key") as client:
            chunks = list(client.stream(**request(model, messages)))
        return len(chunks) > 1 and text_of(chunks) == expected

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(survives, ARCHITECTURES)) == [True] * 4
    stack.wait_for(lambda: len(stack.logs("request finished", failovers=1)) == 4)


def test_forgetting_a_tenant_removes_its_checkpoints(stack):
    def hits():
        return [answer(stack, "web", model, chat(QUESTIONS[0]))[1] for model in ARCHITECTURES]

    assert all(hits())
    result = warmlane("forget", "web", "--address", stack.address, "--state-dir", stack.state_dir)
    assert result.returncode == 0, result.stderr
    assert not any(hits())
