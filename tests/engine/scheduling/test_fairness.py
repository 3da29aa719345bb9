import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.scheduling.machines import LARGE, SMALL
from tests.engine.scheduling.simulation import Simulation
from warmlane_engine.data.sequence import OWN_LANES
from warmlane_engine.scheduling.lanes import Share

on_both_machines = pytest.mark.parametrize("machine", [SMALL, LARGE], ids=["135M", "7B"])


@on_both_machines
@pytest.mark.parametrize(
    "small_load",
    [(8, 60, 48), (24, 60, 48), (8, 1500, 1), (400, 10, 200)],
    ids=["the same", "three times the streams", "long prompts", "a flood"],
)
def test_saturating_tenants_share_by_their_threads(machine, small_load):
    engine = Simulation(machine)
    engine.share("large", weight=0.75 * machine.threads)
    engine.share("small", weight=0.25 * machine.threads)
    engine.keep_open("large", 8, 60, 48)
    engine.keep_open("small", *small_load)
    threads = engine.run(60)
    assert threads["large"] / threads["small"] == pytest.approx(3, rel=0.15)


@on_both_machines
def test_a_tenant_alone_gets_the_whole_machine(machine):
    engine = Simulation(machine)
    engine.share("idle", weight=100)
    engine.share("busy", weight=0.5)
    engine.keep_open("busy", 8, 60, 48)
    assert engine.run(30)["busy"] == pytest.approx(machine.threads)


@on_both_machines
@pytest.mark.parametrize("neighbours", [0, 8])
def test_a_cap_holds_and_leaves_the_rest_to_others(machine, neighbours):
    engine = Simulation(machine)
    engine.share("capped", weight=10, max_threads=machine.threads / 4)
    engine.keep_open("capped", 8, 60, 48)
    engine.keep_open("other", neighbours, 60, 48)
    threads = engine.run(60)
    assert threads["capped"] == pytest.approx(machine.threads / 4, rel=0.15)
    if neighbours:
        assert sum(threads.values()) == pytest.approx(machine.threads, rel=0.01)


def test_lifting_a_cap_ends_its_pause():
    engine = Simulation(SMALL)
    engine.share("", max_threads=1e-6)
    sequence = engine.add(1)
    engine.step()
    engine.share("")
    assert engine.step() == {sequence: 1}


def test_a_lane_runs_on_the_strictest_terms_of_the_links_that_have_sequences_in_it():
    engine = Simulation()
    engine.share("web", link=1, weight=2, inter_token_seconds=0.05)
    engine.share("web", link=2, weight=1, max_threads=1.5, inter_token_seconds=0.3)
    engine.share("web", link=3, weight=0.1, max_threads=0.1, inter_token_seconds=0.01)
    lane = engine.scheduler.lanes["web"]
    engine.add(1, tenant="web", link=1)
    assert lane.share == Share(2, None, 0.05)
    second = engine.add(1, tenant="web", link=2)
    assert lane.share == Share(1, 1.5, 0.05)
    engine.remove(second)
    assert lane.share == Share(2, None, 0.05)


def test_a_link_that_has_gone_leaves_no_lane_behind():
    engine = Simulation()
    engine.share("idle", link=1)
    engine.share("web", link=1, max_threads=1)
    engine.answer(5, tenant="web", link=1)
    engine.scheduler.drop_shares(1, engine.now)
    assert set(engine.scheduler.lanes) <= set(OWN_LANES)


@on_both_machines
def test_idle_time_earns_no_credit(machine):
    engine = Simulation(machine)
    engine.add(1, 1, tenant="late")
    engine.keep_open("early", 8, 60, 48)
    engine.run(60)
    engine.keep_open("late", 8, 60, 48)
    threads = engine.run(5)
    assert threads["late"] == pytest.approx(threads["early"], rel=0.15)


@on_both_machines
def test_batch_work_gets_little_but_not_nothing(machine):
    engine = Simulation(machine)
    engine.share("batch", weight=0.05, inter_token_seconds=0.5)
    engine.keep_open("batch", 200, 300, 48)
    engine.run(5)
    engine.keep_open("web", 4, 60, 48)
    assert 0.02 < engine.run(60)["batch"] / machine.threads < 0.07


