"""Runs a benchmark, and writes its results to the terminal and to files."""

import asyncio
import os
import sys
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from warmlane_bench import report
from warmlane_bench.connection import Endpoint, connect
from warmlane_bench.runner import Options, Runner
from warmlane_common.errors import UserError
from warmlane_common.files import os_errors

STDOUT = Path("-")


def run(
    endpoint: Endpoint, options: Options, json_path: Path | None, plot_path: Path | None
) -> None:
    for path in json_path, plot_path:
        if path and path != STDOUT:
            _check_writable(path)
    errors = Console(stderr=True)
    progress = Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
        refresh_per_second=2,  # It may share its cores with the server.
    )
    runner = Runner(options, progress)

    async def measure() -> None:
        async with connect(endpoint) as target:
            with progress:
                await runner.run(target)

    try:
        asyncio.run(measure())
    finally:
        if results := runner.results:
            console = Console(stderr=STDOUT in (json_path, plot_path), highlight=False)
            console.print(report.table(results))
            console.out("", *report.conclusions(results, options.slo), sep="\n")
            for sizing in report.sizings(results, options.target):
                console.out(sizing)
            if json_path:
                _write(json_path, report.as_json(results, options, endpoint.name, endpoint.model))
            if plot_path and (svg := report.as_svg(results, options.slo)):
                _write(plot_path, svg)


def _check_writable(path: Path) -> None:
    """Fails before the run, so that minutes of measuring are not lost."""
    if os.path.isdir(path):
        raise UserError(f"cannot write {path}: it is a folder.")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise UserError(f"cannot write {path}: its folder is missing, or permission is denied.")


def _write(path: Path, text: str) -> None:
    with os_errors(f"write {path}"):
        sys.stdout.write(text) if path == STDOUT else path.write_text(text, encoding="utf-8")
