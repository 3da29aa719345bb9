"""The interface to a server under load, with its requests and replies."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import grpc

from warmlane.client import AsyncClient, WarmlaneError

Messages = Sequence[Mapping[str, str]]

# Every filter is set, because servers differ in their defaults.
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 0, "min_p": 0}
GREEDY = {"temperature": 0}


@dataclass(frozen=True)
class Request:
    prompt: Messages | str  # A chat, or text to continue as it stands.
    tokens: int
    tenant: str = "a"  # A server without tenants ignores it.
    sampled: bool = False

    def fields(self) -> dict[str, Any]:
        """The fields that both APIs spell alike."""
        return {
            "prompt" if isinstance(self.prompt, str) else "messages": self.prompt,
            "ignore_eos": True,
            **(SAMPLED if self.sampled else GREEDY),
        }


class RequestFailed(Exception):
    """`status` is the server's code, such as "HTTP 429". `refused` means overload."""

    def __init__(self, status: str, message: str, refused: bool = False) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.refused = refused


class Unreachable(RequestFailed):
    pass


class WrongKey(RequestFailed):
    pass


@dataclass
class Reply:
    """One answer, timed by its caller on `time.perf_counter`."""

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # One for each message that brought tokens.
    text: str = ""
    generated_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not say.
    finished: bool = False
    failure: RequestFailed | None = None

    def record(self, text: str, tokens: int) -> None:
        self.arrivals.append(time.perf_counter())
        self.text += text
        self.generated_tokens += tokens

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent


class Target(ABC):
    async def ask(self, messages: Messages | str, tokens: int, tenant: str = "a") -> Reply:
        """Streams exactly `tokens` greedy tokens, or raises RequestFailed."""
        reply = Reply()
        await self.stream(Request(messages, tokens, tenant), reply)
        return reply

    @abstractmethod
    async def stream(self, request: Request, reply: Reply) -> None:
        """Fills `reply` as the answer arrives, so that it can be watched. Raises RequestFailed."""


class GrpcTarget(Target):
    def __init__(self, clients: Mapping[str, AsyncClient], model: str = "") -> None:
        self._clients = clients
        self._model = model

    async def stream(self, request: Request, reply: Reply) -> None:
        try:
            async for chunk in self._clients[request.tenant].stream(
                model=self._model, max_new_tokens=request.tokens, **request.fields()
            ):
                if chunk.tokens or not reply.arrivals:
                    reply.record(chunk.text, len(chunk.tokens))
                else:
                    reply.text += chunk.text
        except WarmlaneError as error:
            raise _translate(error) from error
        reply.prompt_tokens = chunk.finish.usage.prompt_tokens
        reply.cached_tokens = chunk.finish.usage.cached_prompt_tokens
        reply.finished = True


def _translate(error: WarmlaneError) -> RequestFailed:
    status = f"{error.code.name} {error.reason}".strip()
    if error.code is grpc.StatusCode.UNAVAILABLE and not error.reason:
        return Unreachable(status, error.message)
    if error.code is grpc.StatusCode.UNAUTHENTICATED:
        return WrongKey(status, error.message)
    return RequestFailed(status, error.message, error.code is grpc.StatusCode.RESOURCE_EXHAUSTED)


class Trial(Target):
    """Collects replies. Prompts start with `mark`, so other trials' cached prefixes miss."""

    def __init__(
        self, target: Target, mark: str = "", on_end: Callable[[], None] = lambda: None
    ) -> None:
        self.replies: list[Reply] = []
        self._target = target
        self._mark = mark
        self._on_end = on_end

    async def stream(self, request: Request, reply: Reply) -> None:
        self.replies.append(reply)
        try:
            await self._target.stream(marked(request, self._mark), reply)
        finally:
            self._on_end()


def fresh_mark() -> str:
    """A mark is made of digits, so that each takes about the same number of tokens."""
    return f"{secrets.randbelow(10**6):06}. "


def marked(request: Request, mark: str, turn: int = 0) -> Request:
    if isinstance(request.prompt, str):
        return replace(request, prompt=mark + request.prompt)
    messages = list(request.prompt)
    messages[turn] = {**messages[turn], "content": mark + messages[turn]["content"]}
    return replace(request, prompt=messages)
