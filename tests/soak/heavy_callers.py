"""Callers who send the dearest requests that the limits allow, with a key and without."""

import asyncio
import contextlib
import time
from collections import Counter

import aiohttp
import grpc

from benchmarks import heavy_requests
from tests.cluster import ENGINES
from tests.soak.callers import SECRET

TENANT = f"""
[tenants.heavy]
api_keys = ["{SECRET}-heavy"]
max_threads = 0.25
max_runtime = "30s"
cache = "off"  # Or its grammars would slowly fill their 64 MiB cache, which looks like a leak.
[tenants.primer]
api_keys = ["{SECRET}-primer"]
max_runtime = "30s"
cache = "off"
"""
ENDINGS = {
    "heavy": {
        *("OK", "INVALID_FIELD", "PROMPT_TOO_LONG", "ROUTER_FULL"),
        *("QUEUE_WAIT_LIMIT", "RUNTIME_LIMIT", "400", "404", "422", "429", "504"),
    },
    "wrong": {"INVALID_KEY", "401"},
}
SILENT = {
    "/warmlane.v1.InferenceService/Generate": "UNAUTHENTICATED",
    "/grpc.health.v1.Health/Check": "UNAVAILABLE",
}


class HeavyCallers:
    def __init__(self, router, gateway, draws):
        self.outcomes, self.problems = Counter(), []
        self._router, self._gateway, self._draws = router, gateway, draws

    async def run_until(self, end):
        async with self._connected() as (channel, http):
            senders = (self._keep_sending(key, channel, http, end) for key in ENDINGS)
            await asyncio.gather(*senders, self._keep_silent(channel, end))

    async def prime(self):
        """Sends each kind once for each engine, since a kind's first use takes memory for good."""
        async with self._connected() as (channel, http):
            for request in await asyncio.to_thread(self._draw):
                await asyncio.gather(
                    *(request.send(f"{SECRET}-primer", channel, http) for _ in ENGINES)
                )

    @contextlib.asynccontextmanager
    async def _connected(self):
        options = [("grpc.max_receive_message_length", -1)]
        async with (
            grpc.aio.insecure_channel(self._router, options) as channel,
            aiohttp.ClientSession(f"http://{self._gateway}") as http,
        ):
            yield channel, http

    async def _keep_sending(self, key, channel, http, end):
        while time.monotonic() < end:
            requests = await asyncio.to_thread(self._draw)
            for request in requests:
                if time.monotonic() < end and request.target != "/health":
                    outcome = await request.send(f"{SECRET}-{key}", channel, http)
                    self._note(f"a heavy request with the {key} key", outcome, ENDINGS[key])
                    await asyncio.sleep(self._draws.uniform(0, 2))

    async def _keep_silent(self, channel, end):
        while time.monotonic() < end - 30:
            for path, ending in SILENT.items():
                for call in [channel.stream_stream(path)() for _ in range(200)]:
                    self._note("a silent call", (await call.code()).name, {ending})

    def _draw(self):
        requests = [*heavy_requests.over_grpc(self._draws), *heavy_requests.over_http(self._draws)]
        return self._draws.sample(requests, len(requests))

    def _note(self, what, outcome, expected):
        self.outcomes[f"{what}: {outcome}"] += 1
        if outcome not in expected:
            self.problems.append(f"{what} got {outcome}")
