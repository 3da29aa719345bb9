"""An internal channel to keep for a process's life, through any number of certificates."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import grpc
import structlog

from warmlane_common.rpc import tls
from warmlane_common.rpc.grpc_channel import internal_channel

log = structlog.get_logger()


class RenewingChannel:
    """gRPC fixes a channel's credentials, so this swaps in a new channel when they are outdated.

    It never leaves a live connection, and cuts no call. Calls must not `wait_for_ready`, or they
    would wait with old credentials. It logs once why a peer and we refuse each other.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self._certificates = tls.certificates_for(address)
        self._pems = self._certificates and self._certificates.pems
        self._channel = internal_channel(address)
        self._open_calls = Counter({self._channel: 0})  # Has every channel that is not closed.
        self._endings: set[asyncio.Task[None]] = set()
        self._fault = ""

    async def __aenter__(self) -> grpc.aio.Channel:
        return self.as_channel()

    async def __aexit__(self, *_: object) -> None:
        for channel in list(self._open_calls):
            await channel.close()

    def as_channel(self) -> grpc.aio.Channel:
        return cast(grpc.aio.Channel, self)

    def __getattr__(self, name: str) -> Any:
        if name in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
            return functools.partial(self._method, name)
        return getattr(self._channel, name)

    def _method(self, kind: str, *description: Any, **serializers: Any) -> Callable[..., Any]:
        def start(*arguments: Any, **options: Any) -> grpc.aio.Call:
            self._renew()
            channel = self._channel
            method = getattr(channel, kind)(*description, **serializers)
            call: grpc.aio.Call = method(*arguments, **options)
            self._open_calls[channel] += 1
            self._endings.add(ending := asyncio.create_task(self._see_out(call, channel)))
            ending.add_done_callback(self._endings.discard)
            return call

        return start

    def _renew(self) -> None:
        if not self._certificates or self._certificates.pems is self._pems:
            return
        if self._channel.get_state() is not grpc.ChannelConnectivity.READY:
            self._pems, self._channel = self._certificates.pems, internal_channel(self._address)

    async def _see_out(self, call: grpc.aio.Call, channel: grpc.aio.Channel) -> None:
        unavailable = await call.code() is grpc.StatusCode.UNAVAILABLE
        fault = tls.fault(self._address, await call.details()) if unavailable else ""
        if fault and fault != self._fault:
            log.error("handshake failed", peer=self._address, cause=fault)
        self._fault = fault
        self._open_calls[channel] -= 1
        idle = [c for c, calls in self._open_calls.items() if not calls and c is not self._channel]
        for outdated in idle:
            del self._open_calls[outdated]
        for outdated in idle:
            await outdated.close()
