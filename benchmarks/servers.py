"""Freshly started servers, on free ports of this machine."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.targets import GrpcTarget, OpenAITarget, Target
from warmlane.client import AsyncClient
from warmlane_common.machine import usable_cores


@dataclass
class Server:
    target: Target
    process: psutil.Process
    log: Path

    def logged(self, event: str) -> list[dict[str, Any]]:
        lines = self.log.read_text().split("\n")[:-1]
        return [record for record in map(json.loads, lines) if record["event"] == event]

    def child(self, command: str) -> psutil.Process:
        return next(child for child in self.process.children() if command in child.cmdline())


@contextlib.asynccontextmanager
async def warmlane(
    model: Path, tenants: Mapping[str, str] | None = None, engines: int = 1
) -> AsyncIterator[Server]:
    """`tenants` holds each one's settings, as TOML. By default "a" and "b" have none."""
    tenants = tenants or {"a": "", "b": ""}
    address = f"127.0.0.1:{_free_port()}"
    async with contextlib.AsyncExitStack() as scope:
        folder = Path(scope.enter_context(tempfile.TemporaryDirectory()))
        config = folder / "warmlane.toml"
        config.write_text(
            "".join(f'[tenants.{n}]\napi_keys = ["{_key(n)}"]\n{s}\n' for n, s in tenants.items())
        )
        command = [sys.executable, "-m", "warmlane_cli", "up", f"--engines={engines}"]
        command += [f"--model={model}", f"--listen={address}"]
        command += [f"--config={config}", f"--state-dir={folder}"]
        process = scope.enter_context(_running(command, folder / "log"))
        assert process.stdout
        if not any(line.startswith(b"Serving on") for line in process.stdout):
            raise RuntimeError(f"warmlane up did not start: {(folder / 'log').read_text()}")
        clients = {name: AsyncClient(address, api_key=_key(name)) for name in tenants}
        for client in clients.values():
            await (await scope.enter_async_context(client)).list_models()
        yield Server(GrpcTarget(clients), psutil.Process(process.pid), folder / "log")


def _key(tenant: str) -> str:
    return f"the-benchmark-key-of-{tenant}"


@contextlib.asynccontextmanager
async def llama_server(binary: Path, model: Path, flags: str) -> AsyncIterator[Server]:
    port = _free_port()
    command = [str(binary), "-m", str(model), "--port", str(port), "-t", str(usable_cores())]
    connector = aiohttp.TCPConnector(limit=0)
    with _running(command + flags.split(), Path(os.devnull)) as process:
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", connector=connector
        ) as session:
            while not await _healthy(session):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server {flags} did not start")
                await asyncio.sleep(0.05)
            yield Server(OpenAITarget(session), psutil.Process(process.pid), Path(os.devnull))


async def _healthy(session: aiohttp.ClientSession) -> bool:
    with contextlib.suppress(aiohttp.ClientError):
        async with session.get("/health") as response:
            return response.ok
    return False


@contextlib.contextmanager
def _running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with (
        log.open("w") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
