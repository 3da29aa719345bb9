from itertools import islice
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmlane_bench import plot
from warmlane_bench.figures import (
    MAX_USERS,
    Percentiles,
    highest_passing,
    next_users,
    percentiles,
    summarize,
    worst_pause_seconds,
)
from warmlane_bench.loads import poisson_arrivals
from warmlane_bench.targets import Reply, RequestFailed
from warmlane_bench.workloads import copied_share


def answer(sent, *arrivals, **fields):
    usual = {"generated_tokens": len(arrivals), "finished": True}
    return Reply(sent, list(arrivals), **usual | fields)


def refusal():
    return Reply(0, failure=RequestFailed("HTTP 429", "full", refused=True))


def test_speed_counts_the_wait_and_throughput_counts_everyone():
    summary = summarize([answer(0, 1, 2), answer(0, 3, 3.5, generated_tokens=7), answer(3, 4)], 2)
    assert summary.is_tokens_per_second == pytest.approx((1 + 2 + 1) / 3)
    assert summary.tp_tokens_per_second == 10 / 4
    assert summary.mean_open_requests == 6.5 / 4
    assert summary.first_token_seconds == Percentiles(1, 3, 3, 3)
    assert summary.pause_seconds == Percentiles(0.5, 1, 1, 1)
    assert summary.share_at_slo == pytest.approx(1 / 3)


def test_one_miss_in_ten_is_allowed_and_a_refusal_is_a_miss():
    assert summarize([answer(0, 0.1)] * 9 + [refusal()], slo=5).meets_slo
    assert not summarize([answer(0, 0.1)] * 8 + [refusal()], slo=5).meets_slo


def test_a_broken_answer_adds_no_throughput_and_a_hang_up_is_not_judged():
    broken = answer(0, 1, finished=False, failure=RequestFailed("ABORTED", "lost"))
    summary = summarize([broken, refusal(), answer(0, 1, 2, finished=False), answer(0, 0.1)], 5)
    assert (summary.finished, summary.refused, summary.failed) == (1, 1, 1)
    assert summary.errors == {"ABORTED": 1, "HTTP 429": 1}
    assert summary.tp_tokens_per_second == 3 / 2
    assert summary.is_tokens_per_second == 10


def test_nothing_served_gives_no_figures():
    summary = summarize([refusal()], 5)
    assert summary.is_tokens_per_second is summary.pause_seconds is summary.cache_hit_rate is None
    assert (summary.tp_tokens_per_second, summary.meets_slo) == (0, False)


def test_the_hit_rate_is_by_tokens_and_unknown_if_the_server_is_silent():
    miss = answer(0, 1, prompt_tokens=100)
    hit = answer(0, 1, prompt_tokens=300, cached_tokens=200)
    assert summarize([miss, hit], 5).cache_hit_rate == 0.5
    assert summarize([miss], 5).cache_hit_rate is None


def test_percentiles_are_by_nearest_rank():
    assert percentiles(range(200, 0, -1)) == Percentiles(100, 180, 198, 200)


def test_the_worst_pause_overlaps_the_period():
    assert worst_pause_seconds([answer(0, 0, 9, 10, 14, 15, 30)], start=11, end=14.5) == 4


def test_a_pass_above_a_failure_does_not_count():
    assert highest_passing([(8, True), (1, True), (4, False), (2, True)]) == 2
    assert highest_passing([(1, False)]) == 0


def search(capacity, *start):
    verdicts = {}
    while users := next_users(verdicts, *start):
        assert users not in verdicts
        verdicts[users] = users <= capacity
    return verdicts


@given(st.integers(0, 5000), st.integers(0, 100), st.integers(1, 4))
def test_the_search_finds_the_capacity_from_any_guess(capacity, guess, stride):
    assert highest_passing(search(capacity, guess, stride).items()) == min(capacity, MAX_USERS)


def test_a_good_guess_takes_two_trials_and_no_guess_doubles():
    assert list(search(13, 13)) == [13, 14]
    assert list(search(12, 13)) == [13, 12]
    assert list(search(13)) == [1, 2, 4, 8, 16, 12, 14, 13]


def test_poisson_arrivals_keep_their_rate():
    *_, last = islice(poisson_arrivals(4), 4000)
    assert last == pytest.approx(1000, rel=0.05)


def test_a_loop_is_not_a_copy():
    assert copied_share("a b c d", "a b c") == 1
    assert copied_share("a b c d", "a b a b") == 0.5


@given(st.lists(st.builds(plot.Point, *[st.floats(0.01, 5000)] * 3), min_size=1, max_size=5))
def test_every_point_is_drawn_inside_the_plot(points):
    svg = ElementTree.fromstring(plot.draw({"<a & b>": points}, slo=5))
    circles = svg.findall(".//{*}circle")
    assert len(circles) == 2 * len(points)
    assert all(50 < float(c.get("cx")) < 400 and 30 < float(c.get("cy")) < 250 for c in circles)
    assert "<a & b>" in svg.itertext()
