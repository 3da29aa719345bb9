from hypothesis import given
from hypothesis import strategies as st

from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.plan import Sequence
from warmlane_engine.scheduling.scheduler import Scheduler


def scheduler_with(cells=1000, prefill=100, waiting=20, slots=8):
    return Scheduler(Limits(cells - 1, cells, prefill, cells, waiting, slots))


def add(scheduler, prompt_tokens):
    scheduler.add(sequence := Sequence([0] * prompt_tokens))
    return sequence


def step(scheduler):
    plan = scheduler.plan()
    scheduler.commit(plan)
    for chunk in plan.chunks:
        if chunk.yields_logits:
            chunk.sequence.tokens.append(0)
    return {chunk.sequence: len(chunk.tokens) for chunk in plan.chunks}


def test_a_new_prompt_is_read_in_the_step_that_decodes_the_others():
    scheduler = scheduler_with()
    a, b = add(scheduler, 3), add(scheduler, 3)
    step(scheduler)
    c = add(scheduler, 150)
    assert step(scheduler) == {a: 1, b: 1, c: 100}
    scheduler.remove(a)
    assert step(scheduler) == {b: 1, c: 50}


def test_a_short_prompt_waits_behind_a_long_one_for_max_waiting_tokens_steps():
    scheduler = scheduler_with(waiting=2)
    long, short = add(scheduler, 900), add(scheduler, 10)
    assert [step(scheduler) for _ in range(3)] == [{long: 100}, {long: 100}, {short: 10, long: 90}]


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 49)), max_size=12))
def test_every_sequence_finishes_within_the_cache(requests):
    scheduler = scheduler_with(cells=100, prefill=16, slots=4)
    ends = {add(scheduler, prompt): prompt + answer for prompt, answer in requests}
    for _ in range(5000):
        if scheduler.idle:
            break
        step(scheduler)
        assert sum(sequence.computed for sequence in ends) <= 100
        for sequence in [s for s in ends if len(s.tokens) == ends[s]]:
            scheduler.remove(sequence)
            del ends[sequence]
    assert not ends and scheduler.free_cells == 100
