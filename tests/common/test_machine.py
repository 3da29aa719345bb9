import pytest

from tests.topologies import EPYC, XEON, fake_root, sysfs
from warmlane_common.machine import Topology, read_topology, usable_cores, usable_memory_bytes

V2 = {"proc/self/cgroup": "0::/pods/one", "sys/fs/cgroup/pods/one/cpu.max": "max 100000"}
V1 = {
    "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        (V2, 64),
        (V2 | {"sys/fs/cgroup/pods/cpu.max": "250000 100000"}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 200000}, 2),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1}, 64),
    ],
)
def test_cores_follow_the_cgroup_quota(tmp_path, files, cores):
    assert usable_cores(fake_root(tmp_path, files), allowed=set(range(64))) == cores


def test_hyperthreads_of_one_core_count_once(tmp_path):
    files = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}"
        for cpu in range(8)
    }
    assert usable_cores(fake_root(tmp_path, files), allowed={0, 1, 2, 4, 5}) == 3


def test_a_node_of_memory_alone_is_no_place_for_an_engine(tmp_path):
    files = XEON.files | sysfs(nodes={2: "", 3: ""})
    topology = read_topology(fake_root(tmp_path, files), XEON.cpus)
    assert [len(cores) for cores in topology.nodes] == [12, 12]


def test_a_cpuset_hides_other_nodes_and_siblings(tmp_path):
    topology = read_topology(fake_root(tmp_path, EPYC.files), allowed={4, 5, 6, 52, 55})
    assert topology == Topology(4, nodes=(({4, 52}, {5}), ({6}, {55})))


def test_under_a_quota_no_core_is_ours(tmp_path):
    files = EPYC.files | V2 | {"sys/fs/cgroup/pods/cpu.max": "600000 100000"}
    assert read_topology(fake_root(tmp_path, files), EPYC.cpus) == Topology(6, nodes=())


def test_without_sysfs_every_cpu_is_a_core_of_one_node(tmp_path):
    assert read_topology(tmp_path, allowed={0, 1, 2}) == Topology(3, nodes=(({0}, {1}, {2}),))


def test_without_an_affinity_mask_cores_are_only_counted(tmp_path, monkeypatch):
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    topology = read_topology(tmp_path)
    assert topology.cores >= 1 and not topology.nodes


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"sys/fs/cgroup/pods/one/memory.max": "max", "sys/fs/cgroup/pods/memory.max": 2**28},
        V1 | {"sys/fs/cgroup/memory/memory.limit_in_bytes": 2**28},
    ],
)
def test_memory_follows_the_cgroup_limit(tmp_path, files):
    assert usable_memory_bytes(fake_root(tmp_path, files)) == 2**28
