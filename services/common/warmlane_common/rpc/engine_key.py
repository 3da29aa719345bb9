"""The credential that an engine demands, so that nobody can reach it around the router."""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from warmlane_common.errors import UserError
from warmlane_common.rpc import tls
from warmlane_common.rpc.addresses import socket_path

VARIABLE = "WARMLANE_ENGINE_KEY"
_HEADER = "warmlane-engine-key-bin"
_SHORTEST_BYTES = 16


def senders() -> list[Any]:
    """Client interceptors that add the key, if one is set. gRPC needs one for each kind of RPC."""
    return [_UnarySender(), _ServerStreamSender(), _BidirectionalSender()] if _key() else []


def require_for_tcp(address: str) -> None:
    guarded = socket_path(address) or tls.certificates_for(address)
    if not guarded and len(_key()) < _SHORTEST_BYTES:
        raise UserError(
            f"listening on TCP ({address}) needs a credential. Pass --internal-tls, or set "
            f"{VARIABLE} to the same {_SHORTEST_BYTES} or more characters for the engines and "
            "their routers."
        )


class Guard(grpc.aio.ServerInterceptor):
    """Refuses every RPC of an internal service that lacks the key, if one is set."""

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        if _key() and details.method.startswith("/warmlane.internal."):
            offered = next((v for name, v in details.invocation_metadata if name == _HEADER), b"")
            if not (isinstance(offered, bytes) and hmac.compare_digest(offered, _key())):
                return grpc.stream_stream_rpc_method_handler(_refuse)
        return await continuation(details)


async def _send(_: object, *arguments: Any, **__: Any) -> Any:
    proceed, details, request = arguments
    metadata = grpc.aio.Metadata(*(details.metadata or ()), (_HEADER, _key()))
    return await proceed(details._replace(metadata=metadata), request)


class _UnarySender(grpc.aio.UnaryUnaryClientInterceptor):
    intercept_unary_unary = _send


class _ServerStreamSender(grpc.aio.UnaryStreamClientInterceptor):
    intercept_unary_stream = _send


class _BidirectionalSender(grpc.aio.StreamStreamClientInterceptor):
    intercept_stream_stream = _send


async def _refuse(_: object, context: Any) -> Any:
    message = f"this service takes RPCs only with its {VARIABLE}. Call the router."
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)


def _key() -> bytes:
    return os.fsencode(os.environ.get(VARIABLE, "").strip())
