"""How one step runs. Each task has a runner of its own."""

import time
from typing import Protocol

from warmlane_engine.backend.context import Context
from warmlane_engine.data.plan import Plan
from warmlane_engine.loop.answers import OpenAnswers
from warmlane_engine.loop.free_cells import FreeCells
from warmlane_engine.scheduling.scheduler import Scheduler


class Runner(Protocol):
    def step(self, answers: OpenAnswers, cores_idle: bool) -> bool:
        """Runs a step to its end. Returns False, with all news sent, if nothing could run."""

    def set_threads(self, threads: int) -> None: ...


class GenerationRunner:
    def __init__(self, scheduler: Scheduler, context: Context, draft: Context | None) -> None:
        self._scheduler = scheduler
        self._context = context
        self._contexts = [context, draft] if draft else [context]
        self._free_cells = FreeCells()
        self._publish_seconds = 0.0  # The last step's commit and reports. This step bills them.

    def step(self, answers: OpenAnswers, cores_idle: bool) -> bool:
        plan = self._scheduler.plan(began := time.monotonic(), cores_idle)
        answers.announce(plan, began)
        result = answers.consume(plan, self._context.run(plan))
        timed_seconds = sum(result.pass_seconds) + sum(result.sampling_seconds.values())
        timed_seconds += sum(plan.drafting_seconds.values())
        other_seconds = (now := time.monotonic()) - began - timed_seconds + self._publish_seconds
        self._scheduler.commit(plan, result._replace(other_seconds=other_seconds), now)
        answers.publish(plan, result, began)
        self._publish_seconds = time.monotonic() - now
        if self._free_cells.are_due(self._scheduler.cache.cells, now):
            self._context.run(Plan(self._scheduler.cache.take_edits()))
            for context in self._contexts:
                context.release_free_cells()
        return bool(plan.passes or result.sampling_seconds)

    def set_threads(self, threads: int) -> None:
        for context in self._contexts:
            context.set_threads(threads)
