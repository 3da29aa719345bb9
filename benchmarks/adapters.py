"""Measures what adapters add to an engine's memory, and what four of them cost `crowd`."""

import asyncio
import itertools
import tempfile
from pathlib import Path

import typer
from gguf import GGUFReader

from benchmarks import servers
from benchmarks.pairs import compare_in_pairs
from benchmarks.random_adapters import random_pairs, write_gguf
from warmlane.client import AsyncClient
from warmlane_bench.prose import Prose
from warmlane_bench.targets import GrpcTarget, Reply, Request, Target
from warmlane_bench.workloads import crowd

_NAMES = [f"adapter-{number}" for number in range(20)]
_TENANTS = {"a": 'cache = "off"'}  # Every round sends the same prompts.


class InTurn(Target):
    """Sends each request to the next of some models."""

    def __init__(self, client: AsyncClient, models: list[str]) -> None:
        self._targets = itertools.cycle(GrpcTarget({"a": client}, model) for model in models)

    async def stream(self, request: Request, reply: Reply) -> None:
        await next(self._targets).stream(request, reply)


def write_adapters(model: Path, folder: Path, rank: int) -> list[Path]:
    """Each adapts every matrix of every layer."""
    reader = GGUFReader(model)
    matrices = (t for t in reader.tensors if t.name.startswith("blk.") and len(t.shape) == 2)
    shapes = {t.name: (int(t.shape[1]), int(t.shape[0])) for t in matrices}
    architecture = reader.fields["general.architecture"].contents()
    return [
        write_gguf(folder / f"{name}.gguf", architecture, random_pairs(shapes, seed, rank))
        for seed, name in enumerate(_NAMES)
    ]


async def bytes_after(server: servers.Warmlane, target: Target) -> int:
    for _ in _NAMES:
        await target.ask(Prose().question(12), 4)
    await asyncio.sleep(11)  # For freed memory to be returned.
    return server.resident_bytes()["engine"]


async def measure(model: Path, files: list[Path], pairs: int) -> None:
    async with servers.warmlane(model, _TENANTS) as server:
        base_bytes = await bytes_after(server, server.target)
    tables = "".join(f'[models.{f.stem}]\nbase = "default"\nadapter = "{f}"\n' for f in files)
    settings = f'[models.default]\nsource = "{model}"\n{tables}'
    async with (
        servers.warmlane(None, _TENANTS, settings=settings) as server,
        AsyncClient(server.address, servers.key_of("a")) as client,
    ):
        added_bytes = await bytes_after(server, InTurn(client, _NAMES)) - base_bytes
        own_bytes = sum(file.stat().st_size for file in files)
        print(f"{len(files)} adapters of {own_bytes / 1e6:.0f} MB add {added_bytes / 1e6:.0f} MB")

        async def throughput(models: list[str]) -> float:
            (figure,) = await crowd(InTurn(client, models))
            return figure.value

        runs = {
            "the base": lambda: throughput(["default"]),
            "four adapters": lambda: throughput(_NAMES[:4]),
        }
        await compare_in_pairs(runs, pairs, "tokens/s")


def main(model: Path, pairs: int = 10, rank: int = 16) -> None:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(model.resolve(), write_adapters(model, Path(folder), rank), pairs))


if __name__ == "__main__":
    typer.run(main)
