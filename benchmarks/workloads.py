"""The named workloads. Each drives a server and returns one figure."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from benchmarks.prose import Prose
from benchmarks.targets import Messages, Target

WIDE = "-np 16 -c 32768"


@dataclass(frozen=True)
class Workload:
    run: Callable[[Target], Awaitable[float]]
    unit: str
    peer_setups: list[str]


async def single(target: Target) -> float:
    prose = Prose()
    return await _throughput(target, [prose.question(12) for _ in range(12)], users=1, tokens=48)


async def crowd(target: Target) -> float:
    prose = Prose()
    return await _throughput(target, [prose.question(30) for _ in range(32)], users=16, tokens=48)


async def neighbour(target: Target) -> float:
    prose = Prose()
    questions = [prose.question(12) for _ in range(5)]
    waits = []
    async with keep_open(target, prose, "a", streams=32, words=60, tokens=48):
        for question in questions:
            await asyncio.sleep(1)
            waits.append((await target.ask(question, 1, tenant="b")).first_token_seconds)
    return 1000 * statistics.mean(waits)


@contextlib.asynccontextmanager
async def keep_open(
    target: Target, prose: Prose, tenant: str, streams: int, words: int, tokens: int
) -> AsyncIterator[None]:
    """Each stream asks again as soon as it has its answer. Leaving the scope hangs up."""

    async def user() -> None:
        while True:
            await target.ask(prose.question(words), tokens, tenant)

    async with asyncio.TaskGroup() as group:
        users = [group.create_task(user()) for _ in range(streams)]
        yield
        for task in users:
            task.cancel()


async def _throughput(target: Target, chats: list[Messages], users: int, tokens: int) -> float:
    remaining = iter(chats)

    async def user() -> None:
        for messages in remaining:
            reply = await target.ask(messages, tokens)
            assert reply.generated_tokens == tokens

    start = time.perf_counter()
    await asyncio.gather(*(user() for _ in range(users)))
    return len(chats) * tokens / (time.perf_counter() - start)


WORKLOADS = {
    "single": Workload(single, "tokens/s", ["", "-fa off"]),
    "crowd": Workload(crowd, "tokens/s", ["", WIDE, f"{WIDE} -kvu", f"{WIDE} -fa off"]),
    "neighbour": Workload(neighbour, "ms", ["", WIDE, "-np 40 -b 64"]),
}
