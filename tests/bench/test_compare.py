from benchmarks.compare import advantage, drop_hopeless
from benchmarks.rounds import Contender
from warmlane_bench.figures import Figure


def contender(unit, *values):
    return Contender(str(values), None, [[Figure("figure", value, unit)] for value in values])


def test_ratios_are_of_medians_and_less_time_is_better():
    for unit, ratio in ("tokens/s", 2), ("ms", 0.5):
        ours, peer = contender(unit, 1, 20, 900), contender(unit, 10)
        assert advantage(ours, peer, ours.rounds[0][0]) == ratio


def test_only_set_ups_far_behind_the_best_are_dropped_and_that_is_said(capsys):
    peers = [contender("ms", value) for value in (141, 100, 140)]
    assert drop_hopeless(peers) == peers[1:]
    assert "dropped (141,): 1.41x worse than (100,)" in capsys.readouterr().out
