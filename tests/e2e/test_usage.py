"""The ledger of one stack, in SQLite, and of two routers that share a PostgreSQL."""

import contextlib
import json
import signal

import openai
import pytest

from tests.chats import ask
from tests.processes import Service, Stack, free_address, warmlane
from tests.web import send
from warmlane.client import Client, WarmlaneError
from warmlane_cli.supervisor.state_folder import read_admin_key

TENANTS = """
[aliases.ab]
targets = {chat = 1}
[tenants.web]
api_keys = [
  "plain",
  {name = "web-new", key = "new", expires = 2999-01-01},
  {name = "web-old", key = "old", expires = 2020-01-01},
]
[tenants.capped]
api_keys = ["capped"]
tokens_per_month = 5
[tenants.lowered]
api_keys = ["lowered"]
thread_hours_per_day = 1e-9
over_budget = "batch"
"""
SHORT = {"prompt": "1, 2, 3,", "max_new_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def served(tmp_path_factory, model_table):
    config = f"[usage]\nthread_hour_price = 3600\n[models.chat]\n{model_table}{TENANTS}"
    http = free_address()
    with Stack(tmp_path_factory.mktemp("usage"), "--http", http, config=config) as stack:
        stack.http = http
        yield stack


def call(server, key, method, *arguments, **fields):
    with Client(server.address, key) as client:
        return getattr(client, method)(*arguments, **fields)


def refusal(*arguments, **fields):
    with pytest.raises(WarmlaneError) as refused:
        call(*arguments, **fields)
    return refused.value


def usage(served, *flags):
    done = warmlane("usage", "--state-dir", served.state_dir, *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) if "--json" in flags else done.stdout


def test_every_request_is_counted_by_key_and_user_and_forget_removes_the_users(served, tmp_path):
    answers = [call(served, "new", "generate", user="ann\0", **SHORT) for _ in range(2)]
    assert refusal(served, "plain", "generate", model="none", **SHORT).reason == "MODEL_NOT_FOUND"
    body = {"messages": ask("zebracanary"), "max_tokens": 1, "user": "bob"}
    send(served.http, "/v1/chat/completions", body, {"Authorization": "Bearer new"})
    refused, ann, bob = usage(served, "--by", "key,user", "--tenant", "web", "--json")
    assert (refused["key"][:7], refused["errors"], bob["user"]) == ("sha256:", 1, "bob")
    for name in "prompt_tokens", "cached_prompt_tokens", "generated_tokens", "thread_seconds":
        assert ann[name] == pytest.approx(sum(getattr(a.finish.usage, name) for a in answers), 1e-3)
    assert (ann["key"], ann["requests"]) == ("web-new", 2)
    assert ann["cost"] == pytest.approx(ann["thread_seconds"], abs=1e-5)
    assert served.logs("request finished", key="web-new", request_id=answers[0].request_id)
    usage(served, "--by", "user", "--html", page := tmp_path / "usage.html")
    assert ">bob<" in page.read_text() and usage(served, "--month", "2020-01", "--json") == []
    assert warmlane("forget", "web", "--state-dir", served.state_dir).returncode == 0
    (left,) = usage(served, "--by", "user", "--tenant", "web", "--json")
    assert (left["user"], left["requests"]) == ("", 4)
    stored = b"".join(path.read_bytes() for path in served.state_dir.glob("usage*"))
    assert b"zebracanary" not in stored and "ann\ufffd".encode() not in stored


def test_an_expired_key_is_refused_by_name_and_status_shows_who_still_sends_it(served):
    def uses():
        tenants = call(served, read_admin_key(served.state_dir), "status").tenants
        return {key.name: key.HasField("last_use_time") for key in tenants[-1].keys}

    assert not uses()["web-old"]
    assert '"web-old" expired after 2020-01-01' in refusal(served, "old", "list_models").message
    assert uses()["web-old"]


def test_only_its_own_tenant_scores_a_request_and_one_score_decides_nothing(served):
    request_id = call(served, "new", "generate", model="ab", **SHORT).request_id
    body = {"request_id": f"chatcmpl-{request_id}", "score": 1}
    assert send(served.http, "/v1/feedback", body, {"Authorization": "Bearer plain"}).status == 200
    assert refusal(served, "capped", "feedback", request_id, 0).reason == "REQUEST_NOT_FOUND"
    assert refusal(served, "new", "feedback", request_id, float("nan")).reason == "INVALID_FIELD"
    (score,) = (line for line in usage(served, "--compare", "ab").split("\n") if "score " in line)
    assert score.split(None, 2) == ["score", "1.00", "too little data to tell"]


def test_a_tenant_over_budget_may_go_on_at_batch_priority(served):
    for _ in range(2):
        call(served, "lowered", "generate", **SHORT)
    with (
        Client(served.address, "lowered") as lowered,
        contextlib.closing(lowered.stream(**SHORT | {"max_new_tokens": 2000})) as stream,
    ):
        next(stream)
        request_id = call(served, "new", "generate", **SHORT).request_id
    (line,) = served.wait_for(lambda: served.logs("request finished", request_id=request_id))
    assert line["busiest_other_tenant"] == "lowered (batch)" and "other_tenants_seconds" in line


def test_a_spent_budget_refuses_until_its_reset_even_after_a_kill(served):
    call(served, "capped", "generate", **SHORT)
    error = refusal(served, "capped", "generate", **SHORT)
    assert (error.code.name, error.reason) == ("RESOURCE_EXHAUSTED", "BUDGET_SPENT")
    assert error.retry_after_seconds and "-01T00:00:00+00:00" in error.message
    api = openai.OpenAI(base_url=f"http://{served.http}/v1", api_key="capped")
    with api, pytest.raises(openai.RateLimitError) as refused:
        api.chat.completions.create(model="chat", messages=ask("Hi"))
    assert refused.value.code == refused.value.type == "insufficient_quota"
    own = call(served, "capped", "usage")
    assert [(row.tenant, row.requests) for row in own.rows] == [("capped", 3)]  # So no retry.
    assert [(b.name, b.spent > b.limit) for b in own.budgets] == [("tokens_per_month", True)]
    assert "admin key" in refusal(served, "capped", "usage", tenant="web").message
    served.children("router")[0].kill()
    served.wait_for(lambda: len(served.logs("router listening")) == 2)
    assert refusal(served, "capped", "generate", **SHORT).reason == "BUDGET_SPENT"


def test_two_routers_share_budgets_and_serve_while_postgres_is_away(postgres, model_path, tmp_path):
    (config := tmp_path / "warmlane.toml").write_text(
        f'admin_keys = ["admin"]\n[usage]\ndatabase = "env:LEDGER"\n'
        f'[models.chat]\nsource = "{model_path}"\n{TENANTS}'
    )
    env = {"LEDGER": postgres.new_database(), "WARMLANE_ENGINE_KEY": "the-key-of-the-engine"}
    flags = f"--model={model_path}", "--name=chat", "--max-batch-total-tokens=1024"
    with contextlib.ExitStack() as scope:
        engine = scope.enter_context(Service(tmp_path / "engine", "engine", *flags, env=env))

        def start(name):
            flags = f"--config={config}", f"--engine={engine.address}", "--state-dir=state"
            return scope.enter_context(Service(tmp_path / name, "router", *flags, env=env))

        a, b = (router.wait_until_serving() for router in [start("a"), start("b")])
        call(a, "capped", "generate", **SHORT)
        b.wait_for(lambda: call(b, "capped", "usage").budgets[0].spent)
        assert refusal(b, "capped", "generate", **SHORT).reason == "BUDGET_SPENT"

        postgres.stop()
        try:
            for router in a, b, a:
                call(router, "new", "generate", **SHORT)
            a.wait_for(lambda: call(a, "admin", "status").ledger.problems)
            status = warmlane("status", "--address", a.address, env={"WARMLANE_ADMIN_KEY": "admin"})
            assert "Usage records that wait: 2." in status.stdout
            assert refusal(a, "admin", "usage").reason == "LEDGER_UNAVAILABLE"
            spooled = tmp_path / "a/state/usage-spool.sqlite"
            a.wait_for(lambda: spooled.read_bytes().count(b"web-new") == 2)
            a.process.send_signal(signal.SIGKILL)
            a = start("a").wait_until_serving()
            assert refusal(a, "capped", "generate", **SHORT).reason == "BUDGET_SPENT"
        finally:
            postgres.start()
        for router in a, b:
            router.wait_for(lambda r=router: not call(r, "admin", "status").ledger.problems)
        rows = call(b, "admin", "usage").rows
        assert [(r.tenant, r.requests, r.generated_tokens) for r in rows] == [
            ("capped", 3, 3),
            ("web", 3, 9),
        ]
