"""One HTTP request and its response."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from http import HTTPStatus

import pydantic_core
from aiohttp import web
from aiohttp.http import HttpProcessingError

from warmlane.v1 import inference_pb2 as api
from warmlane_common.config.units import format_bytes
from warmlane_gateway import bodies
from warmlane_gateway.errors import HttpError, Json, too_large
from warmlane_gateway.router import Rpcs

Translate = Callable[[int, api.GenerateStreamResponse], Iterable[Json]]
Handler = Callable[["Exchange"], Awaitable[web.StreamResponse]]

# JSON's escapes can triple the size of the router's largest request.
MAX_BODY_BYTES = 4 * 2**20
BODY_SECONDS = 30.0

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx would hold the tokens back.
}
# Events are ASCII only, since some clients also end a line at U+0085 and U+2028.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Exchange:
    def __init__(self, request: web.Request, rpcs: Rpcs) -> None:
        self.request = request
        self.rpcs = rpcs
        self._own_id = uuid.uuid4().hex
        self._events: web.StreamResponse | None = None

    @property
    def request_id(self) -> str:
        return self.rpcs.request_id or self._own_id

    async def read(self, kind: type[bodies.Parsed]) -> bodies.Parsed:
        try:
            if (size := self.request.content_length or 0) > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, size)
            async with asyncio.timeout(BODY_SECONDS):
                body = await self.request.read()
        except web.HTTPRequestEntityTooLarge:
            raise too_large(f"the body is over {format_bytes(MAX_BODY_BYTES)}.") from None
        except TimeoutError:
            message = f"the body took over {BODY_SECONDS:g} s to arrive."
            raise HttpError(HTTPStatus.REQUEST_TIMEOUT, "SLOW_BODY", message) from None
        except (web.RequestPayloadError, HttpProcessingError):
            message = "the body does not match its Content-Encoding or Transfer-Encoding."
            raise HttpError(HTTPStatus.BAD_REQUEST, "BROKEN_BODY", message) from None
        return bodies.check(kind, bodies.decode(body))

    def reply(
        self, body: object, headers: Mapping[str, str] | None = None, status: int = HTTPStatus.OK
    ) -> web.Response:
        return web.Response(
            body=pydantic_core.to_json(body, inf_nan_mode="null"),
            status=status,
            headers={"x-request-id": self.request_id, **(headers or {})},
            content_type="application/json",
        )

    async def stream(
        self, requests: Sequence[api.GenerateRequest], translate: Translate, ending: bytes = b""
    ) -> web.StreamResponse:
        """Sends the headers with the first chunk, so a refusal still gets its own HTTP status."""
        events = web.StreamResponse(headers=_STREAM_HEADERS)
        async with contextlib.aclosing(self.rpcs.stream(requests)) as chunks:
            async for index, chunk in chunks:
                if self._events is None:
                    self._events = events
                    events.headers["x-request-id"] = self.request_id
                    await events.prepare(self.request)
                if data := _frame(translate(index, chunk)):
                    await events.write(data)
        await events.write_eof(ending)
        return events

    async def fail(self, status: int, body: Json, headers: Mapping[str, str]) -> web.StreamResponse:
        if self._events is None:
            return self.reply(body, headers, status)
        with contextlib.suppress(ConnectionError):
            await self._events.write_eof(_frame([body]))
        return self._events


def _frame(events: Iterable[Json]) -> bytes:
    return "".join([f"data: {_encode(event)}\n\n" for event in events]).encode()
