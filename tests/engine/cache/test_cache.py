from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.scheduling.machines import SMALL
from tests.engine.scheduling.simulation import Simulation
from warmlane_engine.cache import checkpoints
from warmlane_engine.data.sequence import Purpose, Sequence


def test_prompts_that_alternate_hit():
    engine = Simulation()
    a, b = engine.text(100), engine.text(100)
    assert [engine.answer(prompt).cached_tokens for prompt in (a, b, a)] == [0, 0, 99]


def test_a_tenant_gets_no_hit_from_another_or_when_it_is_uncached():
    engine = Simulation()
    prompt = engine.text(100)
    engine.answer(prompt, tenant="a")
    assert engine.answer(prompt, tenant="a", uncached=True).cached_tokens == 0
    assert engine.answer(prompt, tenant="b", uncached=True).cached_tokens == 0
    assert engine.answer(prompt, tenant="b").cached_tokens == 0


def test_the_next_turn_reuses_the_last_with_its_answer():
    engine = Simulation()
    first = engine.answer(100, 30)
    assert engine.answer(first.tokens + engine.text(10)).cached_tokens == 129


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine = Simulation(SMALL)
    prefixes = engine.text(800), engine.text(800)
    for index in range(16):
        engine.add(prefixes[index % 2] + engine.text(20), 1)
    engine.run(60)
    assert engine.computed_tokens == 2 * 800 + 16 * 20


def test_running_sequences_share_cells_so_that_more_of_them_fit():
    engine = Simulation(cells=2000)
    prefix = engine.text(900)
    for _ in range(16):
        engine.add(prefix + engine.text(10))
    assert max(len(engine.step()) for _ in range(10)) == 16


def test_cached_tokens_are_free():
    engine = Simulation(SMALL)
    prompt = engine.text(500)
    assert engine.answer(prompt).thread_seconds > 50 * engine.answer(prompt).thread_seconds


scarcities = pytest.mark.parametrize("scarce", [{"cells": 1000}, {"slots": 3}])


@scarcities
def test_a_prefix_in_use_outlasts_a_scan(scarce):
    engine = Simulation(**scarce)
    prefix = engine.text(200)
    for _ in range(3):
        engine.answer(prefix + engine.text(10))
    for _ in range(50):
        engine.answer(300)
    assert engine.answer(prefix + engine.text(10)).cached_tokens == 200


def test_what_was_hot_long_ago_gives_way():
    engine = Simulation(cells=1000)
    old, new = engine.text(600), engine.text(300)
    for _ in range(10):
        engine.answer(old)
    engine.now += 3 * 3600
    engine.answer(new)
    engine.answer(300)
    assert engine.answer(new).cached_tokens == 299


@scarcities
def test_a_tenant_cannot_flush_the_share_of_another(scarce):
    engine = Simulation(**scarce)
    prompt = engine.text(200)
    engine.answer(prompt, tenant="quiet")
    for _ in range(20):
        hot = engine.text(200)
        for _ in range(3):
            engine.answer(hot, tenant="busy")
    assert engine.answer(prompt, tenant="quiet").cached_tokens == 199


def test_a_state_that_cannot_be_rewound_is_reused_only_whole():
    engine = Simulation(partial_hits=False)
    first = engine.answer(100, 30)
    assert engine.answer(first.tokens[:100] + engine.text(10)).cached_tokens == 0
    assert engine.answer(first.tokens + engine.text(10)).cached_tokens == 129


def test_a_shadow_runs_in_short_steps_and_only_on_idle_cores():
    engine = Simulation(SMALL)
    shadow = engine.add(300, 1, purpose=Purpose.SHADOW)
    prompt = list(shadow.tokens)
    assert engine.step().keys() == {shadow} and engine.now < 0.03
    live = engine.add(10, 2)
    assert [engine.step().keys() for _ in range(2)] == [{live}, {live}]
    engine.cores_idle = False
    assert not engine.step()
    engine.cores_idle = True
    engine.run(60)
    assert engine.computed_tokens == 300 + 11
    assert engine.answer(prompt).cached_tokens == 299


def test_a_warm_up_gets_its_turns_under_load():
    engine = Simulation(SMALL, slots=8)
    engine.keep_open("", 50, 60, 200)
    engine.run(5)
    warm_up = engine.add(500, 1, purpose=Purpose.WARM_UP)
    engine.run(5)
    assert warm_up not in engine.ends


def test_a_shadow_that_would_add_only_a_short_question_just_keeps_its_prefix_hot():
    engine = Simulation(SMALL, cells=1000)
    prefix, cache = engine.text(400), engine.scheduler.cache
    engine.answer(prefix + engine.text(20))

    def is_spared(tokens):
        return cache.refresh_if_warm(Sequence(tokens, purpose=Purpose.SHADOW), engine.now)

    assert not is_spared(engine.text(20)) and not is_spared(prefix + engine.text(33))
    assert all(is_spared(prefix + engine.text(32)) for _ in range(3))
    for _ in range(3):
        engine.answer(400)
    assert engine.answer(prefix + engine.text(20)).cached_tokens == 400


def test_a_shadow_evicts_nothing_that_is_in_use():
    engine = Simulation(SMALL, cells=1000)
    hot = engine.text(600)
    for prompt in hot, hot, 300:
        engine.answer(prompt)
    engine.answer(350, purpose=Purpose.SHADOW)
    too_large = engine.add(700, 1, purpose=Purpose.SHADOW)
    engine.run(60)
    assert too_large in engine.ends
    assert engine.answer(hot).cached_tokens == 599


prompts = st.lists(st.integers(0, 1), min_size=1, max_size=40)


@given(st.lists(prompts, max_size=20))
def test_a_hit_is_the_longest_prefix_of_any_earlier_prompt(prompts):
    engine = Simulation()
    for index, prompt in enumerate(prompts):
        shared = [n for n in range(len(prompt)) for p in prompts[:index] if p[:n] == prompt[:n]]
        assert engine.answer(prompt).cached_tokens == max(shared, default=0)


requests = st.tuples(prompts, st.integers(1, 20), st.sampled_from("ab"), st.sampled_from(Purpose))


states = [{}, *({"partial_hits": False, "rollback_tokens": n} for n in (None, 0, 3))]


@pytest.mark.parametrize("state", states)
@patch.object(checkpoints, "LEAST_GAP_TOKENS", 2)
@given(st.lists(requests | st.integers(0, 6) | st.just("a"), max_size=50))
def test_the_tree_always_agrees_with_the_cells(state, events):
    """The simulation compares every slot and the count of cells with a backend's, at each step."""
    engine = Simulation(SMALL, cells=100, prefill=12, slots=3, **state)
    engine.next_token = lambda tokens: tokens[-2:][0] ^ (len(tokens) % 9 == 0)  # Invites drafts.
    cache, forget = engine.scheduler.cache, engine.scheduler.forget
    for event in events:
        if isinstance(event, tuple):
            points = list(range(5, len(event[0]), 7))
            engine.add(*event[:3], purpose=event[3], branch_points=points)
        elif isinstance(event, str):
            forget(event)
        elif event < len(engine.ends):
            engine.remove(list(engine.ends)[event])
        engine.step()
    for _ in range(2000):
        engine.now += 60  # What is hot cools, so that our own work gets its room.
        if not engine.step() and not engine.ends:
            break
    assert not engine.ends and cache.pinned_cells == 0
    forget("a"), forget("b"), engine.step()
    assert cache.cells == 0
