"""The credential that an engine demands, so that nobody can reach it around the router."""

import hmac
import os
from typing import Any

import grpc

from warmlane_common import internal_tls
from warmlane_common.addresses import socket_path
from warmlane_common.errors import UserError

VARIABLE = "WARMLANE_ENGINE_KEY"
_HEADER = "warmlane-engine-key-bin"
_SHORTEST_BYTES = 16


def metadata() -> tuple[tuple[str, bytes], ...]:
    """What to send with each call to an engine."""
    return ((_HEADER, key),) if (key := _key()) else ()


def require_for_tcp(address: str) -> None:
    guarded = socket_path(address) or internal_tls.certificates_for(address)
    if not guarded and len(_key()) < _SHORTEST_BYTES:
        raise UserError(
            f"listening on TCP ({address}) needs a credential. Pass --internal-tls, or set "
            f"{VARIABLE} to the same {_SHORTEST_BYTES} or more characters for the engines and "
            "their routers."
        )


async def demand(context: grpc.aio.ServicerContext[Any, Any]) -> None:
    """Ends the call, unless it brings the key or none is set."""
    received = context.invocation_metadata() or ()
    offered = next((value for name, value in received if name == _HEADER), b"")
    if _key() and not (isinstance(offered, bytes) and hmac.compare_digest(offered, _key())):
        message = f"this service takes calls only with its {VARIABLE}. Call the router."
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)


def _key() -> bytes:
    return os.fsencode(os.environ.get(VARIABLE, "").strip())
