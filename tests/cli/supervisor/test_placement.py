import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.topologies import EPYC, KUNPENG, XEON, fake_root
from warmlane_cli.commands.check import describe
from warmlane_cli.supervisor.memory import divide_memory
from warmlane_cli.supervisor.placement import Placement, Wish, place
from warmlane_cli.supervisor.rollout import wanted_engines
from warmlane_common.config.schema import Config
from warmlane_common.machine import Topology, read_topology


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    return {
        name: read_topology(fake_root(tmp_path_factory.mktemp(name), machine.files), machine.cpus)
        for name, machine in {"epyc": EPYC, "xeon": XEON, "kunpeng": KUNPENG}.items()
    }


def seats_for(topology, engines):
    return place(topology, [None] * engines)


def cpus(*spans):
    return {cpu for first, last in spans for cpu in range(first, last + 1)}


def test_a_model_has_its_own_count_or_the_flags_or_an_engine_per_node(machines):
    config = Config(models={"a": {"source": "x/a", "engines": 3}, "b": {"source": "x/b"}})

    def counts(topology, flag):
        return list(wanted_engines(config, topology, flag).values())

    assert counts(machines["epyc"], 2) == [3, 2]
    assert [counts(topology, None)[1] for topology in machines.values()] == [8, 2, 4]
    assert counts(Topology(cores=6), None) == [3, 1]


def test_an_engine_per_node_gets_the_node_with_a_thread_for_each_physical_core(machines):
    assert [
        (placement.threads, placement.cpus) for placement in seats_for(machines["epyc"], 8)
    ] == [(6, cpus((6 * k, 6 * k + 5), (6 * k + 48, 6 * k + 53))) for k in range(8)]
    assert [
        (placement.threads, placement.cpus) for placement in seats_for(machines["xeon"], 2)
    ] == [
        (12, set(range(0, 48, 2))),
        (12, set(range(1, 48, 2))),
    ]
    assert [
        (placement.threads, placement.cpus) for placement in seats_for(machines["kunpeng"], 4)
    ] == [(32, cpus((32 * k, 32 * k + 31))) for k in range(4)]


def test_fewer_engines_than_nodes_get_whole_nodes(machines):
    sockets = [placement.cpus for placement in seats_for(machines["epyc"], 2)]
    assert sockets == [cpus((0, 23), (48, 71)), cpus((24, 47), (72, 95))]
    assert [placement.threads for placement in seats_for(machines["kunpeng"], 3)] == [32, 32, 64]


def test_more_engines_than_nodes_take_turns_and_never_straddle_one(machines):
    placements = seats_for(machines["xeon"], 3)
    assert [(placement.threads, *placement.nodes) for placement in placements] == [
        (6, 0),
        (12, 1),
        (6, 0),
    ]
    assert placements[0].cpus == {0, 2, 4, 6, 8, 10, 24, 26, 28, 30, 32, 34}


def test_a_single_engine_is_not_pinned(machines):
    assert seats_for(machines["epyc"], 1) == [Placement(threads=48)]


def test_a_quota_is_divided_without_pinning():
    assert seats_for(Topology(cores=5), 2) == [Placement(threads=2), Placement(threads=3)]


def test_engines_beyond_the_cores_share_with_one_thread_each(machines):
    assert seats_for(machines["xeon"], 25) == [Placement(threads=1)] * 25


def test_engines_stay_with_their_memory_when_another_leaves(machines):
    _, *homes = seats_for(machines["kunpeng"], 5)
    placements = place(machines["kunpeng"], homes)
    assert [(placement.threads, *placement.nodes) for placement in placements] == [
        (32, 1),
        (32, 2),
        (32, 3),
        (32, 0),
    ]


@given(sizes=st.lists(st.integers(1, 9), min_size=1, max_size=6), data=st.data())
def test_every_core_goes_whole_to_exactly_one_engine(sizes, data):
    nodes = tuple(
        tuple(frozenset({10 * node + core, 100 + 10 * node + core}) for core in range(size))
        for node, size in enumerate([*sizes, 1])
    )
    cores = [core for node in nodes for core in node]
    topology, counts = Topology(len(cores), nodes), st.integers(2, len(cores))
    earlier = data.draw(st.permutations(seats_for(topology, data.draw(counts))))
    placements = place(topology, [*earlier, *[None] * len(cores)][: data.draw(counts)])
    for core in cores:
        assert [core <= placement.cpus for placement in placements if core & placement.cpus] == [
            True
        ]
    assert all(0 < 2 * placement.threads == len(placement.cpus) for placement in placements)
    assert len(placements) < len(nodes) or all(
        len(placement.nodes) == 1 for placement in placements
    )


def test_memory_goes_to_weights_first_and_then_in_equal_parts():
    assert divide_memory(100, [10, 10, 50]) == [20, 20, 60]


def test_memory_that_an_embedding_engine_cannot_use_goes_to_the_others():
    assert divide_memory(100, [10, 10, 20], [14, None, None]) == [14, 38, 48]
    assert divide_memory(100, [10, 70], [40, None]) == [20, 80]


def test_check_prints_the_division(machines, model_path, monkeypatch):
    monkeypatch.setattr("warmlane_common.machine.read_topology", lambda: machines["epyc"])
    config = Config(memory_budget="2GiB", models={"chat": {"source": str(model_path)}})
    lines = [" ".join(line.split()) for line in describe(config, engines=2)]
    assert "engine 1 24 threads on CPUs 0-23,48-71" in lines
    assert "engine 2 24 threads on CPUs 24-47,72-95" in lines
    (memory,) = [line for line in lines if line.startswith("memory of each engine")]
    assert 1024 - 6 <= int(memory.split()[4]) <= 1024  # KV cells come in blocks of under 6 MiB.


def test_an_engine_gets_the_threads_that_it_wishes_and_the_others_share_the_rest(machines):
    small, rest, other = place(machines["xeon"], [None] * 3, [Wish(4), Wish(), Wish()])
    assert (small.threads, len(small.nodes), rest.threads + other.threads) == (4, 1, 20)
    assert not (small.cpus & rest.cpus or small.cpus & other.cpus or rest.cpus & other.cpus)
    assert place(machines["xeon"], [None], [Wish(4)]) == [Placement(4)]
    assert [p.threads for p in place(Topology(8), [None] * 2, [Wish(2), Wish()])] == [2, 6]


def test_a_sharded_engine_gets_equally_many_cores_of_each_node(machines):
    sharded, other = place(machines["xeon"], [None] * 2, [Wish(sharded=True), Wish()])
    assert [sum(cpu % 2 == node for cpu in sharded.cpus) for node in (0, 1)] == [12, 12]
    assert (other.threads, other.cpus & sharded.cpus) == (12, set())


@given(wishes=st.lists(st.builds(Wish, st.none() | st.integers(1, 60), st.booleans()), max_size=60))
def test_no_wishes_give_a_core_away_twice_or_leave_an_engine_none(machines, wishes):
    placements = place(machines["epyc"], [None] * len(wishes), wishes)
    assert all(1 <= p.threads <= (w.threads or 48) for p, w in zip(placements, wishes, strict=True))
    assert sum(p.threads for p in placements) <= max(48, len(wishes))
    cpus = [cpu for placement in placements for cpu in placement.cpus]
    assert len(cpus) == len(set(cpus))
