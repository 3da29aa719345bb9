"""Measures what the dearest legal requests cost a quiet tenant, and whether they are billed."""

import asyncio
import contextlib
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated

import aiohttp
import grpc
import typer

from benchmarks import heavy_requests, loop_probe, servers
from warmlane.client import AsyncClient
from warmlane_bench.prose import Prose
from warmlane_common.machine import usable_cores

_MODELS = """[models.chat]
source = "{}"
max_input_length = 2048
max_batch_total_tokens = 8192
[models.vectors]
source = "sentence-transformers/all-MiniLM-L6-v2"
[models.ranker]
source = "cross-encoder/ms-marco-MiniLM-L6-v2"
"""
_TENANTS = {"quiet": "", "heavy": ""}
_QUIET_PAUSE_SECONDS = 0.05
_DEAR = {"temperature": 100, "top_p": 0.999, "typical_p": 0.999}


async def requests(model: Path, seeds: int) -> None:
    """Sends each heavy request alone, while the quiet tenant repeats a cached 9 KB prompt."""
    with tempfile.TemporaryDirectory() as folder:
        notes = Path(folder, "notes")
        Path(folder, "sitecustomize.py").write_text(
            f"import {loop_probe.__name__} as p; p.install()"
        )
        env = {loop_probe.VARIABLE: str(notes), "PYTHONPATH": f"{folder}:{Path.cwd()}"}
        settings = _MODELS.format(model)
        async with servers.warmlane(
            None, _TENANTS, settings=settings, env=env, http=True
        ) as server:
            await _send_all(server, seeds, notes)


async def _send_all(server: servers.Warmlane, seeds: int, notes: Path) -> None:
    prompt, outcomes = Prose().take(1400)[:9000], Counter[str]()
    worst: defaultdict[str, list[tuple[float, str]]] = defaultdict(list)
    url = f"http://{server.logged('gateway listening')[-1]['address']}"
    async with (
        grpc.aio.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as rpc,
        aiohttp.ClientSession(url) as http,
        AsyncClient(server.address, servers.key_of("quiet")) as quiet,
    ):

        async def first_token_seconds() -> float:
            await asyncio.sleep(_QUIET_PAUSE_SECONDS)
            start = time.monotonic()
            await quiet.generate(prompt=prompt, max_new_tokens=1)
            return time.monotonic() - start

        usual = statistics.median([await first_token_seconds() for _ in range(21)])
        print(f"the quiet tenant's first token, alone: {1000 * usual:.0f} ms")
        before = _resident_bytes(server)
        for draws in map(random.Random, range(seeds)):
            for heavy in [*heavy_requests.over_grpc(draws), *heavy_requests.over_http(draws)]:
                name, start = f"{heavy.target}, {heavy.name}", time.monotonic()
                sending = asyncio.create_task(heavy.send(servers.key_of("heavy"), rpc, http))
                added = []
                while not sending.done():
                    added.append(await first_token_seconds() - usual)
                outcomes[await sending] += 1
                longest = _longest_since(start, notes)
                step_seconds = longest.pop("engine step", 0)
                longest["added to a first token"] = max(added)
                longest["added beyond the longest step"] = max(added) - step_seconds
                for title, seconds in longest.items():
                    worst[title].append((seconds, name))
    print(f"{outcomes.total()} requests: {dict(outcomes)}")
    for title, cases in sorted(worst.items()):
        by_name = {name: seconds for seconds, name in sorted(cases)}
        print(f"{title}, worst:")
        for name in sorted(by_name, key=lambda name: -by_name[name])[:3]:
            print(f"  {1000 * by_name[name]:5.0f} ms  {name}")
    await asyncio.sleep(11)  # Freed memory is returned every 10 seconds.
    for name, size_bytes in _resident_bytes(server).items():
        print(f"{name}: {before[name] / 1e6:.0f} MB before, {size_bytes / 1e6:.0f} MB after")


def _longest_since(start: float, notes: Path) -> dict[str, float]:
    longest: dict[str, float] = {}
    for at, service, kind, seconds in map(str.split, notes.read_text().splitlines()):
        if float(at) > start:
            longest[f"{service} {kind}"] = max(float(seconds), longest.get(f"{service} {kind}", 0))
    notes.write_text("")
    return longest


def _resident_bytes(server: servers.Warmlane) -> dict[str, int]:
    names = "router", "gateway", "--name=chat", "--name=vectors"
    return {
        name.replace("--name=", "engine "): server.child(name).memory_info().rss for name in names
    }


async def billing(model: Path, seeds: int) -> None:
    """Compares what is billed with the engine's CPU time, and with the time of its steps."""
    for title, sampling in ("greedy", {"temperature": 0.0}), ("dear sampling", _DEAR):
        async with servers.warmlane(model, _TENANTS) as server:
            pause = await _beside_24_streams(server, sampling)
            await server.stop()
            steps = usable_cores() * server.logged("engine stopped")[0]["step_seconds"]
            print(f"24 streams, {title}: {_billed(server) / steps:.0%} of the steps' time billed")
            print(f"  a neighbour's token took {1000 * pause:.1f} ms")
    async with (
        servers.warmlane(model, _TENANTS) as server,
        grpc.aio.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as rpc,
    ):
        mix = [h for seed in range(seeds) for h in heavy_requests.over_grpc(random.Random(seed))]
        for title in "Tokenize", "Generate":
            engine, billed = server.child("engine"), _billed(server)
            cpu_seconds = sum(engine.cpu_times()[:4])
            key = servers.key_of("heavy")
            await asyncio.gather(*(h.send(key, rpc) for h in mix if h.target == title))
            part = (_billed(server) - billed) / (sum(engine.cpu_times()[:4]) - cpu_seconds)
            print(f"every heavy {title} at once: billed {part:.0%} of the engine's CPU time")


async def _beside_24_streams(server: servers.Warmlane, sampling: dict[str, float]) -> float:
    """Returns the neighbour's mean time for a token."""
    async with contextlib.AsyncExitStack() as scope:
        clients = [AsyncClient(server.address, servers.key_of(name)) for name in _TENANTS]
        quiet, heavy = [await scope.enter_async_context(client) for client in clients]
        fields = {"max_new_tokens": 1000, "ignore_eos": True}
        streams = [heavy.generate(prompt=f"{n}:", **fields, **sampling) for n in range(24)]  # type: ignore[arg-type]
        crowd = asyncio.gather(*streams)
        await asyncio.sleep(2)
        answer = await quiet.generate(prompt="A story:", **fields | {"max_new_tokens": 400}, seed=1)  # type: ignore[arg-type]
        crowd.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await crowd
    timings = answer.finish.timings
    return (timings.total.ToNanoseconds() - timings.first_token.ToNanoseconds()) / 1e9 / 399


def _billed(server: servers.Warmlane) -> float:
    return float(sum(line.get("thread_seconds", 0) for line in server.logged("request finished")))


_PARTS = {"requests": requests, "billing": billing}


def main(
    model: Path, parts: Annotated[list[str] | None, typer.Argument()] = None, seeds: int = 3
) -> None:
    for name in parts or _PARTS:
        asyncio.run(_PARTS[name](model, seeds))


if __name__ == "__main__":
    typer.run(main)
