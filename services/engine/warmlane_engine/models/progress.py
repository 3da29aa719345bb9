"""Progress on stderr: a bar on a terminal, one plain line anywhere else."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 0.2


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def watching(title: str, path: Path, total_bytes: int | None) -> Iterator[None]:
    """Shows a file or folder growing, so that whoever writes it needs no callback."""
    if not sys.stderr.isatty():
        say(title)
        yield
        return

    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    task = bar.add_task(title, total=total_bytes)
    done = threading.Event()

    def follow() -> None:
        while not done.wait(_POLL_SECONDS):
            bar.update(task, completed=size_bytes(path))

    follower = threading.Thread(target=follow, daemon=True)
    with bar:
        follower.start()
        try:
            yield
        finally:
            done.set()
            follower.join()
        written_bytes = size_bytes(path)
        bar.update(task, completed=written_bytes, total=written_bytes)


def size_bytes(path: Path) -> int:
    total = 0
    for file in [path, *path.rglob("*")]:
        with suppress(OSError):  # The writer may rename it at any moment.
            total += file.stat().st_size if file.is_file() else 0
    return total
