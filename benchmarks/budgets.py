"""Measures whether tenants' budgets hold, with real processes."""

import asyncio
import contextlib
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import servers
from warmlane_bench.loads import keep_open
from warmlane_bench.prose import Prose
from warmlane_bench.targets import RequestFailed

Load = tuple[int, int, int]  # Streams, words in, tokens out.

_SECONDS = 20
_USUAL = 8, 30, 48
_UNEQUAL = {"a": "threads = 1.5", "b": "threads = 0.5"}


async def shares(model: Path) -> None:
    await _measure("equal loads", model, _UNEQUAL, {"a": _USUAL, "b": _USUAL})
    await _measure("b opens 3x the streams", model, _UNEQUAL, {"a": _USUAL, "b": (24, 30, 48)})
    await _measure("b sends long prompts", model, _UNEQUAL, {"a": _USUAL, "b": (8, 900, 1)})
    await _measure("two engines", model, _UNEQUAL, {"a": _USUAL, "b": (24, 30, 48)}, engines=2)
    await _measure("b alone", model, _UNEQUAL, {"b": _USUAL})
    await _measure("b alone and capped", model, {"b": "max_threads = 0.5"}, {"b": _USUAL})


async def _measure(
    title: str, model: Path, tenants: Mapping[str, str], loads: Mapping[str, Load], engines: int = 1
) -> None:
    """Prints each tenant's billed threads, with its tokens and the engines' CPU time as checks."""
    prose = Prose()
    async with servers.warmlane(model, tenants, engines) as server:
        processes = [child for child in server.process.children() if "engine" in child.cmdline()]
        cpu_seconds = -sum(sum(process.cpu_times()[:2]) for process in processes)
        async with contextlib.AsyncExitStack() as scope:
            for tenant, load in loads.items():
                await scope.enter_async_context(keep_open(server.target, prose, tenant, *load))
            await asyncio.sleep(_SECONDS)
        await asyncio.sleep(1)
        cpu_seconds += sum(sum(process.cpu_times()[:2]) for process in processes)
        records = server.logged("request finished")
    print(f"{title}: engines used {cpu_seconds / _SECONDS:.2f} cores")
    for tenant in loads:
        own = [record for record in records if record.get("tenant") == tenant]
        threads = sum(record.get("thread_seconds", 0) for record in own) / _SECONDS
        generated = sum(record.get("generated_tokens", 0) for record in own)
        print(f"  {tenant}: {threads:.2f} threads, {generated:,} tokens generated")


async def streams(model: Path) -> None:
    for count in 1000, 10_000:
        await _offer(model, count)


async def _offer(model: Path, count: int) -> None:
    outcomes: Counter[str] = Counter()
    prose = Prose()
    async with servers.warmlane(model, {"a": ""}) as server:

        async def user() -> None:
            try:
                await server.target.ask(prose.question(2), tokens=2)
                outcomes["finished"] += 1
            except RequestFailed as error:
                outcomes[error.status] += 1

        router, most_bytes, start = server.child("router"), 0, time.monotonic()
        everyone = asyncio.gather(*(user() for _ in range(count)))
        while not everyone.done():
            most_bytes = max(most_bytes, router.memory_info().rss)
            await asyncio.sleep(0.05)
        await everyone
        print(f"{count:,} offered: {dict(outcomes)} in {time.monotonic() - start:.0f} s")
        print(f"  router: {most_bytes / 1e6:.0f} MB at most")
        records = server.logged("request finished")
    if refusals := [r["total_seconds"] for r in records if r["status"] == "RESOURCE_EXHAUSTED"]:
        print(f"  the slowest refusal took the router {1000 * max(refusals):.0f} ms")


async def failover(model: Path) -> None:
    prose = Prose()
    for engines in 1, 2:
        async with servers.warmlane(model, engines=engines) as server:
            asking = asyncio.gather(*(server.target.ask(prose.question(12), 96) for _ in range(16)))
            await asyncio.sleep(4)
            server.child("engine").kill()
            replies = await asking
        assert all(reply.generated_tokens == 96 for reply in replies)
        pauses = [max(b - a for a, b in itertools.pairwise(r.arrivals)) for r in replies]
        print(
            f"{engines} engine(s), one killed: 16 streams finished; their longest pauses were "
            f"{statistics.median(pauses):.1f} s in the median and {max(pauses):.1f} s at most"
        )


_PARTS = {"shares": shares, "streams": streams, "failover": failover}


def main(model: Path, parts: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    for name in parts or _PARTS:
        asyncio.run(_PARTS[name](model))


if __name__ == "__main__":
    typer.run(main)
