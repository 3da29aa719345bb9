"""Bounds the number of connections, and what one may hold before it has shown a key."""

import asyncio
import asyncio.sslproto
import ssl

from aiohttp import StreamReader, web

MOST_CONNECTIONS = 8192
MOST_KEYLESS = 4096  # Also the backlog: a router's whole pool of callers may connect at once.
MOST_HEADER_BYTES = 2**16
_KEYLESS_SECONDS = 60.0
_HANDSHAKE_SECONDS = 10.0
_IDLE_SECONDS = 620.0  # Above a load balancer's idle timeout, so that it closes first.
_READ_BYTES = 2**14


class Connections:
    """At a limit the oldest one is closed, so that a flood cannot keep new callers out."""

    def __init__(self, server: web.Server) -> None:
        self.server = server
        self.buffer = memoryview(bytearray(_READ_BYTES))
        self.all: set[Connection] = set()
        self.keyless: dict[Connection, None] = {}  # Oldest first, like `idle`.
        self.idle: dict[Connection, None] = {}

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None) -> asyncio.Server:
        asyncio.sslproto.SSLProtocol.max_size = _READ_BYTES  # It is 256 KiB for each connection.
        return await asyncio.get_running_loop().create_server(
            self._accept,
            host,
            port,
            ssl=tls,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS if tls else None,
            backlog=MOST_KEYLESS,
        )

    def _accept(self) -> "Connection":
        if len(self.keyless) >= MOST_KEYLESS or len(self.all) >= MOST_CONNECTIONS:
            if not (oldest := next(iter(self.keyless or self.idle), None)):
                raise ConnectionRefusedError  # asyncio then closes the socket.
            oldest.drop()
        return Connection(self)


class Connection(web.RequestHandler, asyncio.BufferedProtocol):
    """aiohttp's own handler, fed in small reads so that we can count them."""

    def __init__(self, owner: Connections) -> None:
        super().__init__(
            owner.server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=_IDLE_SECONDS,
            read_bufsize=_READ_BYTES,
            auto_decompress=False,
        )
        self._owner = owner
        self._body: StreamReader | None = None  # Of the latest request.
        self._header_bytes = 0
        self._deadline = self._loop.call_later(_KEYLESS_SECONDS, self.drop)
        owner.all.add(self)
        owner.keyless[self] = None

    def begin(self, request: web.BaseRequest) -> None:
        self._body, self._header_bytes = request.content, 0
        self._owner.idle.pop(self, None)
        if self in self._owner.keyless:
            self._deadline.cancel()
            self._deadline = self._loop.call_later(_KEYLESS_SECONDS, self.drop)

    def trust(self) -> None:
        self._deadline.cancel()
        self._owner.keyless.pop(self, None)

    def end(self) -> None:
        if self in self._owner.all and self not in self._owner.keyless:
            self._owner.idle[self] = None

    def drop(self) -> None:
        self._forget()
        if self.transport:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self not in self._owner.all:  # It was dropped during its handshake.
            self.drop()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._owner.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._body is None or self._body.is_eof():
            self._header_bytes += nbytes
        if self._header_bytes > MOST_HEADER_BYTES:
            self.drop()
        else:
            self.data_received(bytes(self._owner.buffer[:nbytes]))

    def _forget(self) -> None:
        self.trust()
        self._body = None
        self._owner.all.discard(self)
        self._owner.idle.pop(self, None)
