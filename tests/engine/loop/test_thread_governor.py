from warmlane_engine.loop.thread_governor import Cores, ThreadGovernor


def run(governor, busy_cores, seconds, start=0):
    """Returns the thread counts in each quarter of a second on 64 cores."""
    counts = []
    for tick in range(4 * start, 4 * (start + seconds)):
        missing = governor.threads + busy_cores - 64
        governor.observe(Cores(max(0, missing) / 2, idle=max(0, -missing)), now=tick / 4)
        counts.append(governor.threads)
    return counts


def test_it_leaves_a_busy_neighbour_its_cores():
    assert set(run(ThreadGovernor(64), busy_cores=3, seconds=120)) == {61}
    assert run(ThreadGovernor(64), busy_cores=1, seconds=120) == [64] + [63] * 479


def test_cores_that_look_free_but_are_not_are_tried_ever_more_rarely():
    governor, tries = ThreadGovernor(2), 0
    for tick in range(480):
        tries += governor.threads == 2
        governor.observe(Cores(waiting=governor.threads - 1, idle=1), now=tick / 4)
    assert 5 < tries < 16


def test_it_takes_the_cores_back_once_they_are_free():
    governor = ThreadGovernor(64)
    run(governor, busy_cores=3, seconds=120)
    assert set(run(governor, busy_cores=0, seconds=20, start=120)) == {64}


def test_a_router_that_wakes_now_and_then_costs_no_thread():
    assert set(run(ThreadGovernor(64), busy_cores=0.3, seconds=10)) == {64}


def test_a_burst_that_is_over_in_a_quarter_of_a_second_costs_no_thread():
    governor = ThreadGovernor(2)
    for tick, waiting_cores in enumerate([0.5, 0, 0, 0.5, 0]):
        governor.observe(Cores(waiting_cores, idle=0), now=tick / 4)
        assert governor.threads == 2


def test_after_starting_over_it_has_all_threads_and_no_grudge():
    governor, fresh = ThreadGovernor(64), ThreadGovernor(64)
    run(governor, busy_cores=3, seconds=120)
    governor.start_over()
    assert run(governor, busy_cores=1, seconds=1) == run(fresh, busy_cores=1, seconds=1)
