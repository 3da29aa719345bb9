import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.scheduling.machines import LARGE, OURS, SMALL, STOCK
from tests.engine.scheduling.simulation import Simulation


def read_beside(stream, engine, prompts):
    """Returns the seconds that a burst of prompts takes, and the stream's worst pause."""
    start, burst = engine.now, [engine.add(prompt, 1) for prompt in prompts]
    while engine.ends.keys() & burst:
        engine.step()
    pauses = [b - a for a, b in itertools.pairwise(engine.token_times[stream])]
    return engine.now - start, max(pauses)


def test_a_new_prompt_is_read_in_the_step_that_decodes_the_others():
    engine = Simulation(prefill=100)
    a, b = engine.add(3), engine.add(3)
    engine.step()
    c = engine.add(150)
    assert engine.step() == {a: 1, b: 1, c: 100}
    engine.remove(a)
    assert engine.step() == {b: 1, c: 50}


def test_resumed_sequences_go_to_the_front_of_their_lane_and_keep_their_order():
    engine = Simulation(slots=1)
    a, b, c, d = (engine.add(3, 1, resumed=resumed) for resumed in (False, True, False, True))
    assert [engine.step() for _ in range(4)] == [{b: 3}, {d: 3}, {a: 3}, {c: 3}]


def test_a_short_prompt_waits_behind_a_long_one_for_max_waiting_tokens_steps():
    engine = Simulation(prefill=100, waiting=2)
    long, short = engine.add(900), engine.add(10)
    assert [engine.step() for _ in range(3)] == [{long: 100}, {long: 100}, {short: 10, long: 90}]


@pytest.mark.parametrize("machine", [SMALL, LARGE, OURS])
@pytest.mark.parametrize("reader", ["streaming", "other"])
def test_pauses_stay_near_the_target_while_a_long_prompt_is_read(machine, reader):
    engine = Simulation(machine)
    engine.share("streaming", inter_token_seconds=0.2)
    streams = [engine.add(20, tenant="streaming") for _ in range(3)]
    engine.run(2)
    long = engine.add(3000, 1, tenant=reader)
    while long in engine.ends:
        engine.step()
    pauses = [b - a for s in streams for a, b in itertools.pairwise(engine.token_times[s])]
    assert max(pauses) < 0.2 * 1.2  # The simulated machine is up to a fifth slower than predicted.


def test_a_target_is_not_used_up_where_a_shorter_step_is_efficient():
    engine = Simulation(OURS)
    engine.share("", inter_token_seconds=0.4)
    engine.add(1)
    engine.step()
    prompt = engine.add(1000)
    assert 35 < engine.step()[prompt] < 50  # The target has room for 70.


def test_steps_are_large_when_no_stream_waits_but_end_in_half_a_second():
    engine = Simulation(SMALL)
    engine.add(2000)
    assert 192 <= sum(engine.step().values()) < 512
    assert engine.now < 0.6


@pytest.mark.parametrize("machine", [OURS, STOCK])
def test_a_prompt_that_keeps_nobody_waiting_is_read_near_the_kernels_best_rate(machine):
    engine = Simulation(machine)
    prompt = engine.add(1024, 1)
    steps = []
    while prompt in engine.ends:
        before = engine.now
        engine.step()
        steps.append(engine.now - before)
    assert len(steps) * machine.weights < 0.06 * engine.now
    assert max(steps) < 4


@pytest.mark.parametrize("company", [{"tenant": "other"}, {"live_lane": "batch"}, None])
def test_steps_stay_short_beside_another_lane_and_for_a_batch_request(company):
    engine = Simulation(STOCK)
    engine.add(1024, live_lane="" if company else "batch")
    if company:
        engine.add(1024, **company)
    engine.step()
    assert engine.now < 0.65


def test_a_default_target_gives_way_to_a_burst_of_unrelated_prompts_too():
    def seconds_and_worst_pause(yields):
        engine = Simulation(OURS)
        engine.share("", yields_to_bursts=yields)
        stream = engine.add(1)
        engine.run(1)
        return read_beside(stream, engine, [70] * 16)

    (strict_seconds, strict_pause), (seconds, pause) = map(seconds_and_worst_pause, (False, True))
    assert seconds < 0.7 * strict_seconds
    assert strict_pause < 0.13 and pause < 0.65


