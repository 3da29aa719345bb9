"""Any server that speaks OpenAI's HTTP API."""

import json
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import aiohttp

from warmlane_bench.targets import Reply, Request, RequestFailed, Target, Unreachable, WrongKey
from warmlane_common.errors import quote


def open_session() -> aiohttp.ClientSession:
    """Lifts aiohttp's limits on connections and total time, which would distort the load."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=600),
    )


class OpenAITarget(Target):
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        keys: Mapping[str, str] | None = None,
        model: str = "",
    ) -> None:
        """`url` is the server's root, or its API's, or an endpoint's. `keys` are by tenant."""
        self._session = session
        root = re.sub(r"(/chat)?/completions$", "", url.rstrip("/"))
        self._root = root if re.search(r"/v\d", root.split("//")[-1]) else f"{root}/v1"
        self._keys = keys or {}
        self._model = {"model": model} if model else {}

    async def stream(self, request: Request, reply: Reply) -> None:
        path = "completions" if isinstance(request.prompt, str) else "chat/completions"
        body = request.fields() | self._model
        body |= {"max_tokens": request.tokens, "stream": True}
        body |= {"stream_options": {"include_usage": True}}
        key = self._keys.get(request.tenant)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            async with self._session.post(
                f"{self._root}/{path}", json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != HTTPStatus.OK:
                    raise _rejection(response.status, await response.content.read(4096))
                await _read_events(response.content, reply)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable("no connection", str(error)) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RequestFailed("broken connection", type(error).__name__) from error


async def _read_events(lines: aiohttp.StreamReader, reply: Reply) -> None:
    ended = False
    try:
        async for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                ended |= _apply(json.loads(data), reply)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise RequestFailed("bad stream", "an event is not in OpenAI's format.") from error
    if not ended:
        raise RequestFailed("bad stream", "it ended before any event had a finish_reason.")
    reply.finished = True


def _apply(event: dict[str, Any], reply: Reply) -> bool:
    """Returns whether the event ends the answer. Without usage, an event counts as one token."""
    if event.get("error"):
        raise RequestFailed("error event", _message(event))
    ended = False
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        thought = delta.get("reasoning_content") or delta.get("reasoning")
        text = choice.get("text") or delta.get("content") or thought or ""
        ended = bool(choice.get("finish_reason"))
        if text or (ended and not reply.arrivals):
            reply.record(text, 1)
    if usage := event.get("usage"):
        reply.generated_tokens = int(usage["completion_tokens"])
        reply.prompt_tokens = int(usage["prompt_tokens"])
        reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return ended


def _rejection(status: int, body: bytes) -> RequestFailed:
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return WrongKey(f"HTTP {status}", "the key was not accepted.")  # Bodies may quote it.
    try:
        message = _message(json.loads(body))
    except (ValueError, AttributeError):
        message = quote(body.decode(errors="replace"))
    refused = status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
    return RequestFailed(f"HTTP {status}", message, refused)


def _message(body: dict[str, Any]) -> str:
    error = body.get("error", body)
    return quote(str(error.get("message", error) if isinstance(error, dict) else error), 200)
