"""Compares reranking throughput with llama-server's best set-up, on the same GGUF and cores."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import embeddings, servers
from benchmarks.embeddings import Embed, Load, measure, peer_session
from warmlane.client import AsyncClient

QUERY = "Why did the old harbour lose its trade to the railway?"
SET_UPS = (*embeddings.SET_UPS, "-np 4 -fa off", "-np 1")
LOADS = {
    "alone": Load(users=1, requests=3, inputs=32, words=range(40, 121, 5)),
    "crowd": Load(users=8, requests=16, inputs=10, words=range(20, 81, 5)),
}


@contextlib.asynccontextmanager
async def ours(model: Path) -> AsyncIterator[Embed]:
    async with (
        servers.warmlane(model) as server,
        AsyncClient(server.address, servers.key_of("a")) as client,
    ):

        async def rerank(documents: list[str]) -> int:
            return len((await client.rerank(QUERY, documents)).results)

        yield rerank


@contextlib.asynccontextmanager
async def peer(binary: Path, model: Path, flags: str) -> AsyncIterator[Embed]:
    async with (
        servers.llama_server(binary, model, f"--reranking {flags}") as server,
        peer_session() as session,
    ):

        async def rerank(documents: list[str]) -> int:
            body = {"query": QUERY, "documents": documents}
            async with session.post(f"{server.url}/v1/rerank", json=body) as response:
                response.raise_for_status()
                return len((await response.json())["results"])

        yield rerank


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
