"""Serves HTTP until told to stop."""

import asyncio
import contextlib
import functools
import logging
import os
import ssl

import grpc
import structlog
from aiohttp import web

from warmlane_common import lifecycle, machine
from warmlane_common.config.following import decision_in
from warmlane_common.config.schema import Config
from warmlane_common.errors import UserError
from warmlane_common.rpc.addresses import split_address
from warmlane_common.rpc.router_address import RouterAddress
from warmlane_gateway.access import Access
from warmlane_gateway.app import create_app
from warmlane_gateway.connections import Connections
from warmlane_gateway.https import Https
from warmlane_gateway.router import Router, connect

log = structlog.get_logger()

_LAST_EVENT_SECONDS = 2.0  # Time to send an error to streams that outlast the router's drain.
_NEVER_SECONDS = 365 * 86_400.0


async def serve(address: RouterAddress, listen: str, config: Config) -> None:
    """Uses only the config's `tls`, `allow_anonymous`, `cors_origins` and `drain_timeout`."""
    https = Https(config.tls) if config.tls else None
    access = Access(listen, config.allow_anonymous, config.cors_origins)
    stop = lifecycle.stop_on_signal()
    machine.allow_many_connections()
    # aiohttp would log a traceback for each malformed request. Our own bugs are logged in app.py.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    async with connect(address) as router:
        await _check_exposure(router, access)
        runner = web.AppRunner(
            create_app(router, access),
            handler_cancellation=True,  # A dropped connection cancels its RPCs.
            shutdown_timeout=_NEVER_SECONDS,
        )
        await runner.setup()
        listener, bound = await _listen(runner, listen, https.context if https else None)
        log.info("gateway listening", address=bound, tls=bool(https), router=address.address)
        lifecycle.tell_supervisor(bound)
        lifecycle.follow_orders(functools.partial(_obey, access))
        async with asyncio.TaskGroup() as group:
            rotation = group.create_task(https.follow() if https else asyncio.sleep(0))
            await stop.wait()
            rotation.cancel()
        log.info("gateway draining")
        listener.close()
        # `up` enforces drain_timeout itself, since it may have changed after we started.
        supervised = lifecycle.SUPERVISED in os.environ
        with contextlib.suppress(TimeoutError):
            seconds = None if supervised else config.drain_timeout + _LAST_EVENT_SECONDS
            await asyncio.wait_for(runner.cleanup(), seconds)


def _obey(access: Access, order: lifecycle.Order) -> None:
    if isinstance(config := decision_in(order), Config):
        access.allow_anonymous, access.origins = config.allow_anonymous, config.cors_origins


async def _check_exposure(router: Router, access: Access) -> None:
    with contextlib.suppress(grpc.RpcError):  # If the router is not up yet, each request checks.
        if access.exposure and not await router.demands_keys():
            raise UserError(access.exposure)


async def _listen(
    runner: web.AppRunner, address: str, tls: ssl.SSLContext | None
) -> tuple[asyncio.Server, str]:
    """Also returns the address with the port that it got."""
    host, port = split_address(address)
    assert runner.server
    try:
        listener = await Connections(runner.server).listen(host, port, tls)
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0  # asyncio's message repeats the address.
        cause = os.strerror(number) if number > 0 else getattr(error, "strerror", None) or error
        raise UserError(f"cannot listen on {address}: {cause}.") from error
    return listener, f"{address.rpartition(':')[0]}:{listener.sockets[0].getsockname()[1]}"
