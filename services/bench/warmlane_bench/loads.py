"""Ways of sending requests. A failed request is noted in its reply, and the load goes on."""

import asyncio
import collections
import contextlib
import itertools
import random
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator

from warmlane_bench.prose import Prose
from warmlane_bench.targets import Reply, Request, RequestFailed, Target

_RETRY_SECONDS = 0.5


async def attempt(target: Target, request: Request, reply: Reply | None = None) -> Reply:
    reply = reply or Reply()
    try:
        await target.stream(request, reply)
    except RequestFailed as failure:
        reply.failure = failure
    return reply


async def closed_loop(
    target: Target, requests: Iterable[Request], users: int, think_seconds: float = 0
) -> list[Reply]:
    """Each user has one request open at most. Before each it pauses, `think_seconds` on average."""
    remaining, draws = collections.deque(requests), random.Random(0)

    async def user() -> list[Reply]:
        replies = []
        while remaining:
            # A user takes its request only after the pause, or the load would thin out at the end.
            if think_seconds:
                await asyncio.wait([all_sent], timeout=draws.expovariate(1 / think_seconds))
            if remaining:
                request = remaining.popleft()
                if not remaining:
                    all_sent.set_result(None)
                replies.append(await attempt(target, request))
        return replies

    all_sent = asyncio.get_running_loop().create_future()
    return list(itertools.chain(*await asyncio.gather(*(user() for _ in range(users)))))


def poisson_arrivals(per_second: float) -> Iterator[float]:
    """Arrival times in seconds from the start. They are the same in every run."""
    draws = random.Random(0)
    gaps = (draws.expovariate(per_second) for _ in itertools.count())
    return itertools.accumulate(gaps, initial=0.0)


async def open_loop(target: Target, requests: Iterable[Request], per_second: float) -> list[Reply]:
    """Requests arrive on schedule, whatever became of earlier ones."""
    start, tasks = time.perf_counter(), []
    async with asyncio.TaskGroup() as group:
        for request, offset in zip(requests, poisson_arrivals(per_second), strict=False):
            await asyncio.sleep(start + offset - time.perf_counter())
            # Timed from when it was due, so that a client that falls behind hides no wait.
            reply = Reply(sent=min(start + offset, time.perf_counter()))
            tasks.append(group.create_task(attempt(target, request, reply)))
    return [task.result() for task in tasks]


@contextlib.asynccontextmanager
async def keep_open(
    target: Target, prose: Prose, tenant: str, streams: int, words: int, tokens: int
) -> AsyncIterator[None]:
    """Each stream asks again as soon as it has its answer. Leaving the scope cancels them."""

    async def user() -> None:
        while True:
            if (await attempt(target, Request(prose.question(words), tokens, tenant))).failure:
                await asyncio.sleep(_RETRY_SECONDS)

    async with in_background(user() for _ in range(streams)):
        yield


@contextlib.asynccontextmanager
async def in_background(
    jobs: Iterable[Coroutine[None, None, object]],
) -> AsyncIterator[list[asyncio.Task[object]]]:
    """Leaving the scope cancels the jobs. Unlike a TaskGroup, it lets errors out unwrapped."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
