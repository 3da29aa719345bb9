"""The cache of a model that cannot be rewound. The simulation refuses any partial copy."""

import pytest

from tests.engine.scheduling.machines import SMALL
from tests.engine.scheduling.simulation import Simulation
from warmlane_engine.data.origins import Origin
from warmlane_engine.data.sequence import CacheKey, Purpose, Sequence
from warmlane_engine.warming.branch_points import branch_points

END = -1


def new_engine(*machine, **limits):
    return Simulation(*machine, partial_hits=False, rollback_tokens=0, **limits)


def chat(system, *turns):
    """The arguments for a chat whose system message has no end token, and whose turns have one."""
    prompt = system + [token for turn in turns for token in (*turn, END, 0)]
    texts = (("system", str(system)), *(("user", str(turn)) for turn in turns))
    points = branch_points(prompt, [len(system)], {END})
    return {"prompt": prompt, "branch_points": points, "origin": Origin(texts, len(prompt))}


def test_checkpoints_go_after_the_opening_and_the_last_turns_and_into_long_texts():
    turn = [*range(29), END]
    assert branch_points([0] * 40 + turn * 4 + [0] * 3, [40], {END}) == [40, 70, 130, 160]
    assert branch_points([0] * 40 + [1, END, 0], [40], {END}) == [40]
    assert branch_points([0] * 508, [], {END}) == [400, 500]
    assert branch_points([0] * 20, [], {END}) == []


def test_a_second_user_a_repeat_and_a_rewritten_answer_each_find_a_checkpoint():
    engine = new_engine()
    system, question = engine.text(200), engine.text(30)
    engine.answer(**chat(system, question), answer_tokens=20)
    assert engine.answer(**chat(system, engine.text(30))).cached_tokens == 200
    assert engine.answer(**chat(system, question)).cached_tokens == 231
    later = chat(system, question, engine.text(20), engine.text(20))
    assert engine.answer(**later).cached_tokens >= 231


def test_where_two_prompts_part_the_third_finds_a_checkpoint():
    engine = new_engine()
    prefix = engine.text(100)
    hits = [engine.answer(prefix + engine.text(100)).cached_tokens for _ in range(3)]
    assert hits == [0, 0, 100]


@pytest.mark.parametrize("points", [[], [640, 800]])
def test_requests_that_arrive_together_compute_their_prefix_once(points):
    engine = new_engine(SMALL)
    prefix = engine.text(800)
    for _ in range(16):
        engine.add(prefix + engine.text(20), 1, branch_points=points)
    engine.run(60)
    assert engine.computed_tokens == 800 + 16 * 20


def test_checkpoints_are_a_tenants_own_and_go_when_it_is_forgotten():
    engine = new_engine()
    request = chat(engine.text(200), engine.text(30))

    def hit(tenant, **fields):
        return engine.answer(**request, tenant=tenant, **fields).cached_tokens

    assert [hit("a"), hit("b"), hit("c", uncached=True), hit("c"), hit("a")] == [0, 0, 0, 0, 231]
    engine.add(**chat(request["prompt"][:200], engine.text(900)), answer_tokens=1, tenant="a")
    engine.step()
    engine.scheduler.forget("a")
    engine.run(60)
    assert [hit("a"), hit("b")] == [0, 231]


@pytest.mark.parametrize("scarce", [{"cells": 1000}, {"slots": 4}])
def test_a_system_prompt_in_use_outlasts_a_scan_and_another_tenant(scarce):
    engine = new_engine(**scarce)
    system = engine.text(200)
    for _ in range(3):
        engine.answer(**chat(system, engine.text(30)))
    for tenant in ["", "busy"] * 20:
        engine.answer(**chat(engine.text(200), engine.text(30)), tenant=tenant)
    assert engine.answer(**chat(system, engine.text(30))).cached_tokens == 200


def test_the_earlier_turns_of_long_chats_give_way_to_their_latest():
    engine = new_engine(slots=8)
    system = engine.text(60)
    chats = [[engine.text(30)] for _ in range(4)]
    for turn in range(8):
        for turns in chats:
            cached = engine.answer(**chat(system, *turns), answer_tokens=5).cached_tokens
            assert not turn or cached >= 60 + 32 * (len(turns) - 2) - 1
            turns += [engine.text(30), engine.text(30)]


def test_a_shadow_leaves_checkpoints_in_a_cache_that_is_full_of_cold_ones():
    engine = new_engine(SMALL, cells=1000)
    for _ in range(5):
        engine.answer(**chat(engine.text(200), engine.text(30)))
    system = engine.text(600)
    engine.add(**chat(system, engine.text(30)), answer_tokens=1, purpose=Purpose.SHADOW)
    engine.run(60)
    shadow = Sequence(system + engine.text(20), purpose=Purpose.SHADOW)
    assert engine.scheduler.cache.refresh_if_warm(shadow, engine.now)
    assert engine.answer(**chat(system, engine.text(30))).cached_tokens == 600


def test_three_users_make_a_system_prompt_hot_and_one_conversation_does_not():
    engine = new_engine()
    cache, system, turns = engine.scheduler.cache, engine.text(200), []
    for _ in range(4):
        turns.append(engine.text(30))
        engine.answer(**chat(system, *turns))
    for _ in range(2):
        assert not cache.hot_prefixes(engine.now)
        engine.answer(**chat(system, engine.text(30)))
    (prefix,) = cache.hot_prefixes(engine.now)
    assert prefix.tokens == system and cache.holder(CacheKey(""), system) is not None
    assert [prefix.savable_tokens(n) for n in (200, 199, 100)] == [200, 160, 0]
