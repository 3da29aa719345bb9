"""The credential that an engine demands, so that nobody can reach it around the router."""

import hmac
import os
from collections.abc import Iterable

from warmlane_common.errors import UserError

VARIABLE = "WARMLANE_ENGINE_KEY"
_HEADER = "warmlane-engine-key-bin"
_SHORTEST_BYTES = 16


def metadata() -> tuple[tuple[str, bytes], ...]:
    """What to send with each call to an engine."""
    return ((_HEADER, key),) if (key := _key()) else ()


def require_for_tcp(address: str) -> None:
    if not address.startswith("unix:") and len(_key()) < _SHORTEST_BYTES:
        raise UserError(
            f"an engine on TCP ({address}) needs a credential. Set {VARIABLE} to the same "
            f"{_SHORTEST_BYTES} or more characters for the engines and their routers."
        )


def accepts(received: Iterable[tuple[str, str | bytes]]) -> bool:
    offered = next((value for name, value in received if name == _HEADER), b"")
    return not _key() or (isinstance(offered, bytes) and hmac.compare_digest(offered, _key()))


def _key() -> bytes:
    return os.fsencode(os.environ.get(VARIABLE, "").strip())
