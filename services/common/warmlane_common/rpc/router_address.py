"""The router that a command or the gateway connects to, and why an RPC to it failed."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from warmlane_common.errors import UserError

if TYPE_CHECKING:  # `--help` imports this module, and gRPC is slow to import.
    from warmlane.client import AsyncClient, Client, WarmlaneError

AnyClient = TypeVar("AnyClient", "Client", "AsyncClient")

OVERSIZED = "the request is larger than the router accepts. Shorten it."


class NoRouter(UserError):
    """No connection could be made. A router that is connected but frozen does not count."""


@dataclass(frozen=True)
class RouterAddress:
    address: str
    tls: bool = False
    ca_file: Path | None = None

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.ca_file) and not self.address.startswith("unix:")

    def open(self, kind: type[AnyClient], api_key: str | None) -> AnyClient:
        try:
            return kind(self.address, api_key, tls=self.tls, ca_file=self.ca_file)
        except ValueError as error:
            raise UserError(str(error)) from error

    def explain(self, error: "WarmlaneError") -> UserError:
        if error.code.name == "UNAUTHENTICATED":
            return UserError(f"set WARMLANE_API_KEY to a key that {self.address} knows.")
        if error.reason or error.code.name not in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
            return UserError(str(error))
        cause = textwrap.shorten(error.message.rpartition("last error: ")[2], 250)
        advice = (
            "It must have TLS, with a certificate for this name from an authority in --ca-file."
            if self.uses_tls
            else "If it has TLS, pass --tls or --ca-file."
        )
        kind = NoRouter if error.code.name == "UNAVAILABLE" else UserError
        return kind(
            f"no router answers at {self.address} ({cause}). "
            f"Start one with `warmlane up`, or check the address. {advice}"
        )


def is_oversized(error: "WarmlaneError") -> bool:
    """Whether gRPC dropped a request far over the limit, so that the router gave no reason."""
    return error.code.name == "RESOURCE_EXHAUSTED" and "larger than max" in error.message
