"""Servers under load, each behind the same call."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import aiohttp

from warmlane.client import AsyncClient

Messages = Sequence[Mapping[str, str]]


@dataclass
class Reply:
    """One answer, timed by its caller."""

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    generated_tokens: int = 0

    def record(self) -> None:
        self.arrivals.append(time.perf_counter())

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent


class Target(Protocol):
    async def ask(self, messages: Messages, tokens: int, tenant: str = "a") -> Reply:
        """Streams exactly `tokens` greedy tokens. A server without tenants ignores `tenant`."""


class GrpcTarget:
    def __init__(self, clients: Mapping[str, AsyncClient]) -> None:
        self._clients = clients

    async def ask(self, messages: Messages, tokens: int, tenant: str = "a") -> Reply:
        reply = Reply()
        async for chunk in self._clients[tenant].stream(
            messages=messages, max_new_tokens=tokens, temperature=0, ignore_eos=True
        ):
            reply.record()
            reply.generated_tokens += len(chunk.tokens)
        return reply


class OpenAITarget:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def ask(self, messages: Messages, tokens: int, tenant: str = "a") -> Reply:
        reply = Reply()
        body = {
            "messages": messages,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with self._session.post("/v1/chat/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    if any(
                        c["delta"].get("content") or c["finish_reason"] for c in event["choices"]
                    ):
                        reply.record()
                    if event.get("usage"):
                        reply.generated_tokens = event["usage"]["completion_tokens"]
        return reply
