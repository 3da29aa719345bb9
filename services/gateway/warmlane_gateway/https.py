"""TLS for the HTTP port, with a certificate that rotates as the router's does."""

import asyncio
import contextlib
import ssl

from warmlane_common.config.schema import TlsSettings
from warmlane_common.rpc.tls import Certificates

_POLL_SECONDS = 0.5


class Https:
    def __init__(self, settings: TlsSettings) -> None:
        self._settings = settings
        self._certificates = Certificates(*settings.files)
        self._newest = self._load()
        self.context = self._load()
        self.context.sni_callback = self._use_newest  # Called too if the client names no server.

    async def follow(self) -> None:
        loaded = self._certificates.pems
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._certificates.refresh()
            if self._certificates.pems is not loaded:
                with contextlib.suppress(OSError):  # The files changed again after the check.
                    self._newest, loaded = self._load(), self._certificates.pems

    def _use_newest(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._newest

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._settings.cert_file, self._settings.key_file, password="")
        return context
