"""`warmlane router` and `warmlane warmer`, and what all commands that run a service share."""

import gc
import importlib
import os
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated

from typer import Option

from warmlane_common.errors import UserError, quote
from warmlane_common.rpc.addresses import (
    DEFAULT_ADDRESS,
    check_address,
    dns_target,
    socket_path,
)

ConfigFile = Annotated[Path | None, Option(metavar="FILE", help="A TOML config.")]
DefaultModel = Annotated[
    str | None,
    Option(
        metavar="SOURCE",
        help='The model called "default": a .gguf path, a folder, or ORG/REPO[@REVISION][:QUANT].',
    ),
]
Listen = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT", help=f"Overrides the config's listen. [default: {DEFAULT_ADDRESS}]"
    ),
]
AllowAnonymous = Annotated[
    bool,
    Option("--allow-anonymous", help="With no tenants, serve callers beyond loopback too."),
]
Engines = Annotated[
    list[str] | None,
    Option(
        metavar="ADDRESS",
        help="An engine's HOST:PORT or unix:PATH, or dns:NAME:PORT for every address of NAME. "
        "Repeatable. Required.",
    ),
]
InternalTls = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        envvar="WARMLANE_INTERNAL_TLS",
        help="Mutual TLS between services, with the tls.crt, tls.key and ca.crt in DIR.",
    ),
]
HealthListen = Annotated[
    str | None, Option(metavar="HOST:PORT", help="A port with health checks alone, without TLS.")
]


def router(
    engine: Engines = None,
    warmer: Annotated[
        str | None, Option(metavar="ADDRESS", help="A warmer's HOST:PORT or unix:PATH.")
    ] = None,
    valkey: Annotated[
        str | None,
        Option(
            metavar="URL",
            envvar="WARMLANE_VALKEY",
            help="Where routers share limits: valkey://HOST:PORT, or valkeys:// for TLS.",
        ),
    ] = None,
    config: ConfigFile = None,
    model: DefaultModel = None,
    listen: Listen = None,
    allow_anonymous: AllowAnonymous = False,
    internal_tls: InternalTls = None,
    health_listen: HealthListen = None,
    local_listen: Annotated[
        str | None,
        Option(metavar="unix:PATH", help="A socket with the same API and keys, and no TLS."),
    ] = None,
    state_dir: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where it keeps usage records. [default: as for up]"),
    ] = None,
) -> None:
    """Run a router alone, in front of engines that you start."""
    speed_up_imports()
    from warmlane_cli.supervisor.state_folder import default_state_folder
    from warmlane_common.config.following import inherited_configs
    from warmlane_common.config.load import ConfigSource
    from warmlane_router.main import Network, serve

    _require_engine("router", engine)
    check_flag("--warmer", warmer)
    check_flag("--local-listen", local_listen, _check_socket)
    check_flag("--health-listen", health_listen)
    source = ConfigSource(config, model, listen, allow_anonymous)
    network = Network(engine or [], warmer, valkey, internal_tls, health_listen, local_listen)
    inherited = inherited_configs()
    folder = state_dir or default_state_folder(source.load().listen)
    run_service("router", serve(source, inherited, network, folder), internal_tls)


def warmer(
    state_dir: Annotated[Path, Option(metavar="DIR", help="Where it keeps what it learns.")],
    listen: Annotated[str, Option(metavar="ADDRESS", help="HOST:PORT or unix:PATH.")],
    engine: Engines = None,
    config: ConfigFile = None,
    model: DefaultModel = None,
    internal_tls: InternalTls = None,
    health_listen: HealthListen = None,
) -> None:
    """Run a warmer alone, with the config and the engines of your router."""
    speed_up_imports()
    from warmlane_common.config.following import inherited_configs
    from warmlane_common.config.load import ConfigSource
    from warmlane_warmer.main import serve

    _require_engine("warmer", engine)
    check_flag("--listen", listen)
    check_flag("--health-listen", health_listen)
    source = ConfigSource(config, model, allow_anonymous=True)  # Only a router checks that.
    main = serve(source, inherited_configs(), state_dir, listen, engine or [], health_listen)
    run_service("warmer", main, internal_tls)


def _require_engine(service: str, addresses: list[str] | None) -> None:
    from warmlane_common.lifecycle import SUPERVISED

    if not addresses and SUPERVISED not in os.environ:
        raise UserError(
            f"a {service} needs an engine. Pass --engine ADDRESS, or use `warmlane up`."
        )
    for address in addresses or []:
        check_flag("--engine", address)


def _check_socket(address: str) -> None:
    if not socket_path(address):
        raise ValueError("should be unix:PATH")


def check_flag(
    flag: str, address: str | None, check: Callable[[str], object] = check_address
) -> None:
    if address is None:
        return
    try:
        if not (flag == "--engine" and dns_target(address)):
            check(address)
    except ValueError as error:
        raise UserError(f"{flag} is {quote(address)}, but {error}.") from None


def speed_up_imports() -> None:
    """Call it before a service's imports, which are most of its start, and then `run_service`."""
    gc.disable()  # Imports make many objects, and little garbage.
    if "rich" not in sys.modules:
        # structlog imports rich if it can, for a kind of traceback that we never show.
        sys.modules["rich"] = None  # type: ignore[assignment]
        importlib.import_module("structlog")
        del sys.modules["rich"]


def run_service(
    service: str, main: Coroutine[None, None, None], internal_tls: Path | None = None
) -> None:
    import asyncio
    import contextlib

    from warmlane_cli.supervisor.process import as_child
    from warmlane_common.allocator import return_freed_memory
    from warmlane_common.rpc import tls
    from warmlane_common.telemetry.logs import configure_logs
    from warmlane_common.telemetry.setup import telemetry

    async def run() -> None:
        with tls.using(internal_tls):
            await main

    return_freed_memory()
    configure_logs(service)
    with contextlib.closing(main), as_child(), telemetry(service):
        gc.freeze()  # Or each full collection would hold the loop while it walks every module.
        gc.enable()
        asyncio.run(run())