def test_a_target_that_cannot_be_met_still_batches_four_sequences():
    engine = Simulation(LARGE)
    for tenant in "abcd":
        engine.share(tenant, inter_token_seconds=0.001)
        engine.add(1, tenant=tenant)
    assert len(engine.step()) == 4


def test_a_prompt_is_read_even_when_decodes_fill_every_step():
    engine = Simulation(SMALL)
    for _ in range(100):
        engine.add(1)
    engine.run(1)
    prompt = engine.add(200, 1)
    engine.run(20)
    assert prompt not in engine.ends


def test_recomputing_a_preempted_sequence_is_free():
    engine = Simulation(SMALL, cells=500)
    first, second = engine.add(200, 200), engine.add(200, 200)
    engine.run(60)
    assert second.thread_seconds == pytest.approx(first.thread_seconds, rel=0.1)
    assert engine.spent[""] > 1.1 * (first.thread_seconds + second.thread_seconds)


def test_all_of_a_step_is_billed():
    engine = Simulation(SMALL)
    sequences = [engine.add(size, 20) for size in (5, 50, 500)]
    engine.run(60)
    assert sum(s.thread_seconds for s in sequences) == pytest.approx(2 * engine.now)


requests = st.tuples(st.integers(1, 150), st.integers(1, 49), st.sampled_from("abc"))
shares = st.fixed_dictionaries(
    {"weight": st.sampled_from([0.05, 1, 30]), "max_threads": st.sampled_from([None, 0.1])}
)


@given(st.lists(requests | st.integers(0, 9), max_size=30), st.lists(shares, min_size=3))
def test_every_sequence_finishes_and_every_cell_and_slot_comes_back(events, shares):
    engine = Simulation(SMALL, cells=200, prefill=16, slots=4)
    for tenant, share in zip("abc", shares, strict=False):
        engine.share(tenant, **share)
    for event in events:
        if isinstance(event, tuple):
            engine.add(*event)
        elif event < len(engine.ends):
            engine.remove(list(engine.ends)[event])
        engine.step()
    while engine.ends:
        engine.step()
        assert engine.now < 3600
    assert engine.scheduler.load().used_cells == 0
    for _ in range(4):
        engine.add(1, tenant="d")
    assert len(engine.step()) == 4


def test_a_burst_on_one_prefix_is_read_in_tiles_only_if_the_tenants_target_yields():
    def seconds_and_worst_pause(yields):
        engine = Simulation(SMALL)
        engine.share("", yields_to_bursts=yields)
        prefix = engine.text(800)
        stream = engine.add([*prefix, 1])
        engine.run(5)
        return read_beside(stream, engine, [prefix + engine.text(22) for _ in range(16)])

    (strict_seconds, strict_pause), (seconds, pause) = map(seconds_and_worst_pause, (False, True))
    assert seconds < 0.7 * strict_seconds
    assert strict_pause < 0.12 and pause < 0.5


@pytest.mark.parametrize("partial_hits", [True, False])
def test_scoring_prompts_is_billed_and_keeps_another_tenants_target(partial_hits):
    engine = Simulation(SMALL, partial_hits=partial_hits)
    engine.sampling_seconds["eval"] = 0.01  # 32 tokens would take three times the target.
    stream, prompt = engine.add(10, tenant="chat"), engine.text(200)
    engine.run(1)
    fields = {"tenant": "eval", "unscored": range(199), "sampling_seconds": 0.01}
    prompts = [engine.add(prompt, 1, **fields) for _ in range(3)]
    while engine.ends.keys() & prompts:
        engine.step()
    assert max(b - a for a, b in itertools.pairwise(engine.token_times[stream])) < 0.11
    assert not any(sequence.unscored or sequence.cached_tokens for sequence in prompts)
    billed = sum(sequence.thread_seconds for sequence in prompts)
    assert billed == pytest.approx(engine.spent["eval"], rel=0.1)


def test_all_tenants_together_score_no_more_rows_in_a_step_than_the_context_has():
    engine = Simulation()
    for tenant in "aab":
        engine.add(100, 1, tenant, unscored=range(99))
    plain = engine.add(300, 1, "c")
    step = engine.step()
    assert step.pop(plain) == 300 and sum(step.values()) == 32
    engine.run(1000)
    assert not engine.ends
