import pytest

from tests.engine.scheduling.machines import LARGE, OURS, SMALL, STOCK, Work
from tests.engine.scheduling.simulation import Simulation
from warmlane_engine.backend.calibration import OWN_ATTENTION, calibrate, still_holds
from warmlane_engine.data.sequence import Sequence


def chunk(start, tokens):
    return Sequence([0] * (start + tokens), computed=start, slot=0).next_chunk(tokens)


def after_traffic(machine):
    engine = Simulation(machine)
    engine.keep_open("", 8, 1000, 100)
    engine.run(120)
    return engine.costs


@pytest.mark.parametrize("machine", [SMALL, LARGE, OURS])
def test_traffic_teaches_it_what_depth_costs(machine):
    costs = after_traffic(machine)
    for start, tokens, count in (1000, 1, 8), (500, 32, 1):
        truth = machine.pass_seconds([Work(start, tokens)] * count)
        predicted = costs.pass_seconds([chunk(start, tokens)] * count)
        assert predicted == pytest.approx(truth, rel=0.15)


def test_one_stalled_pass_barely_moves_it():
    costs, chunks = Simulation(SMALL).costs, [chunk(100, 32)]
    before = costs.pass_seconds(chunks)
    costs.learn(chunks, 1000 * before)
    assert before < costs.pass_seconds(chunks) < 1.3 * before


def test_deep_decodes_stay_out_of_a_tiled_pass():
    decodes, prompt = [chunk(768, 1)] * 16, chunk(768, 64)
    assert Simulation(SMALL).costs.split_into_passes([*decodes, prompt]) == [decodes, [prompt]]


def test_a_large_model_streams_its_weights_once_for_shallow_work():
    chunks = [*[chunk(20, 1)] * 16, chunk(0, 64)]
    assert after_traffic(LARGE).split_into_passes(chunks) == [chunks]


@pytest.mark.parametrize("machine", [OURS, STOCK, SMALL])
def test_calibration_finds_the_sizes_that_the_kernels_favour(machine):
    profile = Simulation(machine).costs.profile
    assert (profile.row_tokens, profile.free_tokens) == (machine.row_tokens, machine.free_tokens)


@pytest.mark.parametrize(("slowdown", "holds"), [(0.5, True), (1, True), (1.5, False), (99, False)])
def test_costs_that_were_measured_on_a_busy_machine_are_not_used_again(slowdown, holds):
    def time_pass(tokens):
        return OURS.pass_seconds([Work(0, tokens)])

    earlier = calibrate(lambda tokens: slowdown * time_pass(tokens), 512, OWN_ATTENTION)
    assert still_holds(earlier, time_pass, 512) == holds


def test_our_kernels_take_any_mix_in_one_pass():
    chunks = [*[chunk(768, 1)] * 16, chunk(768, 64)]
    assert Simulation(OURS).costs.split_into_passes(chunks) == [chunks]
