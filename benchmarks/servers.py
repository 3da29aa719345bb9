"""Freshly started servers, on free ports of this machine."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

from benchmarks.targets import GrpcTarget, OpenAITarget, Target
from warmlane.client import AsyncClient
from warmlane_common.machine import usable_cores


@dataclass
class Server:
    target: Target
    process: psutil.Process

    def child(self, command: str) -> psutil.Process:
        return next(child for child in self.process.children() if command in child.cmdline())


@contextlib.asynccontextmanager
async def warmlane(model: Path) -> AsyncIterator[Server]:
    address = f"127.0.0.1:{_free_port()}"
    with tempfile.TemporaryDirectory() as state:
        flags = [f"--model={model}", f"--listen={address}", f"--state-dir={state}"]
        with _running([sys.executable, "-m", "warmlane_cli", "up", *flags]) as process:
            assert process.stdout
            if not any(line.startswith(b"Serving on") for line in process.stdout):
                raise RuntimeError("warmlane up did not start")
            async with AsyncClient(address) as client:
                await client.list_models()
                yield Server(GrpcTarget(client), psutil.Process(process.pid))


@contextlib.asynccontextmanager
async def llama_server(binary: Path, model: Path, flags: str) -> AsyncIterator[Server]:
    port = _free_port()
    command = [str(binary), "-m", str(model), "--port", str(port), "-t", str(usable_cores())]
    connector = aiohttp.TCPConnector(limit=0)
    with _running(command + flags.split()) as process:
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", connector=connector
        ) as session:
            while not await _healthy(session):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server {flags} did not start")
                await asyncio.sleep(0.05)
            yield Server(OpenAITarget(session), psutil.Process(process.pid))


async def _healthy(session: aiohttp.ClientSession) -> bool:
    with contextlib.suppress(aiohttp.ClientError):
        async with session.get("/health") as response:
            return response.ok
    return False


@contextlib.contextmanager
def _running(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
