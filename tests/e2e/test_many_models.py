"""Adapters, models on demand and a model that fails, all in one stack."""

import shutil

import pytest

from benchmarks import random_adapters
from benchmarks.shards import TWO_NODES
from tests import adapters, tiny_chat_models
from tests.chats import ask
from tests.processes import Stack, patching, warmlane
from warmlane.client import Client, WarmlaneError
from warmlane.v1 import admin_pb2 as admin

MANUAL = " ".join(f"Rule {number} of the desk is to be brief." for number in range(14))
CAPITAL = {
    "messages": ask("What is the capital of France?"),
    "max_new_tokens": 12,
    "temperature": 0,
}


def write_adapter(folder, seed):
    pairs = random_adapters.random_pairs(
        adapters.linear_shapes(adapters.SMOLLM), seed, 4, strength=0.2
    )
    return adapters.write_peft(folder, pairs)


def table(name):
    return f'[models.{name}]\nbase = "chat"\nadapter = "{name}"\n'


@pytest.fixture(scope="module")
def many(tmp_path_factory, model_table):
    folder = tmp_path_factory.mktemp("many")
    write_adapter(folder / "legal", 1)
    config = f"""
        admin_keys = ["admin"]
        [tenants.web]
        api_keys = ["web"]
        [tenants.hasty]
        api_keys = ["hasty"]
        max_queue_wait = "1ms"
        [models.chat]
        {model_table}kv_type = "q8_0"
        idle_unload = "1h"
        [models.typo]
        source = "typo.gguf"
        max_batch_total_tokens = 512
        {table("legal")}"""
    with Stack(folder, config=config) as stack, Client(stack.address, "web") as stack.web:
        stack.base = config
        yield stack
    assert "Traceback" not in stack.stderr


def status(stack):
    with Client(stack.address, "admin") as client:
        return client.status()


def on_manual(stack, model, question="Why?"):
    messages = [{"role": "system", "content": MANUAL}, *ask(question)]
    return stack.web.generate(
        model=model, messages=messages, max_new_tokens=1, logprobs=0, temperature=0
    )


def test_a_model_that_cannot_load_is_reported_while_the_others_serve(many):
    assert "Paris" in many.web.generate(model="chat", **CAPITAL).text
    assert "models.typo: cannot read model" in " ".join(status(many).config_problems)
    with pytest.raises(WarmlaneError, match='no engine serves model "typo"'):
        many.web.generate(model="typo", **CAPITAL)


def test_an_adapter_has_its_own_answers_and_cache_on_its_bases_engine(many):
    chat, legal, again = (on_manual(many, model) for model in ("chat", "legal", "legal"))
    assert abs(chat.tokens[0].logprob - legal.tokens[0].logprob) > 0.05
    assert legal.finish.usage.cached_prompt_tokens < 10 < again.finish.usage.cached_prompt_tokens
    assert [list(engine.adapters) for engine in status(many).engines] == [["legal"]]
    assert len({model.digest for model in many.web.list_models() if model.name != "typo"}) == 2


def test_adapters_come_and_go_with_no_restart_and_a_misfit_is_named(many):
    engines = many.engines("chat")
    write_adapter(many.folder / "sales", 2)
    pairs = random_adapters.random_pairs({"model.layers.0.self_attn.q_proj": (64, 64)}, 0)
    adapters.write_peft(many.folder / "misfit", pairs)
    many.rewrite(many.base + table("sales") + table("misfit"))
    many.wait_for(lambda: "base's is 576 by 576" in " ".join(status(many).config_problems))
    stream = many.web.stream(model="sales", prompt="1, 2,", max_new_tokens=200, ignore_eos=True)
    assert next(stream).model == "sales"
    many.rewrite(many.base)
    many.wait_for(lambda: status(many).engines[0].adapters == ["legal"])
    assert [*stream][-1].finish.usage.generated_tokens == 200
    assert many.engines("chat") == engines


