"""Finds the engines behind `dns:NAME:PORT`, and follows them as they come and go."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence

import structlog

from warmlane_common.rpc.addresses import dns_target

log = structlog.get_logger()

_RESOLVE_SECONDS = 2.0
_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)

Resolver = Callable[[str, socket.AddressFamily], Awaitable[list[str]]]


async def _ask_system(name: str, family: socket.AddressFamily) -> list[str]:
    loop = asyncio.get_running_loop()
    records = await loop.getaddrinfo(name, None, family=family, type=socket.SOCK_STREAM)
    return [str(target[0]) for *_, target in records]


async def follow_engines(
    targets: Sequence[str], on_change: Callable[[list[str]], None], resolver: Resolver = _ask_system
) -> None:
    """Reports every address that `targets` stand for: now, and after each change."""
    names = {target: name for target in targets if (name := dns_target(target))}
    found = {target: [] if target in names else [target] for target in targets}

    def report() -> None:
        on_change(list(dict.fromkeys(address for each in found.values() for address in each)))

    async def follow(target: str, name: str, port: int) -> None:
        logged: list[str] | OSError | None = None
        while True:
            try:
                addresses = [f"{host}:{port}" for host in await _hosts(name, resolver)]
            except OSError as error:
                if not isinstance(logged, OSError):
                    log.warning("DNS failed, so engines stay", name=name, cause=error.strerror)
                logged = error
            else:
                if addresses != logged:
                    note = log.info if addresses else log.warning
                    note("engines resolved", name=name, addresses=addresses)
                    # An empty answer may be a DNS fault, so it does not retire the engines.
                    found[target], logged = addresses or found[target], addresses
                    report()
            await asyncio.sleep(_RESOLVE_SECONDS)

    if len(names) < len(found):
        report()
    await asyncio.gather(*(follow(target, *name) for target, name in names.items()))


async def _hosts(name: str, resolver: Resolver) -> list[str]:
    """Returns addresses of one family only, so that a dual-stack engine is not counted twice."""
    for family, form in (socket.AF_INET, "{}"), (socket.AF_INET6, "[{}]"):
        try:
            return sorted({form.format(host) for host in await resolver(name, family)})
        except socket.gaierror as error:
            if error.errno not in _NO_SUCH_NAME:
                raise
    return []  # As for a headless Service that has no pods.
