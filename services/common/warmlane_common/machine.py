"""The cores and memory that this process really has, which in a container is not the host's."""

import contextlib
import os
import platform
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path("/")
_OPEN_FILES = 65_536

Core = frozenset[int]  # The logical CPUs of one physical core.


@dataclass(frozen=True)
class Topology:
    """The physical cores that we may use.

    ggml's threads spin at barriers, so one thread more than `cores` stalls them all.
    """

    cores: int
    # The cores of each NUMA node. Empty if we cannot tell which cores are ours: off Linux, and
    # under a CPU quota, which is a part of the time of cores that others use too.
    nodes: tuple[tuple[Core, ...], ...] = ()


def read_topology(root: Path = ROOT, allowed: set[int] | None = None) -> Topology:
    """Within the affinity mask, which `allowed` stands in for, and the cgroup quota."""
    if allowed is None and hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
    if not allowed:
        return Topology(_cores_without_affinity())
    cores = sorted({_core_of(root, cpu) & allowed for cpu in allowed}, key=min)
    if quotas := list(_cpu_quotas(root)):
        return Topology(max(1, int(min(len(cores), *quotas))))
    node_of = {
        cpu: path.parent.name
        for path in root.glob("sys/devices/system/node/node*/cpulist")
        for cpu in _read_cpus(path)
    }
    nodes: dict[str | None, list[Core]] = {}
    for core in cores:
        nodes.setdefault(node_of.get(min(core)), []).append(core)
    return Topology(len(cores), tuple(map(tuple, nodes.values())))


def usable_cores(root: Path = ROOT, allowed: set[int] | None = None) -> int:
    return read_topology(root, allowed).cores


def usable_memory_bytes(root: Path = ROOT) -> int:
    limits = [
        int(limit)
        for folder in _cgroup_folders(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        if (limit := _read(folder / name)).isdigit()
    ]
    return min([psutil.virtual_memory().total, *limits])


def cpu_description(root: Path = ROOT) -> str:
    """Differs between kinds of CPU. Off Linux, it differs between machines."""
    telling = r"^(?:model name|flags|CPU implementer|CPU part|Features)\s*:.*"
    lines = sorted(set(re.findall(telling, _read(root / "proc/cpuinfo"), re.MULTILINE)))
    return "\n".join(lines) or platform.node()


def default_memory_budget() -> int:
    """Leaves a quarter to the other services and to the operating system."""
    return usable_memory_bytes() * 3 // 4


def _core_of(root: Path, cpu: int) -> Core:
    topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
    return frozenset({cpu, *_read_cpus(topology / "thread_siblings_list")})


def _read_cpus(path: Path) -> Iterator[int]:
    """The kernel writes a list of CPUs as "0-5,48-53", and as "" for a node of memory alone."""
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", _read(path)):
        yield from range(int(first), int(last or first) + 1)


def _cores_without_affinity() -> int:
    if sys.platform == "darwin":  # Efficiency cores would hold the others back at every barrier.
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        if (count := subprocess.run(command, capture_output=True).stdout.strip()).isdigit():
            return int(count)
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _cpu_quotas(root: Path) -> Iterator[float]:
    for folder in _cgroup_folders(root, "cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors, under version 1 or 2. Any of them may hold the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / folder


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def allow_many_connections() -> None:
    """Each caller holds a file descriptor, and the usual soft limit is 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
