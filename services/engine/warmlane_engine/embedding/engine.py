"""The step loop of an embedding model, whose steps run side by side.

Threads that share a step wait for each other hundreds of times in it, which a small model or a busy
core makes costly. An input needs nothing of another, so here each few threads have their own step.
"""

import time
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from warmlane_engine.backend.encoder import Encoder, Outcome
from warmlane_engine.loop.step_loop import Engine
from warmlane_engine.scheduling.packing import Packer
from warmlane_engine.scheduling.plan import Plan


class _Step(NamedTuple):
    plan: Plan
    outcome: Future[Outcome]
    began: float


class EmbeddingEngine(Engine):
    def __init__(self, packer: Packer, encoder: Encoder) -> None:
        super().__init__(packer, encoder)
        self._encoder = encoder
        self._open: deque[_Step] = deque()
        self._committed_at = 0.0

    def _step(self) -> bool:
        """Starts all that there is room for, and sees the oldest to its end."""
        self._follow_governor()
        self._neighbours.all_idle(self._scheduler.busy)
        # One more than can run, so that no context waits for us or for an older step.
        while len(self._open) <= self._encoder.contexts and self._start_step():
            pass
        if not self._open:
            self._reports.publish(next_step_seconds=None)
            return False
        self._end_step(self._open.popleft())
        return True

    def _start_step(self) -> bool:
        plan = self._scheduler.plan(began := time.monotonic())
        if plan.calls:
            self._open.append(_Step(plan, self._encoder.start(plan), began))
            self._recorder.planned(plan, began, now=time.monotonic())
        return bool(plan.calls)

    def _end_step(self, step: _Step) -> None:
        vectors, seconds = step.outcome.result()
        self._scheduler.commit(step.plan, seconds, now := time.monotonic())
        wanted = [chunk for chunk in step.plan.chunks if chunk.sequence in self._answers]
        self._recorder.committed(Plan(calls=[wanted]), max(step.began, self._committed_at), now)
        self._committed_at = now
        for chunk in wanted:
            answer, _ = self._answers[chunk.sequence]
            answer.advance(vectors[chunk.sequence], draft=[])
            self._report(answer, answer.progress())
        self._reports.publish(next_step_seconds=sum(seconds))
