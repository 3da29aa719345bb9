"""Keeps other machines and web pages from reaching a router that asks for no keys."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from warmlane_common.rpc.addresses import is_local


@dataclass
class Access:
    listen: str
    allow_anonymous: bool
    origins: Collection[str] = ()  # Of the web pages that may call.

    @property
    def exposure(self) -> str:
        """Why this address is unsafe unless the router asks for keys, or "" if it is safe."""
        if self.allow_anonymous or is_local(self.listen):
            return ""
        return (
            f"anyone who can reach {self.listen} could use it, since there are no tenants. "
            "Add a [tenants.NAME] table, or set allow_anonymous."
        )

    def objection(self, headers: Mapping[str, str]) -> str:
        """Why this request is unsafe unless the router asks for keys, or "" if it is safe."""
        # Any page can have its visitor's browser post to a port of the visitor's own machine.
        if "Origin" in headers and headers["Origin"] not in self.origins:
            return (
                "requests from web pages are refused, since there are no tenants. "
                "List this one's origin in cors_origins."
            )
        # A page whose own name resolves to 127.0.0.1 sends no Origin with a GET.
        host = headers.get("Host", "localhost")
        if not (self.allow_anonymous or self.exposure or is_local(host) or is_local(f"{host}:80")):
            return (
                "the Host header must name a loopback address, since there are no tenants. "
                "Add a [tenants.NAME] table, or set allow_anonymous."
            )
        return self.exposure
