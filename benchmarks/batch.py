"""Measures the time and memory of a large batch job, and how a job delays interactive streams."""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from benchmarks import servers
from warmlane.v1.inference_pb2 import GenerateResponse
from warmlane_batch import records
from warmlane_batch.input_file import digest_of, open_input
from warmlane_bench.figures import percentiles
from warmlane_bench.prose import Prose

_FIRST_ANSWERS = 20
_TARGET_SECONDS = 0.1
_STREAM_SECONDS = 12


async def memory(model: Path) -> None:
    """A job is killed at its 20th answer. Then it resumes, with made-up records for all lines but
    the last 20, and runs to its end. Memory is sampled every 10 ms."""
    prose = Prose()
    systems = [prose.instructions(30) for _ in range(50)]
    with tempfile.TemporaryDirectory() as name:
        source, output = Path(name, "in.jsonl"), Path(name, "out.jsonl")
        async with servers.warmlane(model) as server:
            for count in 10_000, 1_000_000:
                chats = (systems[n % len(systems)] + prose.question(10) for n in range(count))
                _write(source, ({"messages": chat, "max_new_tokens": 1} for chat in chats))
                print(f"{count:,} lines, {source.stat().st_size / 1e6:,.0f} MB")
                output.write_bytes(b"")
                with _job(server, source, output) as job:
                    print(f"  to the first {_FIRST_ANSWERS} answers: {_watch(job, output)}")
                _make_up_records(source, output, count - _FIRST_ANSWERS)
                with _job(server, source, output) as job:
                    print(f"  resumed for the last {_FIRST_ANSWERS}: {_watch(job)}")
                assert job.returncode == 0 and _count_records(output) == count


def _watch(job: subprocess.Popen[bytes], output: Path | None = None) -> str:
    """Watches until the job ends, or `output` has the first answers."""
    start, most_bytes, process = time.monotonic(), 0, psutil.Process(job.pid)
    while job.poll() is None and not (output and _count_records(output) >= _FIRST_ANSWERS):
        with contextlib.suppress(psutil.NoSuchProcess):
            most_bytes = max(most_bytes, process.memory_info().rss)
        time.sleep(0.01)
    assert not job.returncode
    return f"{time.monotonic() - start:.1f} s, {most_bytes / 1e6:.0f} MB at most"


def _make_up_records(source: Path, output: Path, count: int) -> None:
    with open_input(source) as lines, output.open("wb") as file:
        model = records.record_of(next(iter(lines)), None, GenerateResponse(text="Made up."))
        for line in itertools.islice(lines, count):
            identity = {"line": line.number, "line_digest": digest_of(line)}
            file.write(records.encode(model | identity))


async def pauses(model: Path) -> None:
    """One stream at a time sends 30 words and gets 48 tokens. The job's prompts have 600 words
    and share no prefix, and its answers have 32 tokens."""
    prose = Prose()
    with tempfile.TemporaryDirectory() as name:
        source, output = Path(name, "in.jsonl"), Path(name, "out.jsonl")
        prompts = (f"{number}. {prose.take(600)}" for number in range(1000))
        _write(source, ({"prompt": p, "max_new_tokens": 32, "ignore_eos": True} for p in prompts))
        output.touch()
        async with servers.warmlane(model) as server:
            await _stream(server, prose, "b", "no job")
            with _job(server, source, output) as job:
                while not _count_records(output):
                    assert job.poll() is None
                    await asyncio.sleep(0.1)
                await _stream(server, prose, "b", "another tenant's job")
                await _stream(server, prose, "a", "its own tenant's job")
                assert job.poll() is None
            await asyncio.sleep(1)
            await _stream(server, prose, "b", "no job, again")


async def _stream(server: servers.Warmlane, prose: Prose, tenant: str, title: str) -> None:
    replies, end = [], time.monotonic() + _STREAM_SECONDS
    while time.monotonic() < end:
        await asyncio.sleep(0.3)  # So that the job has the engine to itself when a request comes.
        replies.append(await server.target.ask(prose.question(30), 48, tenant))
    gaps = [b - a for reply in replies for a, b in itertools.pairwise(reply.arrivals)]
    pause, first = percentiles(gaps), percentiles(r.first_token_seconds for r in replies)
    assert pause and first
    print(
        f"{title}: pauses of {1000 * pause.p50:.0f} ms (p50), {1000 * pause.p99:.0f} (p99) and "
        f"{1000 * pause.max:.0f} (worst); {sum(gap > _TARGET_SECONDS for gap in gaps)} of "
        f"{len(gaps):,} over the target; first token after {1000 * first.p50:.0f} ms (p50)"
    )


@contextlib.contextmanager
def _job(server: servers.Warmlane, source: Path, output: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a batch job as tenant "a"."""
    command = [sys.executable, "-m", "warmlane_cli", "batch", str(source), str(output)]
    env = {
        **os.environ,
        "WARMLANE_ADDRESS": server.address,
        "WARMLANE_API_KEY": servers.key_of("a"),
    }
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as job:
        try:
            yield job
        finally:
            job.kill()


def _write(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(line)}\n" for line in lines)


def _count_records(output: Path) -> int:
    with output.open("rb") as file:
        return sum(line.endswith(b"\n") for line in file)


_PARTS = {"memory": memory, "pauses": pauses}


def main(model: Path, parts: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    for name in parts or _PARTS:
        asyncio.run(_PARTS[name](model))


if __name__ == "__main__":
    typer.run(main)
