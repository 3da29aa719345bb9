"""Measures an idle engine's memory, a start, and a request to a model that is unloaded."""

import asyncio
import contextlib
from pathlib import Path

import psutil
import typer

from benchmarks import servers
from benchmarks.pairs import compare_in_pairs
from warmlane_bench.prose import Prose
from warmlane_bench.workloads import crowd

_IDLE_SECONDS = 45  # Free KV cells go back within two periods of 15 s.


def engines_of(server: servers.Warmlane) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return [child for child in server.process.children() if "engine" in child.cmdline()]
    return engines_of(server)  # One exited meanwhile.


def print_memory(server: servers.Warmlane, state: str) -> None:
    sizes = [engine.memory_full_info() for engine in engines_of(server)]
    resident_mb, shared_mb = max(s.rss for s in sizes) / 1e6, sum(s.pss for s in sizes) / 1e6
    print(
        f"{len(sizes)} engine(s), {state}: {resident_mb:.0f} MB resident each, "
        f"{shared_mb:.0f} MB proportional in all"
    )


async def memory(model: Path) -> None:
    async with servers.warmlane(model, engines=2) as server:
        await asyncio.sleep(_IDLE_SECONDS)
        print_memory(server, "idle")
    async with servers.warmlane(model, {"a": 'cache = "off"'}) as server:
        await asyncio.sleep(_IDLE_SECONDS)
        print_memory(server, "idle")
        await crowd(server.target)
        print_memory(server, "after crowd")
        await asyncio.sleep(_IDLE_SECONDS)
        print_memory(server, "idle again")


async def start(model: Path, llama_server: Path, pairs: int) -> None:
    async def milliseconds(start: contextlib.AbstractAsyncContextManager[servers.Server]) -> float:
        async with start as server:
            return 1000 * server.startup_seconds

    runs = {
        "llama-server": lambda: milliseconds(servers.llama_server(llama_server, model, "")),
        "warmlane": lambda: milliseconds(servers.warmlane(model)),
    }
    await compare_in_pairs(runs, pairs, "ms from start to serving")


async def first_token(model: Path, llama_server: Path, pairs: int) -> None:
    prose = Prose()
    system = prose.instructions(600)
    settings = f'[models.default]\nsource = "{model}"\nidle_unload = "3s"\n'

    async def milliseconds(server: servers.Server) -> float:
        return 1000 * (await server.target.ask(system + prose.question(12), 1)).first_token_seconds

    async def cold() -> float:
        async with servers.llama_server(llama_server, model, "") as peer:
            await peer.target.ask("Hello", 1)  # So that only its cache is cold.
            return await milliseconds(peer)

    async def unloaded() -> float:
        figure = await milliseconds(ours)
        await until_unloaded()
        return figure

    async def until_unloaded() -> None:
        while engines_of(ours):
            await asyncio.sleep(0.2)

    async with servers.warmlane(None, settings=settings) as ours:
        for _ in range(4):
            await milliseconds(ours)
        await until_unloaded()
        runs = {"llama-server, cold cache": cold, "warmlane, unloaded": unloaded}
        await compare_in_pairs(runs, pairs, "ms to the first token")


def main(model: Path, llama_server: Path, pairs: int = 7, with_memory: bool = True) -> None:
    asyncio.run(start(model, llama_server, pairs))
    asyncio.run(first_token(model.resolve(), llama_server, pairs))
    if with_memory:
        asyncio.run(memory(model))


if __name__ == "__main__":
    typer.run(main)
