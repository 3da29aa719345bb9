"""Bounds the RPCs that need no key: health checks and reflection.

Past a limit the oldest RPC is ended, not the newest. A flood then cannot keep a probe out.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

MOST_OPEN = 4096
MOST_READING = 32  # Each may receive a message of the largest size before we can refuse it.
MOST_BYTES = 4096
MESSAGE_SECONDS = 30.0

Context = grpc.aio.ServicerContext[Any, Any]


class _Limit:
    def __init__(self, most: int) -> None:
        self._most = most
        self._deadlines: dict[asyncio.Timeout, None] = {}  # Oldest first.

    @contextlib.asynccontextmanager
    async def take(self, seconds: float | None = None) -> AsyncIterator[None]:
        """Raises TimeoutError in the block when its time is up, or a newer one needs its place."""
        if len(self._deadlines) == self._most:
            del self._deadlines[oldest := next(iter(self._deadlines))]
            if not oldest.expired():
                oldest.reschedule(0)
        async with asyncio.timeout(seconds) as deadline:
            self._deadlines[deadline] = None
            try:
                yield
            finally:
                self._deadlines.pop(deadline, None)


class KeylessLimits(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self._open, self._reading = _Limit(MOST_OPEN), _Limit(MOST_READING)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(details)
        if handler and details.method.startswith("/grpc."):
            return grpc.stream_stream_rpc_method_handler(
                functools.partial(self._serve, handler), None, handler.response_serializer
            )
        return handler

    async def _serve(self, handler: Any, _: object, context: Context) -> None:
        try:
            async with self._open.take():
                await _call(handler, self._requests(handler, context), context)
        except grpc.aio.InternalError:  # The caller hung up during a write.
            raise asyncio.CancelledError from None
        except TimeoutError:
            context.set_code(grpc.StatusCode.UNAVAILABLE)
            context.set_details("this RPC was idle for too long, or too many are open. Retry.")
        except DecodeError:
            context.set_code(grpc.StatusCode.INVALID_ARGUMENT)
            context.set_details(
                f"the request must be valid protobuf of {MOST_BYTES} bytes at most."
            )

    async def _requests(self, handler: Any, context: Context) -> AsyncIterator[Any]:
        while True:
            async with self._reading.take(MESSAGE_SECONDS):
                data = await context.read()
            if data is grpc.aio.EOF:
                return
            if len(data) > MOST_BYTES:
                del data  # The traceback would keep it.
                raise DecodeError
            yield handler.request_deserializer(data)


async def _call(handler: Any, requests: AsyncIterator[Any], context: Context) -> None:
    """Runs a handler of any of the three kinds that the two services have."""
    if handler.stream_stream:
        async for response in handler.stream_stream(requests, context):
            await context.write(response)
    elif (request := await anext(requests, None)) is None:
        raise DecodeError
    elif handler.unary_stream:
        await handler.unary_stream(request, context)
    else:
        await context.write(await handler.unary_unary(request, context))
