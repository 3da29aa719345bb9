"""Progress on stderr: a bar on a terminal, one plain line anywhere else."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def watching(title: str, path: Path, total_bytes: int | None) -> Iterator[None]:
    """Shows the size of a file or folder as it grows, so its writer needs no callback."""
    if not sys.stderr.isatty():
        say(title)
        yield
        return

    from rich import progress
    from rich.console import Console, RenderableType

    class Bar(progress.Progress):
        def get_renderables(self) -> Iterable[RenderableType]:  # Rich's thread calls it to redraw.
            for task in self.task_ids:
                self.update(task, completed=size_bytes(path))
            return super().get_renderables()

    bar = Bar(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=5,
    )
    task = bar.add_task(title, total=total_bytes)
    with bar:
        yield
        bar.update(task, total=size_bytes(path))  # `total_bytes` may have been an estimate.


def size_bytes(path: Path) -> int:
    total = 0
    for file in [path, *path.rglob("*")]:
        with suppress(OSError):  # The writer may rename it at any moment.
            total += file.stat().st_size if file.is_file() else 0
    return total
