"""Measures what sharding costs where it cannot help: on one node, presented as two."""

import asyncio
import functools
import tempfile
from pathlib import Path

import typer

from benchmarks import servers
from benchmarks.pairs import compare_in_pairs
from warmlane_bench.targets import Trial, fresh_mark
from warmlane_bench.workloads import WORKLOADS

TWO_NODES = """
from warmlane_common import machine
cores = machine.read_topology().nodes[0]
half = max(1, len(cores) // 2)
machine.read_topology = lambda *_: machine.Topology(2 * half, (cores[:half], cores[-half:]))
"""


async def measure(model: Path, workloads: list[str], pairs: int, patches: Path) -> None:
    (patches / "sitecustomize.py").write_text(
        f"import sys\nif 'engine' in sys.orig_argv:\n    exec({TWO_NODES!r})\n"
    )
    settings = f'[models.default]\nsource = "{model}"\nsharded = true\n'
    async with (
        servers.warmlane(model) as whole,
        servers.warmlane(None, settings=settings, env={"PYTHONPATH": str(patches)}) as sharded,
    ):
        assert sharded.logged("engine loaded")[0]["shards"] == 2

        async def speed(server: servers.Server, workload: str) -> float:
            return (await WORKLOADS[workload](Trial(server.target, fresh_mark())))[0].value

        for workload in workloads:
            print(workload)
            sides = {"whole": whole, "two shards": sharded}
            runs = {name: functools.partial(speed, s, workload) for name, s in sides.items()}
            await compare_in_pairs(runs, pairs, "tokens/s")


def main(model: Path, pairs: int = 10, workload: list[str] | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        workloads = workload or ["single", "crowd", "read"]
        asyncio.run(measure(model.resolve(), workloads, pairs, Path(folder)))


if __name__ == "__main__":
    typer.run(main)
