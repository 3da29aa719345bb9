"""A thread for calls that may hang. Unlike an executor's, it cannot keep a process from exiting."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Worker:
    """Runs jobs in order. One that is cancelled before its turn does not run."""

    def __init__(self, name: str) -> None:
        self._jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]]()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def run(
        self, job: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        self._jobs.put((outcome := Future[Result](), lambda: job(*arguments)))
        return asyncio.wrap_future(outcome)

    def _work(self) -> None:
        while True:
            _settle(*self._jobs.get())


def _settle(outcome: Future[Result], job: Callable[[], Result]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)
