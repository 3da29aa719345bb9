"""`warmlane up`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from warmlane_cli.commands.serve import (
    AllowAnonymous,
    ConfigFile,
    DefaultModel,
    Listen,
    check_flag,
    run_service,
    speed_up_imports,
)
from warmlane_common.rpc.addresses import split_address


def up(
    model: DefaultModel = None,
    listen: Listen = None,
    http: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Also serve the HTTP APIs of TGI and OpenAI there."),
    ] = None,
    config: ConfigFile = None,
    state_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="This stack's own folder. [default: ~/.local/state/warmlane/PORT]",
        ),
    ] = None,
    engines: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=64,
            help="Engines for each model that does not say. [default: one per NUMA node]",
        ),
    ] = None,
    allow_anonymous: AllowAnonymous = False,
    sample: Annotated[
        bool, Option("--sample", help="Once serving, stream a sample answer.")
    ] = False,
) -> None:
    """Run a router, its engines and a warmer in the foreground."""
    speed_up_imports()
    from warmlane_cli.supervisor.stack import run_stack
    from warmlane_common.config.load import ConfigSource

    check_flag("--http", http, split_address)
    source = ConfigSource(config, model, listen, allow_anonymous)
    run_service("up", run_stack(source, state_dir, engines, http, sample))
