"""Measures how many constrained answers are valid, and what the constraint costs."""

import asyncio
import itertools
import json
import time
from collections import Counter
from collections.abc import Awaitable, Iterable
from pathlib import Path

import jsonschema
import typer

from benchmarks import servers
from benchmarks.pairs import compare_in_pairs
from benchmarks.schemas import SCHEMAS
from warmlane.client import AsyncClient
from warmlane.v1 import inference_pb2 as api

_MAX_NEW_TOKENS = 128


class Rounds:
    """A round asks for one answer to each schema, from `callers` callers at once."""

    def __init__(self, client: AsyncClient, callers: int) -> None:
        self.outcomes = Counter[str]()
        self._client = client
        self._callers = asyncio.Semaphore(callers)
        self._lengths: dict[tuple[int, str], int] = {}

    async def constrained(self, seed: int) -> float:
        async def ask(subject: str) -> int:
            answer = await self._client.generate(
                messages=_question(subject),
                json_schema=SCHEMAS[subject],
                max_new_tokens=_MAX_NEW_TOKENS,
                seed=seed,
            )
            self.outcomes[_judge(answer, subject)] += 1
            self._lengths[seed, subject] = len(answer.tokens)
            return len(answer.tokens)

        return await self._tokens_per_second(map(ask, SCHEMAS))

    async def unconstrained(self, seed: int) -> float:
        """Uses the prompts and the answer lengths of that seed's constrained round."""

        async def ask(subject: str) -> int:
            answer = await self._client.generate(
                messages=_question(subject),
                max_new_tokens=self._lengths[seed, subject],
                ignore_eos=True,
                seed=seed,
            )
            return len(answer.tokens)

        return await self._tokens_per_second(map(ask, SCHEMAS))

    async def _tokens_per_second(self, requests: Iterable[Awaitable[int]]) -> float:
        async def in_turn(request: Awaitable[int]) -> int:
            async with self._callers:
                return await request

        start = time.perf_counter()
        return sum(await asyncio.gather(*map(in_turn, requests))) / (time.perf_counter() - start)


def _question(subject: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Make up {subject}, and write it as short JSON."}]


def _judge(answer: api.GenerateResponse, subject: str) -> str:
    if answer.finish.reason == api.FINISH_REASON_MAX_TOKENS:
        return "cut"
    try:
        formats = jsonschema.Draft202012Validator.FORMAT_CHECKER
        jsonschema.validate(json.loads(answer.text), SCHEMAS[subject], format_checker=formats)
    except (ValueError, jsonschema.ValidationError):
        print(f"invalid, for {subject}: {answer.text}")
        return "invalid"
    return "valid"


async def measure(model: Path, pairs: int, callers: int) -> None:
    async with (
        servers.warmlane(model) as server,
        AsyncClient(server.address, servers.key_of("a")) as client,
    ):
        rounds = Rounds(client, callers)
        for seed in range(pairs):  # Records the answers' lengths, and compiles each schema.
            await rounds.constrained(seed)
        rounds.outcomes.clear()
        free, held = itertools.count(), itertools.count()
        runs = {
            "unconstrained": lambda: rounds.unconstrained(next(free)),
            "constrained": lambda: rounds.constrained(next(held)),
        }
        await compare_in_pairs(runs, pairs, "tokens/s")
    counts = ", ".join(f"{rounds.outcomes[name]} {name}" for name in ("valid", "cut", "invalid"))
    print(f"{rounds.outcomes.total()} answers to {len(SCHEMAS)} schemas: {counts}")


def main(model: Path, pairs: int = 10, callers: int = 10) -> None:
    asyncio.run(measure(model, pairs, callers))


if __name__ == "__main__":
    typer.run(main)
