import pytest

from tests.engine.scheduling.machines import LARGE, OURS, SMALL
from tests.engine.scheduling.simulation import Simulation


def copying(machine, streams=1, **options):
    """An engine whose model repeats a 200-token prompt."""
    engine = Simulation(machine, **options)
    engine.next_token = lambda tokens: tokens[-200]
    for _ in range(streams):
        engine.add(200, 150)
    while not all(engine.token_times.get(sequence) for sequence in engine.ends):
        engine.step()
    return engine


def steps_to_finish(engine):
    steps = []
    while engine.ends:
        steps.append(engine.step())
    return steps


@pytest.mark.parametrize("machine", [SMALL, LARGE, OURS])
def test_an_answer_that_copies_its_prompt_takes_few_steps(machine):
    assert len(steps_to_finish(copying(machine))) < 40


def test_a_state_that_cannot_be_rewound_gets_no_drafts():
    assert len(steps_to_finish(copying(SMALL, partial_hits=False, rollback_tokens=0))) == 149


def test_drafts_go_as_far_as_a_window_or_a_recurrent_state_can_be_taken_back():
    assert len(steps_to_finish(copying(SMALL, partial_hits=False))) < 40
    assert len(steps_to_finish(copying(SMALL, partial_hits=False, rollback_tokens=3))) < 50


@pytest.mark.parametrize("period", [3, 5, 7, 9])
@pytest.mark.parametrize("machine", [SMALL, OURS])
def test_an_answer_that_keeps_misleading_its_drafts_is_hardly_slower(machine, period):
    def seconds(**state):
        engine = Simulation(machine, **state)
        engine.next_token = lambda tokens: len(tokens) % period or len(tokens)
        engine.answer(40, 600)
        return engine.now

    assert seconds() < 1.05 * seconds(partial_hits=False, rollback_tokens=0)


def test_drafts_never_stretch_a_step_past_its_target():
    engine = copying(SMALL, streams=8)
    engine.share("", inter_token_seconds=0.001)
    assert set(engine.step().values()) == {1}
