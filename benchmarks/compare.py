"""Runs workloads on warmlane and on llama-server in alternating rounds, and compares medians."""

import asyncio
import statistics
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import servers
from benchmarks.workloads import WORKLOADS, Workload


def main(
    llama_server: Path,
    model: Path,
    workloads: Annotated[list[str] | None, typer.Argument()] = None,
    rounds: int = 5,
) -> None:
    for name in workloads or WORKLOADS:
        print(f"\n{name} ({WORKLOADS[name].unit})", flush=True)
        asyncio.run(_compare(WORKLOADS[name], llama_server, model, rounds))


async def _compare(workload: Workload, binary: Path, model: Path, rounds: int) -> None:
    ours: list[float] = []
    theirs: dict[str, list[float]] = {flags: [] for flags in workload.peer_setups}
    resident_bytes = {"router": 0, "engine": 0}
    for _ in range(rounds):
        async with servers.warmlane(model) as server:
            ours.append(await workload.run(server.target))
            for name, most in resident_bytes.items():
                resident_bytes[name] = max(most, server.child(name).memory_info().rss)
        for flags, figures in theirs.items():
            async with servers.llama_server(binary, model, flags) as server:
                figures.append(await workload.run(server.target))

    print(f"  {_spread(ours)}  warmlane")
    for flags, figures in theirs.items():
        print(f"  {_spread(figures)}  llama-server {flags}")
    ratios = [statistics.median(ours) / statistics.median(figures) for figures in theirs.values()]
    ratio = 1 / max(ratios) if workload.unit == "ms" else min(ratios)
    print(f"  {ratio:.2f}x as good as the best set-up")
    print("  resident:", ", ".join(f"{n} {b / 1e6:.0f} MB" for n, b in resident_bytes.items()))


def _spread(figures: list[float]) -> str:
    return f"{statistics.median(figures):7.1f} ({min(figures):.1f} to {max(figures):.1f})"


if __name__ == "__main__":
    typer.run(main)
