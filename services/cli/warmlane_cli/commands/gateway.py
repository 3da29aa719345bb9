"""`warmlane gateway`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from warmlane_cli.commands.connection import CaFile, Tls
from warmlane_cli.commands.serve import AllowAnonymous, check_flag, run_service, speed_up_imports
from warmlane_common.rpc.addresses import DEFAULT_ADDRESS, split_address


def gateway(
    router: Annotated[
        str, Option(metavar="ADDRESS", help="The router's HOST:PORT or unix:PATH.")
    ] = DEFAULT_ADDRESS,
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where it serves HTTP.")
    ] = "127.0.0.1:8080",
    tls: Tls = False,
    ca_file: CaFile = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="A config, for the settings that a gateway uses."),
    ] = None,
    allow_anonymous: AllowAnonymous = False,
) -> None:
    """Serve the HTTP APIs alone, in front of a router.

    --tls and --ca-file are for its connection to the router.
    """
    speed_up_imports()
    from warmlane_common.config.following import inherited_configs
    from warmlane_common.config.load import ConfigSource
    from warmlane_common.rpc.router_address import RouterAddress
    from warmlane_gateway.main import serve

    check_flag("--router", router)
    check_flag("--listen", listen, split_address)
    source = ConfigSource(config, allow_anonymous=allow_anonymous)
    (settings,) = inherited_configs() or [source.load_for_gateway()]
    run_service("gateway", serve(RouterAddress(router, tls, ca_file), listen, settings))
