"""A channel from one of our services to another."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import grpc
import structlog
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from warmlane_common.rpc import engine_key, tls
from warmlane_common.rpc.addresses import split_address

log = structlog.get_logger()

_REDIAL_SECONDS = 0.1
OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    # A new channel connects at once, instead of sharing the backoff of an older one.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC's own backoff grows to two minutes, and a peer that is back would sit unused.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A frozen peer is noticed within 15 seconds.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", -1),
]


def internal_channel(address: str) -> grpc.aio.Channel:
    """Sends the engine key with each RPC. It keeps the certificates that it was opened with."""
    senders = engine_key.senders()
    if certificates := tls.certificates_for(address):
        options = [*OPTIONS, ("grpc.ssl_target_name_override", tls.INTERNAL_NAME)]
        credentials = certificates.channel_credentials()
        return grpc.aio.secure_channel(address, credentials, options, interceptors=senders)
    return grpc.aio.insecure_channel(address, OPTIONS, interceptors=senders)


async def redial(address: str) -> AsyncGenerator[grpc.aio.Channel]:
    """Yields a channel for each attempt to reach a peer, with the certificates of that moment.

    Use it until an RPC fails, and then ask for the next. A failed handshake is logged once.
    """
    fault = ""
    while True:
        pems = tls.current_pems()
        async with internal_channel(address) as channel:
            while pems is tls.current_pems():
                yield channel
                earlier_fault, fault = fault, await handshake_fault(address)
                if fault and not earlier_fault:
                    log.error("handshake failed", peer=address, cause=fault)
                await asyncio.sleep(_REDIAL_SECONDS * (10 if fault else 1))


async def handshake_fault(address: str) -> str:
    """Returns gRPC's explanation if the peer accepts TCP connections but no RPC gets through."""
    try:
        _, probe = await asyncio.wait_for(asyncio.open_connection(*split_address(address)), 1)
        probe.close()
        async with internal_channel(address) as channel:
            health: Any = HealthStub(channel)
            await health.Check(HealthCheckRequest(), timeout=1)
    except (OSError, ValueError):  # Nothing listens there, or it is a Unix socket.
        pass
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            return error.details() or ""
    return ""
