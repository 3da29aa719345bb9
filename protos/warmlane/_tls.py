"""Whom a client trusts."""

import os
import ssl
from pathlib import Path

import grpc


def channel_credentials(
    address: str, tls: bool, ca_file: str | os.PathLike[str] | None
) -> grpc.ChannelCredentials | None:
    if address.startswith("unix:") or not (tls or ca_file):
        return None
    # By itself gRPC trusts a list that it ships, which lacks a company's own authority.
    if not (path := ca_file or ssl.get_default_verify_paths().cafile):
        return grpc.ssl_channel_credentials()
    try:
        roots = Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from error
    if b"-----END CERTIFICATE-----" not in roots:
        raise ValueError(f"{path} holds no certificate in PEM format.")
    return grpc.ssl_channel_credentials(roots)
