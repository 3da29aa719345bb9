"""Freshly started servers, on free ports of this machine."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import IO, Any, Self

import aiohttp
import psutil

from warmlane.client import AsyncClient
from warmlane_bench.openai_target import OpenAITarget, open_session
from warmlane_bench.targets import GrpcTarget, Target
from warmlane_common.machine import usable_cores


class Server(ABC):
    """Runs inside `async with`. A restart replaces `target`, `process` and `startup_seconds`."""

    target: Target
    process: psutil.Process
    startup_seconds: float
    """From spawning it until it serves."""

    def __init__(self, command: list[str], log: Path, env: Mapping[str, str] | None = None) -> None:
        self.log = log
        self._env = {**os.environ, **(env or {})}
        self._command = command
        self._running = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        async with contextlib.AsyncExitStack() as scope:
            start = time.perf_counter()
            stderr = scope.enter_context(self.log.open("a"))
            child = subprocess.Popen(
                self._command, stdout=subprocess.PIPE, stderr=stderr, env=self._env
            )
            scope.enter_context(child)
            scope.callback(child.terminate)
            self.process = psutil.Process(child.pid)
            self.target = await self._connect(child, scope)
            self.startup_seconds = time.perf_counter() - start
            self._running = scope.pop_all()

    async def stop(self) -> None:
        """Sends SIGTERM and waits. The log stays readable."""
        await self._running.aclose()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    @abstractmethod
    def resident_bytes(self) -> dict[str, int]:
        """Returns the resident memory of each of its processes."""

    @abstractmethod
    async def _connect(
        self, child: subprocess.Popen[bytes], scope: contextlib.AsyncExitStack
    ) -> Target:
        """Waits until the server is serving."""

    def _did_not_start(self) -> RuntimeError:
        return RuntimeError(f"{self._command} did not start:\n{self.log.read_text()[-3000:]}")


class Warmlane(Server):
    def __init__(
        self,
        folder: Path,
        flags: list[str],
        tenants: Mapping[str, str],
        settings: str,
        env: Mapping[str, str] | None,
    ) -> None:
        self.address = f"127.0.0.1:{_free_port()}"
        self.state_dir = folder / "state"
        self._config = folder / "warmlane.toml"
        self._tenants, self._settings = tenants, settings
        self.rewrite()
        command = [sys.executable, "-m", "warmlane_cli", "up", f"--listen={self.address}", *flags]
        command += [f"--config={self._config}", f"--state-dir={self.state_dir}"]
        super().__init__(command, folder / "log", env)

    def rewrite(
        self, tenants: Mapping[str, str] | None = None, settings: str | None = None
    ) -> None:
        """Replaces the config in one step. An argument that is left out keeps its value."""
        self._tenants = tenants or self._tenants
        self._settings = self._settings if settings is None else settings
        tables = [
            f'[tenants.{n}]\napi_keys = ["{key_of(n)}"]\n{s}' for n, s in self._tenants.items()
        ]
        draft = self._config.with_suffix(".draft")
        draft.write_text("\n".join([self._settings, *tables]))
        draft.replace(self._config)

    def logged(self, event: str) -> list[dict[str, Any]]:
        """Returns the log records of this event, including those from before a restart."""
        lines = self.log.read_text().split("\n")[:-1]
        return [record for record in map(json.loads, lines) if record["event"] == event]

    def over_http(self, session: aiohttp.ClientSession) -> Target:
        """Returns a target that reaches the same tenants through this stack's gateway."""
        url = f"http://{self.logged('gateway listening')[-1]['address']}"
        return OpenAITarget(session, url, {name: key_of(name) for name in self._tenants})

    def child(self, command: str) -> psutil.Process:
        return next(child for child in self.process.children() if command in child.cmdline())

    def resident_bytes(self) -> dict[str, int]:
        children = {name: self.child(name) for name in ("engine", "router", "warmer")}
        return {n: p.memory_info().rss for n, p in (children | {"up": self.process}).items()}

    async def _connect(
        self, child: subprocess.Popen[bytes], scope: contextlib.AsyncExitStack
    ) -> Target:
        assert child.stdout
        if not await asyncio.to_thread(_announces_serving, child.stdout):
            raise self._did_not_start()
        clients = {name: AsyncClient(self.address, key_of(name)) for name in self._tenants}
        for client in clients.values():
            await (await scope.enter_async_context(client)).list_models()
        return GrpcTarget(clients)


class LlamaServer(Server):
    def __init__(self, folder: Path, binary: Path, model: Path, flags: str) -> None:
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [str(binary), "-m", str(model), "--port", str(port), "-t", str(usable_cores())]
        super().__init__(command + flags.split(), folder / "log")

    def resident_bytes(self) -> dict[str, int]:
        return {"server": self.process.memory_info().rss}

    async def _connect(
        self, child: subprocess.Popen[bytes], scope: contextlib.AsyncExitStack
    ) -> Target:
        session = await scope.enter_async_context(open_session())
        while child.poll() is None:
            with contextlib.suppress(aiohttp.ClientError):
                async with session.get(f"{self.url}/health") as response:
                    if response.ok:
                        return OpenAITarget(session, self.url)
            await asyncio.sleep(0.005)
        raise self._did_not_start()


@contextlib.asynccontextmanager
async def warmlane(
    model: Path | None,
    tenants: Mapping[str, str] | None = None,
    engines: int = 1,
    settings: str = "",
    env: Mapping[str, str] | None = None,
    http: bool = False,
) -> AsyncIterator[Warmlane]:
    """`tenants` holds each one's settings, as TOML. By default "a" and "b" have none.

    `settings` is the TOML above them. With no `model`, it must name the models.
    """
    flags = [f"--engines={engines}", *([f"--model={model}"] if model else [])]
    flags += ["--http=127.0.0.1:0"] * http
    tenants = tenants or {"a": "", "b": ""}
    with tempfile.TemporaryDirectory() as folder:
        async with Warmlane(Path(folder), flags, tenants, settings, env) as server:
            yield server


@contextlib.asynccontextmanager
async def llama_server(binary: Path, model: Path, flags: str) -> AsyncIterator[LlamaServer]:
    with tempfile.TemporaryDirectory() as folder:
        async with LlamaServer(Path(folder), binary, model, flags) as server:
            yield server


def _announces_serving(stdout: IO[bytes]) -> bool:
    return any(line.startswith(b"Serving on") for line in stdout)


def key_of(tenant: str) -> str:
    return f"the-benchmark-key-of-{tenant}"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
