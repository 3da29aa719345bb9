"""The certificate authorities that a client trusts."""

import os
import ssl
from pathlib import Path

import grpc


def tls_credentials(ca_file: str | os.PathLike[str] | None = None) -> grpc.ChannelCredentials:
    """Credentials for a channel of your own to a router, trusting what `Client` would trust.

    That is the authorities in the PEM file `ca_file`, or else the system's. Raises ValueError.
    """
    # gRPC's default is a list that it ships, which lacks a company's own authority.
    if not (path := ca_file or ssl.get_default_verify_paths().cafile):
        return grpc.ssl_channel_credentials()
    try:
        roots = Path(path).read_text("utf-8-sig", errors="replace").encode()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from error
    if b"-----END CERTIFICATE-----" not in roots:
        raise ValueError(f"{path} holds no certificate in PEM format.")
    return grpc.ssl_channel_credentials(roots)
