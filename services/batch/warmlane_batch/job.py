"""One run of a batch job: find the unanswered lines, send them, and print a summary."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from warmlane.client import AsyncClient, WarmlaneError
from warmlane_batch import openai_lines, progress, records, requests
from warmlane_batch.backlog import find_backlog
from warmlane_batch.input_file import open_input
from warmlane_batch.output_file import OutputFile, open_output
from warmlane_batch.progress import Tally
from warmlane_batch.records import Outcome
from warmlane_batch.requests import Failure
from warmlane_batch.sender import Sender
from warmlane_common.dialects.errors import HttpError, Json, from_router
from warmlane_common.errors import Reason, UserError
from warmlane_common.files import Line
from warmlane_common.rpc.router_address import OVERSIZED, RouterAddress, is_oversized

_SHOWN_FAILURES = 5


def run(
    input_path: Path, output_path: Path, router: RouterAddress, key: str | None, concurrency: int
) -> int:
    """Returns how many lines have an error record, those of earlier runs included."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with contextlib.ExitStack() as scope:
        source = scope.enter_context(open_input(input_path))
        output = scope.enter_context(open_output(output_path, input_path))
        with console.status("Reading and sorting"):
            work = scope.enter_context(find_backlog(source, output))
        if work.dropped_errors:
            console.print(f"Error records removed, as their lines changed: {work.dropped_errors:,}")
        tally = Tally(work.done.total() + work.pending_count, work.done)
        try:
            if work.pending_count:
                job = _Job(
                    work.pending, openai_lines.begins_as_openai(source), output, tally, console
                )
                asyncio.run(job.run(router, key, concurrency))
            output.sync()
        except KeyboardInterrupt:
            console.print(f"{tally.summary(time.monotonic())} The same command resumes.")
            raise
    print(tally.summary(time.monotonic()))
    return tally.lines[Outcome.FAILED]


@dataclass
class _Job:
    lines: Iterator[Line]
    begins_as_openai: bool  # A line that cannot be read gets a record of the same kind.
    output: OutputFile
    tally: Tally
    console: Console
    failures: int = 0  # In this run.

    async def run(self, router: RouterAddress, key: str | None, concurrency: int) -> None:
        async with router.open(AsyncClient, key) as client:
            sender = Sender(client, router, concurrency)
            await sender.check_router()
            try:
                async with asyncio.TaskGroup() as group:
                    showing = progress.show(self.tally, lambda: sender.waiting_for, self.console)
                    background = [group.create_task(showing), group.create_task(sender.watch())]
                    workers = [group.create_task(self._work(sender)) for _ in range(concurrency)]
                    await asyncio.wait(workers)
                    for task in background:
                        task.cancel()
            except ExceptionGroup as errors:
                if not isinstance(cause := errors.exceptions[0], UserError):
                    raise cause from cause.__cause__  # Unwrapped, for DiskSort to explain.
                raise UserError(f"{cause} The same command resumes the job.") from cause

    async def _work(self, sender: Sender) -> None:
        for line in self.lines:
            if (is_openai := openai_lines.is_openai(line.content)) is None:
                is_openai = self.begins_as_openai
            record = await (self._answer_openai if is_openai else self._answer_own)(line, sender)
            self.output.append(records.encode(record))
            self.tally.lines[records.outcome_of(record)] += 1
            if error := record.get("error"):
                self.failures += 1
                if self.failures <= _SHOWN_FAILURES:
                    self.console.print(f"line {line.number}: {error['message']}")
            await asyncio.sleep(0)  # Without this, a run of bad lines would delay Ctrl-C.

    async def _answer_own(self, line: Line, sender: Sender) -> Json:
        given_id, request = requests.parse(line.content)
        if isinstance(request, Failure):
            return records.record_of(line, given_id, request)
        try:
            response = await sender.answer(request)
        except WarmlaneError as error:
            if is_oversized(error):
                failure = Failure(Reason.REQUEST_TOO_LARGE, OVERSIZED)
            else:
                failure = Failure(error.reason, error.message)
            return records.record_of(line, given_id, failure)
        self.tally.add([response])
        return records.record_of(line, given_id, response)

    async def _answer_openai(self, line: Line, sender: Sender) -> Json:
        custom_id, call = openai_lines.parse(line.content)
        if isinstance(call, Failure | HttpError):
            return records.openai_error(line, custom_id, call)
        try:
            responses = await sender.answer_all(call.requests)
        except WarmlaneError as error:
            return records.openai_error(line, custom_id, from_router(error, name_of=call.name_of))
        self.tally.add(responses)
        return records.openai_answer(line, custom_id, call.body_of(responses), responses)