@pytest.mark.parametrize("scarce", [{"slots": 8}, {"cells": 1000}])
def test_a_flood_cannot_shut_a_newcomer_out(scarce):
    engine = Simulation(SMALL, **scarce)
    engine.keep_open("flood", 100, 60, 800)
    engine.run(5)
    newcomer = engine.add(30, tenant="quiet")
    assert newcomer in engine.step()


@pytest.mark.parametrize("borrower", [{}, {"weight": 0.05, "max_threads": 0.1}])
def test_borrowed_cells_are_taken_back_as_often_as_they_are_needed(borrower):
    engine = Simulation(SMALL, cells=1000)
    engine.share("borrower", **borrower)
    large = engine.add(800, 100, tenant="borrower")
    for _ in range(3):
        engine.run(1)
        request = engine.add(400, 5, tenant="web")
        engine.step()
        assert request.slot is not None
        while request in engine.ends:
            engine.step()
    engine.run(3600)
    assert large not in engine.ends


def test_a_prompt_beyond_its_share_gets_what_a_flood_has_only_borrowed():
    engine = Simulation(SMALL, cells=1000)
    engine.share("flood", weight=0.3)
    engine.keep_open("flood", 20, 250, 20)
    engine.run(2)
    request = engine.add(900, 1, tenant="quiet")
    engine.run(30)
    assert request not in engine.ends


@settings(max_examples=40)
@given(
    floods=st.lists(
        st.tuples(st.sampled_from([0.05, 1, 2]), st.integers(1, 20), st.integers(1, 900)),
        min_size=1,
        max_size=3,
    ),
    weight=st.sampled_from([0.05, 1]),
    part_of_share=st.floats(0, 1),
)
def test_no_tenant_starves_behind_endless_floods(floods, weight, part_of_share):
    engine = Simulation(SMALL, cells=1000, slots=6)
    for index, (flood_weight, streams, size) in enumerate(floods):
        engine.share(f"flood{index}", weight=flood_weight)
        engine.keep_open(f"flood{index}", streams, size, 20)
    engine.run(1)
    engine.share("quiet", weight=weight)
    share_cells = 1000 * weight / (weight + sum(flood[0] for flood in floods))
    request = engine.add(1 + int(part_of_share * (share_cells - 6)), 5, tenant="quiet")
    while request in engine.ends:
        engine.step()
        assert engine.now < 60


def test_dear_sampling_is_its_own_tenants_time():
    engine = Simulation(SMALL)
    engine.sampling_seconds["dear"] = 0.008
    streams = [engine.add(10, tenant="dear") for _ in range(24)]
    engine.add(10, tenant="plain")
    threads = engine.run(20)
    assert threads["dear"] == pytest.approx(threads["plain"], rel=0.05)
    billed = sum(stream.thread_seconds for stream in streams)
    assert billed == pytest.approx(engine.spent["dear"], rel=0.05)


@pytest.mark.parametrize("cap", [None, 0.5])
def test_side_work_takes_the_place_of_its_tenants_steps(cap):
    engine = Simulation(SMALL)
    engine.share("a", max_threads=cap)
    engine.keep_open("a", 8, 60, 48)
    engine.keep_open("b", 8, 60, 48)
    for _ in range(40):
        engine.scheduler.charge_side_work("a", thread_seconds=0.25, now=engine.now)
        engine.run(1)
    assert engine.spent["a"] + 10 == pytest.approx(cap * 40 if cap else engine.spent["b"], rel=0.1)


def test_cells_that_a_tenants_streams_share_count_once():
    engine = Simulation(SMALL, cells=8192)
    prompt = engine.text(2000)
    sharing = [engine.add([*prompt, n], tenant="sharing") for n in range(16)]
    while not all(engine.token_times[stream] for stream in sharing):
        engine.step()
    hungry = [engine.add(1200, tenant="hungry") for _ in range(4)]
    while not all(engine.token_times[stream] for stream in hungry[:3]):
        engine.step()
    while sum(len(stream.tokens) - 2000 for stream in sharing) < 1800:
        engine.step()
        assert all(stream.slot is not None for stream in sharing)
    assert any(stream.paid and stream.slot is None for stream in hungry)
