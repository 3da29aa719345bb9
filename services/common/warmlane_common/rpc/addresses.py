"""Where a service listens: HOST:PORT, or unix:PATH. Engines may also be dns:NAME:PORT."""

import ipaddress
import re

DEFAULT_ADDRESS = "127.0.0.1:50051"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65_535:
        raise ValueError(f'should be HOST:PORT, such as "{DEFAULT_ADDRESS}"')
    return host.strip("[]"), int(port)


def socket_path(address: str) -> str | None:
    return address.removeprefix("unix:") if address.startswith("unix:") else None


def dns_target(address: str) -> tuple[str, int] | None:
    if not address.startswith("dns:"):
        return None
    if not re.fullmatch(r"dns:([\w-]{1,63}\.)*[\w-]{1,63}\.?:\d+", address, re.ASCII):
        raise ValueError('should be dns:NAME:PORT, such as "dns:engines.example.com:50052"')
    return split_address(address.removeprefix("dns:"))


def is_local(address: str) -> bool:
    """Whether only this machine can reach it."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost" or bool(socket_path(address))


def check_address(address: str) -> str:
    if not socket_path(address):
        split_address(address)
    return address
