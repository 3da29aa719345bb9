"""The cores and memory that this process really has, which in a container is not the host's."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def usable_cores(root: Path = ROOT, allowed: set[int] | None = None) -> int:
    """Physical cores within the affinity mask and the cgroup quota.

    ggml's threads spin at barriers, so one thread too many stalls them all.
    """
    if allowed is None and hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
    cores = len({_siblings(root, cpu) for cpu in allowed}) if allowed else _cores_without_sysfs()
    return max(1, int(min([cores, *_cpu_quotas(root)])))


def usable_memory_bytes(root: Path = ROOT) -> int:
    limits = [
        int(limit)
        for folder in _cgroup_folders(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        if (limit := _read(folder / name)).isdigit()
    ]
    return min([psutil.virtual_memory().total, *limits])


def default_memory_budget() -> int:
    """Leaves a quarter to the other services and to the operating system."""
    return usable_memory_bytes() * 3 // 4


def _siblings(root: Path, cpu: int) -> str:
    topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
    return _read(topology / "thread_siblings_list") or str(cpu)


def _cores_without_sysfs() -> int:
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