def test_an_alias_stays_on_a_removed_adapter_while_its_successors_fail(many, model_table):
    def point_at(name, tables):
        many.rewrite(f"{many.base}{tables}[aliases.prod]\ntargets = {{ {name} = 1 }}\n")

    def answers_after(problem):
        many.wait_for(lambda: problem in " ".join(status(many).config_problems))
        return many.web.generate(model="prod", **CAPITAL).model

    point_at("sales", table("sales"))
    many.wait_for(lambda: "prod" in [model.name for model in many.web.list_models()])
    point_at("misfit", table("misfit"))
    assert answers_after("base's is 576 by 576") == "sales"
    draft = tiny_chat_models.write(many.folder / "stranger.gguf", "qwen3")
    point_at("lazy", f'[models.lazy]\n{model_table}draft = "{draft}"\nidle_unload = "1h"\n')
    assert answers_after("same vocabulary") == "sales"
    assert "--name" not in " ".join(status(many).config_problems)
    many.rewrite(many.base)
    many.wait_for(lambda: status(many).engines[0].adapters == ["legal"])


def test_an_adapter_for_a_new_source_does_not_run_on_the_old_one(many, model_table):
    many.rewrite(many.base.replace(model_table, 'source = "next.gguf"\n') + table("sales"))
    many.wait_for(lambda: "next.gguf" in " ".join(status(many).config_problems))
    assert "Paris" in many.web.generate(model="chat", **CAPITAL).text
    assert status(many).engines[0].adapters == ["legal"]
    many.rewrite(many.base)
    many.wait_for(lambda: "next.gguf" not in " ".join(status(many).config_problems))


def test_an_idle_model_gives_up_its_engine_and_comes_back_warm_with_its_adapter(many):
    for question in "How so?", "When is that?", "Is it true?":
        on_manual(many, "legal", question)
    many.wait_for(lambda: many.logs("snapshot saved", model="legal"))
    many.rewrite(many.base.replace('"1h"', '"1ms"'))
    many.wait_for(lambda: not many.engines("chat"))
    many.rewrite(many.base)
    many.wait_for(lambda: [e.state for e in status(many).engines] == [admin.ENGINE_STATE_UNLOADED])
    assert all(model.max_total_tokens for model in many.web.list_models() if model.name != "typo")
    with (
        Client(many.address, "hasty") as hasty,
        pytest.raises(WarmlaneError, match="max_queue_wait"),
    ):
        hasty.generate(model="chat", **CAPITAL)
    answer = on_manual(many, "legal", "And now?")
    assert answer.finish.usage.cached_prompt_tokens > 0.8 * answer.finish.usage.prompt_tokens
    (line,) = many.wait_for(lambda: many.logs("request finished", request_id=answer.request_id))
    assert line["loading_seconds"] > 0
    assert on_manual(many, "chat").finish.usage.cached_prompt_tokens < 10


def test_a_failed_model_is_tried_again_and_shares_its_weights_among_its_engines(many, model_path):
    failures = len(many.logs("model failed"))
    many.rewrite(many.base.replace('"typo.gguf"', '"typo.gguf"\nengines = 2\nthreads = 1'))
    many.wait_for(lambda: len(many.logs("model failed")) > failures)
    shutil.copy(model_path, many.folder / "copying")
    (many.folder / "copying").rename(many.folder / "typo.gguf")
    many.wait_for(lambda: not status(many).config_problems)
    assert "Paris" in many.web.generate(model="typo", **CAPITAL).text
    mapped = [
        {m.path for m in e.memory_maps() if "/weights/" in m.path} for e in many.engines("typo")
    ]
    assert mapped[0] and mapped == [mapped[0]] * 2


def test_a_sharded_model_with_a_draft_answers_as_it_does_alone(
    stack, model_table, model_path, tmp_path
):
    config = f'[models.chat]\n{model_table}sharded = true\ndraft = "{model_path}"\n'
    env = patching(tmp_path / "patch", engine=TWO_NODES)
    with Stack(tmp_path, config=config, env=env) as sharded:
        assert sharded.logs("engine loaded", shards=2)
        with Client(sharded.address) as ours, Client(stack.address) as plain:
            assert ours.generate(**CAPITAL).text == plain.generate(**CAPITAL).text


def test_check_refuses_a_draft_of_another_kind_and_lists_adapters(many, model_table):
    (path := many.folder / "other.toml").write_text(f"[models.chat]\n{model_table}{table('legal')}")
    assert "legal, of rank 4 on 210 matrices" in warmlane("check", path).stdout
    draft = tiny_chat_models.write(many.folder / "draft.gguf", "qwen3")
    path.write_text(f'[models.chat]\n{model_table}draft = "{draft}"\n')
    assert "It needs the same vocabulary." in warmlane("check", path).stderr
    path.write_text(f'[models.chat]\n{model_table}{table("misfit")}[models.new]\nsource = "a/b"')
    assert "models.misfit: " in warmlane("check", path).stderr
