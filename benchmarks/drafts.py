"""Measures one user's speed with a draft model, against none and against llama-server's best."""

import asyncio
import contextlib
import functools
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import servers
from benchmarks.pairs import compare_in_pairs
from warmlane_bench.figures import throughput
from warmlane_bench.loads import closed_loop
from warmlane_bench.targets import Request, Target, Trial, fresh_mark
from warmlane_bench.workloads import single

_ANSWER_TOKENS = 96
_QUESTIONS = {
    "chat": [
        "Why do leaves change colour in autumn?",
        "I have a job interview tomorrow. How should I prepare?",
    ],
    "code": [
        "Write a Python function that merges two sorted lists.",
        "Write a JavaScript class for a stack, with push, pop and peek.",
    ],
}


async def speed(target: Target, load: str) -> float:
    target = Trial(target, fresh_mark())
    if load == "single":
        return (await single(target))[0].value
    chats = ([{"role": "user", "content": question}] for question in _QUESTIONS[load])
    return throughput(await closed_loop(target, [Request(c, _ANSWER_TOKENS) for c in chats], 1))


async def best_setup(llama_server: Path, model: Path, draft: Path) -> str:
    drafting = f"-md {draft} --spec-type draft-simple"
    setups = ["", "--no-repack", drafting, f"{drafting} --spec-draft-n-max 8 --draft-p-min 0.6"]
    speeds = {}
    for flags in setups:
        async with servers.llama_server(llama_server, model, flags) as peer:
            speeds[flags] = await speed(peer.target, "single")
        print(f"llama-server {flags}: {speeds[flags]:.1f} tokens/s")
    return max(speeds, key=speeds.__getitem__)


async def measure(model: Path, draft: Path, pairs: int, llama_server: Path | None) -> None:
    settings = f'[models.default]\nsource = "{model}"\ndraft = "{draft}"\n'
    async with contextlib.AsyncExitStack() as scope:
        plain = await scope.enter_async_context(servers.warmlane(model))
        drafted = await scope.enter_async_context(servers.warmlane(None, settings=settings))

        async def compare(load: str, name: str, other: servers.Server) -> None:
            print(load)
            sides = {name: other, "with the draft": drafted}
            runs = {n: functools.partial(speed, s.target, load) for n, s in sides.items()}
            await compare_in_pairs(runs, pairs, "tokens/s")

        for load in _QUESTIONS:
            await compare(load, "without", plain)
        if llama_server:
            flags = await best_setup(llama_server, model, draft)
            peer = await scope.enter_async_context(servers.llama_server(llama_server, model, flags))
            await compare("single", f"llama-server {flags}", peer)


def main(
    model: Path,
    draft: Path,
    llama_server: Annotated[Path | None, typer.Argument()] = None,
    pairs: int = 5,
) -> None:
    asyncio.run(measure(model.resolve(), draft.resolve(), pairs, llama_server))


if __name__ == "__main__":
    typer.run(main)
