"""A channel from one of our services to another."""

import grpc

from warmlane_common.rpc import tls
from warmlane_common.rpc.tls import INTERNAL_NAME

OPTIONS = [
    ("grpc.enable_http_proxy", 0),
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
    """It keeps the certificates of this moment. To hold one for long, see `RenewingChannel`."""
    if certificates := tls.certificates_for(address):
        options = [*OPTIONS, ("grpc.ssl_target_name_override", INTERNAL_NAME)]
        return grpc.aio.secure_channel(address, certificates.channel_credentials(), options)
    return grpc.aio.insecure_channel(address, options=OPTIONS)
