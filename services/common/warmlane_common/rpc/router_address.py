"""The router that a command calls, and what to say when it cannot."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from warmlane.client import AsyncClient, Client
from warmlane_common.errors import UserError

AnyClient = TypeVar("AnyClient", Client, AsyncClient)


@dataclass(frozen=True)
class RouterAddress:
    address: str
    tls: bool = False
    ca_file: Path | None = None

    def open(self, kind: type[AnyClient], api_key: str | None) -> AnyClient:
        try:
            return kind(self.address, api_key, tls=self.tls, ca_file=self.ca_file)
        except ValueError as error:
            raise UserError(str(error)) from error

    def tls_fault(self, details: str) -> str:
        """What the details of a call that reached no router say about TLS, or "" if nothing."""
        subject = f"the certificate of {self.address}"
        if refused := re.search(r"CERTIFICATE_VERIFY_FAILED(: [^:]+)?", details):
            return f"{subject} is not trusted{refused[1] or ''}. Name its authority in --ca-file."
        if re.search("Hostname Verification|Peer name", details):
            return f"{subject} is for another name. Call it by one that it lists."
        if "WRONG_VERSION_NUMBER" in details:
            return f"{self.address} does not speak TLS. Leave out --tls and --ca-file."
        hung_up = re.search("failed to connect.*(Socket closed|reset by peer|Broken pipe)", details)
        if hung_up and not (self.tls or self.ca_file):
            return f"{self.address} hangs up at once. If it has TLS, pass --tls or --ca-file."
        return ""
