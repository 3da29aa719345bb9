"""One run of a batch job: find the unanswered lines, send them, and print a summary."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from warmlane.client import AsyncClient
from warmlane_batch import progress, records
from warmlane_batch.input_file import open_input
from warmlane_batch.output_file import OutputFile, open_output
from warmlane_batch.plan import plan
from warmlane_batch.progress import Tally
from warmlane_batch.records import Outcome
from warmlane_batch.requests import Failure, parse
from warmlane_batch.sender import Sender
from warmlane_common.errors import UserError
from warmlane_common.files import Line
from warmlane_common.rpc.router_address import RouterAddress

_SHOWN_FAILURES = 5


def run(
    input_path: Path, output_path: Path, router: RouterAddress, key: str | None, concurrency: int
) -> int:
    """Returns how many lines have an error record, those of earlier runs included."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with _index_errors(), contextlib.ExitStack() as scope:
        source = scope.enter_context(open_input(input_path))
        output = scope.enter_context(open_output(output_path, input_path))
        with console.status("Reading and sorting"):
            work = scope.enter_context(plan(source, output))
        if work.dropped_errors:
            console.print(f"Error records removed, as their lines changed: {work.dropped_errors:,}")
        tally = Tally(work.done.total() + work.pending_count, work.done)
        try:
            if work.pending_count:
                job = _Job(work.pending, output, tally, console)
                asyncio.run(job.run(router, key, concurrency))
            output.sync()
        except KeyboardInterrupt:
            console.print(f"{tally.summary(time.monotonic())} The same command resumes.")
            raise
    print(tally.summary(time.monotonic()))
    return tally.lines[Outcome.FAILED]


class _Job:
    def __init__(
        self, lines: Iterator[Line], output: OutputFile, tally: Tally, console: Console
    ) -> None:
        self._lines = lines
        self._output = output
        self._tally = tally
        self._console = console
        self._failures = 0

    async def run(self, router: RouterAddress, key: str | None, concurrency: int) -> None:
        async with router.open(AsyncClient, key) as client:
            sender = Sender(client, router, concurrency)
            await sender.check_router()
            try:
                async with asyncio.TaskGroup() as group:
                    showing = progress.show(self._tally, lambda: sender.waiting_for, self._console)
                    background = [group.create_task(showing), group.create_task(sender.watch())]
                    workers = [group.create_task(self._work(sender)) for _ in range(concurrency)]
                    await asyncio.wait(workers)
                    for task in background:
                        task.cancel()
            except ExceptionGroup as errors:
                if not isinstance(cause := errors.exceptions[0], UserError):
                    raise
                raise UserError(f"{cause} The same command resumes the job.") from cause

    async def _work(self, sender: Sender) -> None:
        with _index_errors():
            for line in self._lines:
                given_id, request = parse(line.content)
                result = request if isinstance(request, Failure) else await sender.answer(request)
                record = records.record_of(line, given_id, result)
                self._output.append(records.encode(record))
                self._tally.lines[records.outcome_of(record)] += 1
                if isinstance(result, Failure):
                    self._show(line, result)
                else:
                    self._tally.add(result)
                await asyncio.sleep(0)  # A run of bad lines would keep Ctrl-C waiting.

    def _show(self, line: Line, failure: Failure) -> None:
        self._failures += 1
        if self._failures <= _SHOWN_FAILURES:
            self._console.print(f"line {line.number}: {failure.message}")


@contextlib.contextmanager
def _index_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        message = f"cannot sort the lines: {error}. Set TMPDIR to a folder with room."
        raise UserError(message) from error
