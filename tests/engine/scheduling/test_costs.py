import pytest

from tests.engine.scheduling.simulation import LARGE, OURS, SMALL, STOCK, Simulation
from warmlane_engine.scheduling.plan import Sequence


def chunk(start, tokens):
    return Sequence([0] * (start + tokens), computed=start, slot=0).next_chunk(tokens)


@pytest.mark.parametrize("machine", [SMALL, LARGE, OURS])
def test_traffic_teaches_it_what_depth_costs(machine):
    engine = Simulation(machine)
    engine.keep_open("", 8, 1000, 100)
    engine.run(120)
    for call in [chunk(1000, 1)] * 8, [chunk(500, 32)]:
        truth = machine.costs().call_seconds(call)
        assert engine.costs.call_seconds(call) == pytest.approx(truth, rel=0.15)


def test_one_stalled_call_barely_moves_it():
    costs, call = SMALL.costs(), [chunk(100, 32)]
    before = costs.call_seconds(call)
    costs.learn(call, 1000 * before)
    assert before < costs.call_seconds(call) < 1.3 * before


def test_deep_decodes_stay_out_of_a_tiled_call():
    decodes, prompt = [chunk(768, 1)] * 16, chunk(768, 64)
    assert SMALL.costs().split_into_calls([*decodes, prompt]) == [decodes, [prompt]]


def test_a_large_model_streams_its_weights_once_for_shallow_work():
    chunks = [*[chunk(20, 1)] * 16, chunk(0, 64)]
    assert LARGE.costs().split_into_calls(chunks) == [chunks]


@pytest.mark.parametrize("machine", [OURS, STOCK, SMALL])
def test_calibration_finds_the_sizes_that_the_kernels_favour(machine):
    assert Simulation(machine).costs.profile == machine.profile


def test_our_kernels_take_any_mix_in_one_call():
    chunks = [*[chunk(768, 1)] * 16, chunk(768, 64)]
    assert OURS.costs().split_into_calls(chunks) == [chunks]
