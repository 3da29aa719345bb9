"""Certificates that follow their files, so that they rotate without a restart."""

import asyncio
import contextlib
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import grpc
import structlog

from warmlane_common.errors import UserError
from warmlane_common.files import read_text
from warmlane_common.rpc.addresses import socket_path

log = structlog.get_logger()

# Peers are dialled by IP address, so this is the name that their certificates are checked for.
INTERNAL_NAME = "warmlane.internal"
_POLL_SECONDS = 0.5


def files_in(folder: Path) -> tuple[Path, Path, Path]:
    """The certificate, its key and the authorities, as Kubernetes mounts a TLS secret."""
    return folder / "tls.crt", folder / "tls.key", folder / "ca.crt"


class Pems(NamedTuple):
    certificate: bytes
    key: bytes
    authorities: bytes | None


class Certificates:
    """A certificate and its key. With `ca_file`, for mutual TLS between our services."""

    def __init__(self, cert_file: Path, key_file: Path, ca_file: Path | None = None) -> None:
        self._cert_file, self._key_file, self._ca_file = cert_file, key_file, ca_file
        self._refusal = ""
        self.pems = self._read()
        self._check()

    @classmethod
    def in_folder(cls, folder: Path) -> "Certificates":
        return cls(*files_in(folder))

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        """Reloads the files if they have changed and are valid. Logs each fault once."""
        try:
            if (pems := self._read()) != self.pems:
                # A file that is being written may be valid, and yet lack half of its certificates.
                await asyncio.sleep(_POLL_SECONDS / 2)
                if self._read() != pems:
                    return
                self._check()
                if self._read() != pems:  # OpenSSL read them for itself.
                    return
                self.pems = pems
                log.info("certificate reloaded", file=str(self._cert_file))
            self._refusal = ""
        except UserError as error:
            if str(error) != self._refusal:
                log.error("certificate refused, so the old one stays", problem=str(error))
            self._refusal = str(error)

    def server_credentials(self) -> grpc.ServerCredentials:
        offered = self.pems

        def changed() -> grpc.ServerCertificateConfiguration | None:
            """gRPC calls it before each handshake, on a thread of its own."""
            nonlocal offered
            earlier, offered = offered, self.pems
            return None if offered is earlier else _for_server(offered)

        return grpc.dynamic_ssl_server_credentials(
            _for_server(offered),
            changed,  # type: ignore[arg-type]
            require_client_authentication=bool(self._ca_file),
        )

    def channel_credentials(self) -> grpc.ChannelCredentials:
        """These never change: a channel that must follow the files has to be replaced."""
        certificate, key, authorities = self.pems
        return grpc.ssl_channel_credentials(authorities, key, certificate)

    def _read(self) -> Pems:
        authorities = _read_pem(self._ca_file, "CERTIFICATE") if self._ca_file else None
        certificate = _read_pem(self._cert_file, "CERTIFICATE")
        return Pems(certificate, _read_pem(self._key_file, "PRIVATE KEY"), authorities)

    def _check(self) -> None:
        """Tries a TLS handshake in memory. gRPC would report no fault until a peer connected."""
        server = self._context(ssl.PROTOCOL_TLS_SERVER)
        client = self._context(ssl.PROTOCOL_TLS_CLIENT)
        if self._ca_file:
            server.verify_mode = ssl.CERT_REQUIRED
        else:  # Only callers know which name and which authority they expect.
            client.check_hostname = False
            client.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        try:
            _shake_hands(client, server)
        except ssl.SSLError as error:
            cause = (getattr(error, "verify_message", None) or _reason(error)).rstrip(".")
            needs = (
                f" It must be signed by an authority in {self._ca_file}, name {INTERNAL_NAME}, "
                "and allow both server and client use."
            )
            raise UserError(
                f"peers would refuse {self._cert_file}: {cause}.{needs if self._ca_file else ''}"
            ) from None

    def _context(self, protocol: int) -> ssl.SSLContext:
        def ask_password() -> NoReturn:  # OpenSSL would ask on the terminal.
            raise UserError(f"{self._key_file} is encrypted. Save it without a passphrase.")

        context = ssl.SSLContext(protocol)
        trusted = self._ca_file or self._cert_file
        try:
            context.load_verify_locations(trusted)
        except OSError as error:
            raise UserError(f"cannot load {trusted}: {_reason(error)}.") from None
        try:
            context.load_cert_chain(self._cert_file, self._key_file, ask_password)
        except OSError as error:
            pair = f"{self._cert_file} and {self._key_file}"
            raise UserError(f"{pair} are not a pair: {_reason(error)}.") from None
        return context


def _read_pem(path: Path, kind: str) -> bytes:
    text = read_text(path)
    if f"{kind}-----" not in text:
        raise UserError(f"{path} holds no {kind.lower()} in PEM format.")
    if text.count("-----BEGIN") != text.count("-----END"):
        raise UserError(f"{path} is cut short.")
    return text.encode()


def _for_server(pems: Pems) -> grpc.ServerCertificateConfiguration:
    pairs = [(pems.key, pems.certificate)]
    return grpc.ssl_server_certificate_configuration(pairs, pems.authorities)


def _shake_hands(client: ssl.SSLContext, server: ssl.SSLContext) -> None:
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, False, INTERNAL_NAME), server.wrap_bio(up, down, True)
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()


def _reason(error: OSError) -> str:
    return (getattr(error, "reason", None) or "it cannot be parsed").lower().replace("_", " ")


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


def current_pems() -> Pems | None:
    """This process's internal certificates. The value is replaced whenever their files change."""
    return _certificates.pems if _certificates else None
