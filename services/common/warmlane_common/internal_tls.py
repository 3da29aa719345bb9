"""This process's identity among our services. Like the engine key, there is one or none."""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from warmlane_common.addresses import socket_path
from warmlane_common.tls import INTERNAL_NAME, Certificates

_certificates: Certificates | None = None


@contextlib.contextmanager
def using(folder: Path | None) -> Iterator[None]:
    """Every internal TCP port and channel that is opened within it uses mutual TLS."""
    global _certificates
    if folder is None:
        yield
        return
    _certificates = Certificates.in_folder(folder)
    following = asyncio.create_task(_certificates.follow())
    try:
        yield
    finally:
        following.cancel()
        _certificates = None


def certificates_for(address: str) -> Certificates | None:
    return None if socket_path(address) else _certificates


def fault(address: str, details: str | None) -> str:
    """What a failed call's details say about TLS with `address`, or "" if nothing."""
    if socket_path(address) or not (details and details.startswith("failed to connect")):
        return ""
    if refused := re.search(r"CERTIFICATE_VERIFY_FAILED(: [^:]+)?", details):
        return f"our ca.crt does not vouch for its certificate{refused[1] or ''}."
    if re.search("Hostname Verification|Peer name", details):
        return f"its certificate does not name {INTERNAL_NAME}."
    if "WRONG_VERSION_NUMBER" in details:
        return "it does not speak TLS. Give it --internal-tls too."
    if other := re.search(r"OPENSSL_internal:(\w+)", details):
        return f"the TLS handshake failed: {other[1]}."
    # A gRPC server sends no alert, and logs nothing, when it refuses a certificate.
    if re.search("Socket closed|reset by peer|Broken pipe", details):
        if _certificates:
            return "it hangs up at once, as when its ca.crt does not vouch for our certificate."
        return "it hangs up at once, as when it has --internal-tls and we do not."
    return ""
