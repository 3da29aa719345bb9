"""Compares embedding throughput with llama-server's best set-up, on the same GGUF and cores."""

import asyncio
import base64
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import aiohttp
import typer

from benchmarks import servers
from benchmarks.pairs import compare_in_pairs
from warmlane.client import AsyncClient
from warmlane_bench.prose import Prose

Embed = Callable[[list[str]], Awaitable[int]]
"""Returns how many vectors or scores it got."""
Serving = contextlib.AbstractAsyncContextManager[Embed]

SET_UPS = (
    "-np 4",
    "-np 16 -kvu",
    "-np 16 -kvu -fa off",
    "-np 32 -kvu -c 8192 -b 2048 -ub 2048",
    "-np 16 -kvu -b 256 -ub 256",
)


@dataclass(frozen=True)
class Load:
    users: int
    requests: int
    inputs: int  # In each request.
    words: range  # An input has each of these lengths in turn.


LOADS = {
    "queries": Load(users=32, requests=384, inputs=1, words=range(6, 17)),
    "passages": Load(users=3, requests=3, inputs=32, words=range(40, 121, 5)),
}


async def throughput(embed: Embed, load: Load) -> float:
    """Inputs per second. Each user sends its next request when it has the last one's vectors."""
    prose, lengths = Prose(), load.words
    texts = [prose.take(lengths[n * 7 % len(lengths)]) for n in range(load.requests * load.inputs)]
    requests = (texts[at : at + load.inputs] for at in range(0, len(texts), load.inputs))

    async def user() -> int:
        return sum([await embed(inputs) for inputs in requests])

    start = time.perf_counter()
    vectors = sum(await asyncio.gather(*(user() for _ in range(load.users))))
    assert vectors == len(texts)
    return vectors / (time.perf_counter() - start)


@contextlib.asynccontextmanager
async def ours(model: Path) -> AsyncIterator[Embed]:
    async with (
        servers.warmlane(model) as server,
        AsyncClient(server.address, servers.key_of("a")) as client,
    ):

        async def embed(inputs: list[str]) -> int:
            return len((await client.embed(inputs)).embeddings)

        yield embed


def peer_session() -> aiohttp.ClientSession:
    """llama-server closes an idle connection after 5 s, which could fail a request."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=2))


@contextlib.asynccontextmanager
async def peer(binary: Path, model: Path, flags: str) -> AsyncIterator[Embed]:
    async with (
        servers.llama_server(binary, model, f"--embeddings {flags}") as server,
        peer_session() as session,
    ):

        async def embed(inputs: list[str]) -> int:
            body = {"input": inputs, "encoding_format": "base64"}  # Cheaper than JSON's floats.
            async with session.post(f"{server.url}/v1/embeddings", json=body) as response:
                response.raise_for_status()
                rows = (await response.json())["data"]
            return len([base64.b64decode(row["embedding"]) for row in rows])

        yield embed


async def measure(
    warmlane: Serving, set_ups: Mapping[str, Serving], loads: Mapping[str, Load], pairs: int
) -> None:
    async with contextlib.AsyncExitStack() as scope:
        own = await scope.enter_async_context(warmlane)
        peers = {f: await scope.enter_async_context(each) for f, each in set_ups.items()}
        for embed in own, *peers.values():
            await throughput(embed, Load(users=32, requests=32, inputs=1, words=range(20, 21)))
        for name, load in loads.items():
            print(f"\n{name}")
            best = await _best(peers, load)
            runs = {f"llama-server {best}": peers[best], "warmlane": own}
            timed = {label: partial(throughput, e, load) for label, e in runs.items()}
            await compare_in_pairs(timed, pairs, "inputs/s")


async def _best(peers: dict[str, Embed], load: Load) -> str:
    figures: dict[str, list[float]] = {flags: [] for flags in peers}
    for flags in [*peers, *reversed(peers)]:
        figures[flags].append(await throughput(peers[flags], load))
    for flags, values in figures.items():
        print(f"  tried llama-server {flags}: {statistics.mean(values):.1f} inputs/s")
    return max(figures, key=lambda flags: statistics.mean(figures[flags]))


def main(
    model: Path,
    binary: Annotated[Path, typer.Argument(help="llama-server.")],
    load: Annotated[list[str] | None, typer.Option(help=" or ".join(LOADS))] = None,
    setup: Annotated[list[str] | None, typer.Option(help="Flags for llama-server.")] = None,
    pairs: int = 7,
) -> None:
    peers = {flags: peer(binary, model, flags) for flags in setup or SET_UPS}
    asyncio.run(measure(ours(model), peers, {name: LOADS[name] for name in load or LOADS}, pairs))


if __name__ == "__main__":
    typer.run(main)
