"""The runner of an embedder or a reranker, which runs several steps at once.

Threads that share a step wait for each other hundreds of times in it, which a small model or a busy
core makes costly. Inputs are independent, so here each small group of threads runs its own step.
"""

import time
from collections import deque
from concurrent.futures import Future

from warmlane_engine.backend.encoder import Encoder
from warmlane_engine.data.plan import Output, Plan
from warmlane_engine.loop.answers import OpenAnswers
from warmlane_engine.scheduling.packing import Packer


class EmbeddingRunner:
    def __init__(self, packer: Packer, encoder: Encoder) -> None:
        self._packer = packer
        self._encoder = encoder
        self._open: deque[tuple[Plan, Future[Output], float]] = deque()

    def step(self, answers: OpenAnswers, cores_idle: bool) -> bool:
        # Opens one more step than there are contexts, so that no context waits for this thread.
        while len(self._open) <= self._encoder.contexts:
            if not (plan := self._packer.plan(began := time.monotonic())).passes:
                break
            answers.announce(plan, began)
            self._open.append((plan, self._encoder.start(plan), began))
        if not self._open:
            answers.flush()
            return False
        plan, output, began = self._open.popleft()
        result = answers.consume(plan, output.result())
        self._packer.commit(plan, result, time.monotonic())
        answers.publish(plan, result, began)
        return True

    def set_threads(self, threads: int) -> None:
        self._encoder.set_threads(threads)
