"""A gRPC server as every service runs it: with health, reflection and a draining stop."""

import asyncio
import errno
import socket
from collections.abc import Sequence

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from warmlane_common.errors import UserError
from warmlane_common.rpc.addresses import socket_path, split_address
from warmlane_common.rpc.keyless import KeylessLimits
from warmlane_common.rpc.tls import Certificates

_OPTIONS = [
    # With gRPC's default, a second server on the port would silently take half of the traffic.
    ("grpc.so_reuseport", 0),
    # Past these, gRPC's core drops RPCs at random. Overload is for our handlers to refuse.
    ("grpc.server.max_pending_requests", 32_768),
    ("grpc.server.max_pending_requests_hard_limit", 32_768),
    # By default it also cancels, with no cause given, an RPC that we take 30 seconds to pick up.
    ("grpc.server_max_unrequested_time_in_server", 3600),
    # Callers may ping as they like, or a long and silent prefill would cost them the connection.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # Our own pings find callers that vanished without closing their connection.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_allowed_incoming_connections", 16_384),
]
# For a port that anyone may call. Without these, gRPC buffers megabytes for an RPC that is unread.
_PUBLIC_OPTIONS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 16_384)]


class Server:
    """Serves `service_name`, whose state health checks report, and any `other_names`.

    Add their servicers to `grpc`, then call `start`. `health_address` offers health alone, and
    without TLS, which the probes of Kubernetes cannot speak. An internal service, whose peers are
    trusted, passes -1 as `max_message_bytes`.
    """

    def __init__(
        self,
        service_name: str,
        address: str,
        max_message_bytes: int,
        other_names: Sequence[str] = (),
        certificates: Certificates | None = None,
        health_address: str | None = None,
        max_connection_age_seconds: float | None = None,
        interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    ) -> None:
        self._service_name = service_name
        options = [*_OPTIONS, ("grpc.max_receive_message_length", max_message_bytes)]
        if max_message_bytes > 0:
            options += _PUBLIC_OPTIONS
        if max_connection_age_seconds:
            # New RPCs then go to a new connection. The grace for open ones is left infinite.
            options.append(("grpc.max_connection_age_ms", int(max_connection_age_seconds * 1000)))
        self.grpc = grpc.aio.server(options=options, interceptors=[*interceptors, KeylessLimits()])
        self.address = listen(self.grpc, address, certificates)
        self._servers = [self.grpc]
        if health_address:
            options = [*_OPTIONS, *_PUBLIC_OPTIONS, ("grpc.max_connection_idle_ms", 60_000)]
            self._servers.append(grpc.aio.server(options=options, interceptors=[KeylessLimits()]))
            listen(self._servers[-1], health_address)
        self._health = health.aio.HealthServicer()
        self._stopping = False
        self._closing: asyncio.Task[None] | None = None
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [service_name, *other_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc, pool=_PoolWithMethods())  # type: ignore[arg-type]

    async def start(self) -> None:
        await self.set_serving(False)
        await self._set_health(["liveness", "readiness"], True)
        for server in self._servers:
            await server.start()

    async def set_serving(self, serving: bool) -> None:
        await self._set_health(["", self._service_name], serving and not self._stopping)

    async def begin_drain(self) -> None:
        """Turns health off for good, but keeps answering, so that probes can see it."""
        self._stopping = True
        await self._set_health(["", self._service_name, "readiness"], False)

    def send_callers_away(self, grace_seconds: float) -> None:
        """Has callers reconnect elsewhere for new RPCs, if health has a port that stays open."""
        if len(self._servers) > 1:
            self._closing = asyncio.create_task(self.grpc.stop(grace_seconds))

    async def stop(self) -> None:
        # Long enough for last messages to leave. A health watch never ends by itself.
        for server in self._servers:
            await server.stop(grace=1)

    async def _set_health(self, names: list[str], serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for name in names:
            await self._health.set(name, status.SERVING if serving else status.NOT_SERVING)


def listen(server: grpc.aio.Server, address: str, certificates: Certificates | None = None) -> str:
    """Returns the address with the port that it got. A Unix socket is never encrypted."""
    try:
        _check_free(address)
        if certificates and not socket_path(address):
            port = server.add_secure_port(address, certificates.server_credentials())
        else:
            port = server.add_insecure_port(address)
    except (OSError, RuntimeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot listen on {address}: {cause}.") from error
    return address if socket_path(address) else f"{address.rpartition(':')[0]}:{port}"


def _check_free(address: str) -> None:
    """gRPC hides why a bind failed, settles for one address of two, and steals a Unix socket."""
    if path := socket_path(address):
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(path) == 0:
                raise OSError(0, "Address already in use")
        return
    host, port = split_address(address)
    candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, kind, _, _, target in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(target)
        except OSError as error:
            # "localhost" may name an IPv6 address on a machine that has none.
            if len(candidates) == 1 or error.errno == errno.EADDRINUSE:
                raise


class _PoolWithMethods:
    """The default pool cannot find a method by name, which `grpcurl describe` asks for."""

    def FindFileContainingSymbol(self, symbol: str) -> FileDescriptor:
        pool = descriptor_pool.Default()
        try:
            file: FileDescriptor = pool.FindFileContainingSymbol(symbol)
        except KeyError:
            file = pool.FindMethodByName(symbol).containing_service.file
        return file

    def __getattr__(self, name: str) -> object:
        return getattr(descriptor_pool.Default(), name)
