"""Runs what the operator asked for, as a series of trials."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from rich.progress import Progress

from warmlane_bench.figures import Figure, Summary, next_users, summarize
from warmlane_bench.loads import closed_loop, open_loop
from warmlane_bench.prompt_file import without_end
from warmlane_bench.prose import Prose
from warmlane_bench.targets import Request, RequestFailed, Target, Trial, Unreachable, fresh_mark
from warmlane_bench.workloads import CHAT_TURNS, WORKLOADS, chat
from warmlane_common.errors import UserError

NAMES = ["sweep", "chat", *WORKLOADS]
_LEAST_REQUESTS = 10
_REQUESTS_PER_USER = 3
_POISSON_SECONDS = 30


@dataclass(frozen=True)
class Plan:
    """With neither `users` nor `rates`, `sweep` and `chat` search for the most users."""

    workloads: Sequence[str]
    users: Sequence[int]
    rates: Sequence[float]
    requests: int | None
    prompts: Sequence[Request]
    prompt_words: int
    tokens: int
    slo: float

    def sweep_requests(self, count: int) -> list[Request]:
        prose = Prose()
        written = (Request(prose.question(self.prompt_words), self.tokens) for _ in range(count))
        return list(itertools.islice(without_end(self.prompts) if self.prompts else written, count))


@dataclass(frozen=True)
class Load:
    workload: str
    users: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        level = self.users or (f"{self.rate:g}/s" if self.rate else "")
        return f"{self.workload} {level}".strip()


@dataclass(frozen=True)
class Result:
    load: Load
    summary: Summary
    figures: Sequence[Figure] = ()


@dataclass
class Runner:
    """`results` holds every finished trial, also after an error or an interruption."""

    plan: Plan
    progress: Progress
    results: list[Result] = field(default_factory=list)

    async def run(self, target: Target) -> None:
        for name in self.plan.workloads:
            if name in WORKLOADS:
                async with self._trial(target, Load(name), None) as (trial, figures):
                    figures += await WORKLOADS[name](trial)
            elif self.plan.rates:
                for rate in self.plan.rates:
                    await self._at_rate(target, rate)
            else:
                await self._vary_users(target, self._chat if name == "chat" else self._with_users)

    async def _vary_users(
        self, target: Target, run_trial: Callable[[Target, int], Awaitable[None]]
    ) -> None:
        verdicts: dict[int, bool] = {}
        for users in self.plan.users or iter(lambda: next_users(verdicts) or 0, 0):
            await run_trial(target, users)
            verdicts[users] = self.results[-1].summary.meets_slo

    async def _chat(self, target: Target, users: int) -> None:
        async with self._trial(target, Load("chat", users), users * CHAT_TURNS) as (trial, _):
            await chat(trial, users, self.plan.slo)

    async def _with_users(self, target: Target, users: int) -> None:
        usual = max(users * _REQUESTS_PER_USER, _LEAST_REQUESTS)
        requests = self.plan.sweep_requests(max(self.plan.requests or usual, users))
        async with self._trial(target, Load("sweep", users), len(requests)) as (trial, _):
            await closed_loop(trial, requests, users)

    async def _at_rate(self, target: Target, rate: float) -> None:
        usual = max(math.ceil(rate * _POISSON_SECONDS), _LEAST_REQUESTS)
        requests = self.plan.sweep_requests(self.plan.requests or usual)
        async with self._trial(target, Load("sweep", rate=rate), len(requests)) as (trial, _):
            await open_loop(trial, requests, rate)

    @contextlib.asynccontextmanager
    async def _trial(
        self, target: Target, load: Load, requests: int | None
    ) -> AsyncIterator[tuple[Trial, list[Figure]]]:
        bar = self.progress.add_task(str(load), total=requests)
        trial = Trial(target, fresh_mark(), lambda: self.progress.advance(bar))
        figures: list[Figure] = []
        try:
            yield trial, figures
        except RequestFailed as error:
            raise UserError(f"{load} needs a request that failed. {error}") from error
        finally:
            self.progress.remove_task(bar)
        failures = [reply.failure for reply in trial.replies if reply.failure]
        if any(isinstance(failure, Unreachable) for failure in failures):
            raise UserError(f"lost the server during {load}.")
        if len(failures) == len(trial.replies) and not any(f.refused for f in failures):
            raise UserError(f"every request of {load} failed. {failures[0]}")
        self.results.append(Result(load, summarize(trial.replies, self.plan.slo), figures))
        if any(not reply.finished and not reply.failure for reply in trial.replies):
            await asyncio.sleep(1)  # The server may still be working for cancelled streams.
