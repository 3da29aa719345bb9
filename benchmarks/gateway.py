"""Measures how much the gateway slows the `crowd` workload."""

import asyncio
from pathlib import Path

import typer

from benchmarks import servers
from benchmarks.pairs import compare_in_pairs
from warmlane_bench.openai_target import open_session
from warmlane_bench.targets import Target
from warmlane_bench.workloads import crowd

_UNCACHED = {"a": 'cache = "off"'}  # Every round sends the same prompts.


async def throughput(target: Target) -> float:
    (figure,) = await crowd(target)
    return figure.value


async def measure(model: Path, pairs: int) -> None:
    async with servers.warmlane(model, _UNCACHED, http=True) as server, open_session() as session:
        http = server.over_http(session)
        runs = {"gRPC": lambda: throughput(server.target), "HTTP": lambda: throughput(http)}
        await compare_in_pairs(runs, pairs, "tokens/s")


def main(model: Path, pairs: int = 12) -> None:
    asyncio.run(measure(model, pairs))


if __name__ == "__main__":
    typer.run(main)
