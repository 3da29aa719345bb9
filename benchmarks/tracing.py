"""Measures how much tracing every request slows the `crowd` workload."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import servers
from benchmarks.pairs import compare_in_pairs
from warmlane_bench.workloads import crowd

_UNCACHED = {"a": 'cache = "off"'}  # Every round sends the same prompts.


async def measure(model: Path, collector: str, pairs: int) -> None:
    # Export spans promptly, so that one stack does not export during the other stack's round.
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector, "OTEL_BSP_SCHEDULE_DELAY": "500"}
    async with (
        servers.warmlane(model, _UNCACHED) as plain,
        servers.warmlane(model, _UNCACHED, env=env) as traced,
    ):

        async def throughput(server: servers.Warmlane) -> float:
            (figure,) = await crowd(server.target)
            return figure.value

        runs = {"untraced": lambda: throughput(plain), "traced": lambda: throughput(traced)}
        await compare_in_pairs(runs, pairs, "tokens/s")


def main(
    model: Path,
    collector: Annotated[str, typer.Argument(help="The URL of an OTLP/gRPC receiver.")],
    pairs: int = 15,
) -> None:
    asyncio.run(measure(model, collector, pairs))


if __name__ == "__main__":
    typer.run(main)
