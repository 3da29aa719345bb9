"""Real machines, as sysfs would show them. Each follows a published `lscpu` listing."""

from typing import NamedTuple


class Machine(NamedTuple):
    cpus: set
    files: dict


def fake_root(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def sysfs(nodes, siblings=()):
    system = "sys/devices/system"
    return {f"{system}/node/node{node}/cpulist": cpus for node, cpus in nodes.items()} | {
        f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list": cpus
        for cpu, cpus in enumerate(siblings)
    }


# 2 x AMD EPYC 7451: 48 cores with SMT, in 8 nodes. From util-linux's test data for lscpu.
EPYC = Machine(
    set(range(96)),
    sysfs(
        nodes={k: f"{6 * k}-{6 * k + 5},{6 * k + 48}-{6 * k + 53}" for k in range(8)},
        siblings=[f"{cpu % 48},{cpu % 48 + 48}" for cpu in range(96)],
    ),
)

# 2 x Intel Xeon Gold 6126: 24 cores with SMT, even CPUs in one node and odd ones in the other.
# From https://github.com/smxi/inxi/issues/144. lscpu lists no siblings: these are Linux's usual.
XEON = Machine(
    set(range(48)),
    sysfs(
        nodes={k: ",".join(map(str, range(k, 48, 2))) for k in range(2)},
        siblings=[f"{cpu % 24},{cpu % 24 + 24}" for cpu in range(48)],
    ),
)

# 2 x Huawei Kunpeng (Arm): 128 cores without SMT, in 4 nodes. From the Linux Test Project's
# mailing list.
KUNPENG = Machine(
    set(range(128)),
    sysfs(nodes={k: f"{32 * k}-{32 * k + 31}" for k in range(4)}, siblings=range(128)),
)
