"""One HTTP request and its response."""

import asyncio
import contextlib
import functools
import json
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects import bodies
from warmlane_common.dialects.blocks import Blocks
from warmlane_common.dialects.errors import HttpError, Json
from warmlane_common.requests import MAX_JSON_VALUES
from warmlane_gateway import codec
from warmlane_gateway.allowances import Allowance
from warmlane_gateway.router import Rpcs

Built = TypeVar("Built")
Translate = Callable[[int, api.GenerateStreamResponse], Iterable[Json]]
Handler = Callable[["Exchange"], Awaitable[web.StreamResponse]]

BODY_SECONDS = 30.0
# What a request holds: aiohttp's state, copies of its parsed text, and a model of each JSON object.
_REQUEST_BYTES, _TEXT_COPIES, _OBJECT_BYTES = 2**15, 4, 500

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx would hold the tokens back.
}
# Events are ASCII only, since some clients also end a line at U+0085 and U+2028.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Exchange:
    def __init__(self, request: web.Request, rpcs: Rpcs, allowance: Allowance) -> None:
        self.request = request
        self.rpcs = rpcs
        self._allowance = allowance
        self.asked = bodies.Fields()  # Once the body has been read.
        self._as_event: Callable[[Json], Json] = dict
        self._own_id = uuid.uuid4().hex
        self._begun: web.StreamResponse | None = None

    @property
    def request_id(self) -> str:
        return self.rpcs.request_id or self._own_id

    @property
    def is_anthropic(self) -> bool:
        """Whether its caller expects Anthropic's shapes. /v1/models is in both APIs."""
        request = self.request
        return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers

    @property
    def _id_headers(self) -> dict[str, str]:
        return dict.fromkeys(["x-request-id"] + ["request-id"] * self.is_anthropic, self.request_id)

    async def read(
        self, kind: type[bodies.Parsed], build: Callable[[bodies.Parsed], Built]
    ) -> tuple[bodies.Parsed, Built]:
        """Reads the body, and translates it with `build`."""
        body = await self._receive()
        compression = self.request.headers.get("Content-Encoding", "").lower()
        compressed = compression in codec.COMPRESSIONS

        def parse() -> tuple[bodies.Parsed, Built, int]:
            text = codec.inflate(body, compression) if compressed else body
            asked = bodies.check(kind, codec.decode(text))
            objects = min(text.count(b"{"), MAX_JSON_VALUES)
            return asked, build(asked), _TEXT_COPIES * len(text) + _OBJECT_BYTES * objects

        size_bytes = codec.MAX_BODY_BYTES if compressed else len(body)
        asked, built, held_bytes = await self._allowance.work(parse, size_bytes)
        self._allowance.hold(held_bytes)
        self.asked = asked
        return asked, built

    async def answer(self, blocks: Blocks, streamed: bool) -> web.StreamResponse:
        if streamed:
            self._as_event = blocks.failure
            return await self.stream([blocks.request], blocks.events)
        (answer,) = await self.rpcs.generate([blocks.request])
        return await self.reply(lambda: blocks.whole(answer))

    async def reply(
        self, build: Callable[[], object], headers: Mapping[str, str] | None = None
    ) -> web.StreamResponse:
        """Sends `build()` as JSON. A large response goes in pieces, as the caller reads them."""
        encode = functools.partial(next, codec.encode(build), b"")
        piece = await self._allowance.work(encode, self.rpcs.received_bytes)
        headers = {"Content-Type": "application/json", **(headers or {})}
        response = web.StreamResponse(headers={**self._id_headers, **headers})
        if len(piece) < codec.PIECE_BYTES:
            response.content_length = len(piece)
        await response.prepare(self.request)
        self._begun = response
        while len(piece) >= codec.PIECE_BYTES:
            await response.write(piece)
            piece = await self._allowance.work(encode, codec.PIECE_BYTES)
        await response.write_eof(piece)
        return response

    async def stream(
        self, requests: Sequence[api.GenerateRequest], translate: Translate, ending: bytes = b""
    ) -> web.StreamResponse:
        """Sends the headers with the first chunk, so a refusal still gets its own HTTP status."""
        events = web.StreamResponse(headers=_STREAM_HEADERS)
        async with contextlib.aclosing(self.rpcs.stream(requests)) as chunks:
            async for index, chunk in chunks:
                if self._begun is None:
                    self._begun = events
                    events.headers.update(self._id_headers)
                    await events.prepare(self.request)
                frame = functools.partial(_translated, translate, index, chunk)
                if data := await self._allowance.work(frame, chunk.ByteSize()):
                    await events.write(data)
        await events.write_eof(ending)
        return events

    async def fail(self, status: int, body: Json, headers: Mapping[str, str]) -> web.StreamResponse:
        if self._begun is None:
            return web.Response(
                body=b"".join(codec.encode(lambda: body)),
                status=status,
                headers={**self._id_headers, **headers},
                content_type="application/json",
            )
        with contextlib.suppress(ConnectionError):
            await self._begun.write_eof(_frame([self._as_event(body)]))
        return self._begun

    async def _receive(self) -> bytes:
        codec.check_size(self.request.content_length or 0)
        self._allowance.hold(_REQUEST_BYTES)
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for data in self.request.content.iter_any():
                    codec.check_size(len(body) + len(data))
                    self._allowance.hold(len(data))
                    body += data
        except TimeoutError:
            message = f"the body took over {BODY_SECONDS:g} s to arrive."
            raise HttpError(HTTPStatus.REQUEST_TIMEOUT, "SLOW_BODY", message) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise codec.broken_body() from None
        return bytes(body)


def _translated(translate: Translate, index: int, chunk: api.GenerateStreamResponse) -> bytes:
    return _frame(translate(index, chunk))


def _frame(events: Iterable[Json]) -> bytes:
    return "".join([f"{_name_line(e)}data: {_encode(e)}\n\n" for e in events]).encode()


def _name_line(event: Json) -> str:
    return f"event: {event['type']}\n" if "type" in event else ""
