"""Runs what the operator asked for, as a series of trials."""

import asyncio
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from rich.progress import Progress

from warmlane_bench import sizing
from warmlane_bench.figures import Figure, Summary, next_users, summarize
from warmlane_bench.loads import closed_loop, open_loop
from warmlane_bench.prompt_file import cycled
from warmlane_bench.prose import Prose
from warmlane_bench.targets import Request, RequestFailed, Target, Trial, Unreachable, fresh_mark
from warmlane_bench.workloads import CHAT_TURNS, WORKLOADS, chat
from warmlane_common.errors import UserError

NAMES = ["sweep", "chat", *WORKLOADS]
_LEAST_REQUESTS = 10
_REQUESTS_PER_USER = 3
_POISSON_SECONDS = 30


@dataclass(frozen=True)
class Load:
    workload: str
    users: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        level = self.users or (f"{self.rate:g}/s" if self.rate else "")
        return f"{self.workload} {level}".strip()


@dataclass(frozen=True)
class Options:
    """With neither `users` nor `rates`, `sweep` and `chat` search for the most users."""

    workloads: Sequence[str]
    users: Sequence[int]
    rates: Sequence[float]
    requests: int | None
    prompts: Sequence[Request]
    prompt_words: int
    tokens: int
    slo: float
    think_seconds: float = 0
    target: sizing.Target | None = None

    def request_count(self, load: Load) -> int:
        """Returns 0 for a workload that decides its own number of requests."""
        if load.rate:
            return self.requests or max(math.ceil(load.rate * _POISSON_SECONDS), _LEAST_REQUESTS)
        if load.workload == "sweep" and load.users:
            usual = max(load.users * _REQUESTS_PER_USER, _LEAST_REQUESTS)
            return max(self.requests or usual, load.users)
        return (load.users or 0) * CHAT_TURNS

    def sweep_requests(self, count: int) -> list[Request]:
        prose = Prose()
        written = (Request(prose.question(self.prompt_words), self.tokens) for _ in range(count))
        return list(itertools.islice(cycled(self.prompts) if self.prompts else written, count))


@dataclass(frozen=True)
class Result:
    load: Load
    summary: Summary
    figures: Sequence[Figure] = ()


@dataclass
class Runner:
    """`results` holds every finished trial, also after an error or an interruption."""

    options: Options
    progress: Progress
    results: list[Result] = field(default_factory=list)

    async def run(self, target: Target) -> None:
        for name in self.options.workloads:
            if name in WORKLOADS:
                await self._trial(target, Load(name))
            elif self.options.rates:
                for rate in self.options.rates:
                    await self._trial(target, Load("sweep", rate=rate))
            else:
                verdicts: dict[int, bool] = {}
                for users in self.options.users or iter(partial(next_users, verdicts), None):
                    await self._trial(target, Load(name, users))
                    verdicts[users] = self.results[-1].summary.meets_slo

    async def _trial(self, target: Target, load: Load) -> None:
        count = self.options.request_count(load)
        bar = self.progress.add_task(str(load), total=count or None)
        trial = Trial(target, fresh_mark(), lambda: self.progress.advance(bar))
        figures: list[Figure] = []
        try:
            if load.rate:
                await open_loop(trial, self.options.sweep_requests(count), load.rate)
            elif not load.users:
                figures = await WORKLOADS[load.workload](trial)
            elif load.workload == "chat":
                await chat(trial, load.users, self.options.slo)
            else:
                requests = self.options.sweep_requests(count)
                await closed_loop(trial, requests, load.users, self.options.think_seconds)
        except RequestFailed as error:
            raise UserError(f"{load} needs a request that failed. {error}") from error
        finally:
            self.progress.remove_task(bar)
        failures = [reply.failure for reply in trial.replies if reply.failure]
        if any(isinstance(failure, Unreachable) for failure in failures):
            raise UserError(f"lost the server during {load}.")
        if len(failures) == len(trial.replies) and not any(f.refused for f in failures):
            raise UserError(f"every request of {load} failed. {failures[0]}")
        self.results.append(Result(load, summarize(trial.replies, self.options.slo), figures))
        if any(not reply.finished and not reply.failure for reply in trial.replies):
            await asyncio.sleep(1)  # The server may still be working for cancelled streams.
