"""A job's counts, its progress bar and its summary."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from warmlane.v1.inference_pb2 import GenerateResponse
from warmlane_batch.records import Outcome, Response

_BAR_SECONDS = 0.2
_LINE_SECONDS = 30


@dataclass
class Tally:
    """`lines` counts earlier runs too. The other counts are for this run alone."""

    total_lines: int
    lines: Counter[str]
    started: float = field(default_factory=time.monotonic)
    answered_lines: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    def add(self, responses: Sequence[Response]) -> None:
        """Counts the responses to one line."""
        self.answered_lines += 1
        for each in responses:
            usage = each.finish.usage if isinstance(each, GenerateResponse) else each.usage
            self.prompt_tokens += usage.prompt_tokens
            self.cached_tokens += usage.cached_prompt_tokens
            self.generated_tokens += usage.generated_tokens

    def status(self, now: float) -> str:
        done = self.lines.total()
        text = f"{done:,} of {self.total_lines:,} lines, {self.lines[Outcome.FAILED]:,} failed"
        if self.answered_lines:
            seconds = (self.total_lines - done) * (now - self.started) / self.answered_lines
            text += f", {timedelta(seconds=round(seconds))} left"
        return text

    def summary(self, now: float) -> str:
        failed, cut = self.lines[Outcome.FAILED], self.lines[Outcome.CUT]
        text = f"{self.lines.total() - failed:,} answered"
        text += f" ({cut:,} cut short by max_runtime)" if cut else ""
        text += f", {failed:,} failed"
        left = self.total_lines - self.lines.total()
        text += f", {left:,} left." if left else "."
        if self.prompt_tokens:
            seconds = now - self.started
            text += (
                f" This run answered {self.answered_lines:,} "
                f"in {timedelta(seconds=round(seconds))}: "
                f"{self.prompt_tokens / seconds:,.0f} prompt tokens/s "
                f"({self.cached_tokens / self.prompt_tokens:.0%} cached), "
                f"{self.generated_tokens / seconds:,.1f} generated tokens/s."
            )
        return text


async def show(tally: Tally, waiting_for: Callable[[], str], console: Console) -> None:
    """Shows progress until it is cancelled: a bar on a terminal, or else a periodic line."""

    def status() -> str:
        cause = waiting_for()
        return tally.status(time.monotonic()) + (f" (retrying: {cause})" if cause else "")

    while not console.is_interactive:
        await asyncio.sleep(_LINE_SECONDS)
        console.print(status())
    columns = BarColumn(20), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=tally.total_lines)
        while True:
            bar.update(task, completed=tally.lines.total(), description=status(), refresh=True)
            await asyncio.sleep(_BAR_SECONDS)
