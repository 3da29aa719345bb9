"""Measures what each warming mechanism gains, and what shadowing costs live requests."""

import asyncio
import functools
import json
import random
import statistics
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import servers
from warmlane_bench.prose import Prose
from warmlane_bench.targets import Reply

_TENANTS = "a", "b"
_PHASES = "start", "restart", "new prompt", "engine killed"
_PAIRS = 30


@dataclass(frozen=True)
class Setup:
    """Every set-up sends the model the same tokens. Only the warming mechanisms differ."""

    cache: str = "memory"
    prompt_in_config: bool = False
    shadows: bool = False

    def tenants(self, prompts: dict[str, str]) -> dict[str, str]:
        known = prompts if self.prompt_in_config else dict.fromkeys(prompts, "")
        return {
            name: f'cache = "{self.cache}"\nsystem_prompt = {json.dumps(prompt)}'
            for name, prompt in known.items()
        }


_SETUPS = {
    "nothing": Setup(cache="off"),
    "prefix cache": Setup(),
    "+ Jump-Start": Setup(cache="disk"),
    "+ warm-up": Setup(prompt_in_config=True),
    "+ shadowing": Setup(shadows=True),
    "all four": Setup("disk", prompt_in_config=True, shadows=True),
}


async def mechanisms(model: Path) -> None:
    print("mean request latency in ms (cached prompt tokens)")
    print(f"{'':14}" + "".join(f"{title:>16}" for title in ("whole trace", *_PHASES)))
    for name, setup in _SETUPS.items():
        phases = await _trace(model, setup)
        whole = [reply for phase in phases for reply in phase]
        print(f"{name:14}" + "".join(f"{_summary(r):>16}" for r in (whole, *phases)), flush=True)


async def _trace(model: Path, setup: Setup) -> list[list[Reply]]:
    prose = Prose()
    prompts = {name: prose.take(300) for name in _TENANTS}
    settings = _shadowing(setup.shadows)
    async with servers.warmlane(model, setup.tenants(prompts), 2, settings) as server:

        async def chat(tenant: str, questions: list[str]) -> list[Reply]:
            """Three people, one after the other, with two turns each."""
            replies: list[Reply] = []
            for index, question in enumerate(questions):
                if index % 2 == 0:
                    system = {"role": "system", "content": prompts[tenant]}
                    messages = [] if setup.prompt_in_config else [system]
                messages.append({"role": "user", "content": question})
                replies.append(await server.target.ask(messages, 16, tenant))
                messages.append({"role": "assistant", "content": replies[-1].text})
                await asyncio.sleep(0.7)
            return replies

        async def phase() -> list[Reply]:
            chats = [chat(name, [prose.take(15) for _ in range(6)]) for name in _TENANTS]
            return [reply for replies in await asyncio.gather(*chats) for reply in replies]

        phases = [await phase()]
        await server.restart()
        phases.append(await phase())
        prompts |= {name: prose.take(300) for name in _TENANTS}
        server.rewrite(setup.tenants(prompts))
        phases.append(await phase())
        server.child("engine").kill()
        await asyncio.sleep(0.1)
        return [*phases, await phase()]


def _summary(replies: list[Reply]) -> str:
    seconds = statistics.mean(reply.arrivals[-1] - reply.sent for reply in replies)
    cached = sum(r.cached_tokens or 0 for r in replies) / sum(r.prompt_tokens for r in replies)
    return f"{1000 * seconds:,.0f} ({cached:.0%})"


async def shadowing(model: Path, words: int) -> None:
    """Alternates blocks with and without shadowing. A pair's blocks have the same arrival times."""
    prose = Prose()
    system = {"role": "system", "content": prose.take(100)}
    pairs: list[dict[bool, list[float]]] = [{} for _ in range(_PAIRS)]
    async with servers.warmlane(model, engines=2) as server:

        async def ask(delay_seconds: float) -> float:
            messages = [system, *prose.question(words)]
            await asyncio.sleep(delay_seconds)
            return (await server.target.ask(messages, 4)).first_token_seconds

        await asyncio.gather(*(ask(0) for _ in range(16)))
        for number, pair in enumerate(pairs):
            for on in (False, True) if number % 2 else (True, False):
                server.rewrite(settings=_shadowing(on))
                await asyncio.sleep(1)
                times = random.Random(number)
                pair[on] = await asyncio.gather(*(ask(times.uniform(0, 10)) for _ in range(30)))
    print(f"first token in ms, shadowing off and on, over {_PAIRS} pairs of blocks")
    resamples = [random.Random(n).choices(pairs, k=_PAIRS) for n in range(1000)]
    for rank in 50, 90, 99:
        off, on_ms = (_percentile_ms(pairs, on, rank) for on in (False, True))
        ratios = [_percentile_ms(r, True, rank) / _percentile_ms(r, False, rank) for r in resamples]
        low, *_, high = statistics.quantiles(ratios, n=20)
        print(
            f"p{rank}: {off:.0f}, {on_ms:.0f}: {on_ms / off - 1:+.0%} "
            f"(90% of resampled runs: {low - 1:+.0%} to {high - 1:+.0%})"
        )


def _percentile_ms(pairs: list[dict[bool, list[float]]], on: bool, rank: int) -> float:
    seconds = [wait for pair in pairs for wait in pair[on]]
    return 1000 * statistics.quantiles(seconds, n=100, method="inclusive")[rank - 1]


def _shadowing(on: bool) -> str:
    return "" if on else "[warming]\nshadow_fraction = 0"


_PARTS: dict[str, Callable[[Path], Coroutine[None, None, None]]] = {
    "mechanisms": mechanisms,
    "shadowing": functools.partial(shadowing, words=12),
    "long-shadowing": functools.partial(shadowing, words=30),  # Too long for an engine to skip.
}


def main(model: Path, parts: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    for name in parts or _PARTS:
        asyncio.run(_PARTS[name](model))


if __name__ == "__main__":
    typer.run(main)
