import pytest

from warmlane_common.machine import usable_cores, usable_memory_bytes


def fake_root(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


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


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"sys/fs/cgroup/pods/one/memory.max": "max", "sys/fs/cgroup/pods/memory.max": 2**28},
        V1 | {"sys/fs/cgroup/memory/memory.limit_in_bytes": 2**28},
    ],
)
def test_memory_follows_the_cgroup_limit(tmp_path, files):
    assert usable_memory_bytes(fake_root(tmp_path, files)) == 2**28
