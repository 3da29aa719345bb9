"""`warmlane status`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from warmlane_cli.commands.ask import CaFile, Tls
from warmlane_common.config.keys import ADMIN_VARIABLE
from warmlane_common.errors import UserError
from warmlane_common.rpc.addresses import DEFAULT_ADDRESS, is_local

if TYPE_CHECKING:
    from warmlane_common.rpc.router_address import RouterAddress

Address = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT",
        envvar="WARMLANE_ADDRESS",
        help=f"The router to call. [default: that of --state-dir, or {DEFAULT_ADDRESS} without it]",
    ),
]
StateDir = Annotated[
    Path | None,
    Option(metavar="DIR", help="As given to up, which keeps its address and admin key there."),
]


def status(
    address: Address = None,
    state_dir: StateDir = None,
    tls: Tls = False,
    ca_file: CaFile = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show a router's tenants, engines, hot prefixes and problems.

    The key is WARMLANE_ADMIN_KEY, or else the one in the state folder.
    """
    from warmlane_cli.commands import status_report
    from warmlane_cli.commands.terminal import connect

    address, folder = locate(address, state_dir)
    if address is None:
        raise UserError(
            f"found no running warmlane in {folder}. Start one with `warmlane up`, or pass "
            "--address."
        )
    if not (key := admin_key(folder)):
        raise no_admin_key(address)
    with connect(route(address, folder, tls, ca_file), key) as client:
        state = client.status(timeout=30)
    print(status_report.as_json(state) if as_json else status_report.as_tables(state))


def locate(address: str | None, folder: Path | None) -> tuple[str | None, Path | None]:
    """Finds a stack's address from its folder, or the reverse, so that no other gets its key."""
    from warmlane_cli.supervisor.state_folder import default_state_folder, running_address

    if folder:
        return (running_address(folder) if address is None else address), folder
    address = DEFAULT_ADDRESS if address is None else address
    return address, (default_state_folder(address) if is_local(address) else None)


def route(address: str, folder: Path | None, tls: bool, ca_file: Path | None) -> "RouterAddress":
    """The stack that runs in `folder` is called on its socket, whatever the TLS of its port."""
    from warmlane_cli.supervisor.state_folder import router_socket, running_address
    from warmlane_common.rpc.router_address import RouterAddress

    if folder and (socket := router_socket(folder)) and running_address(folder) == address:
        return RouterAddress(socket)
    return RouterAddress(address, tls, ca_file)


def admin_key(folder: Path | None) -> str | None:
    from warmlane_cli.supervisor.state_folder import read_admin_key

    return os.environ.get(ADMIN_VARIABLE) or (read_admin_key(folder) if folder else None)


def no_admin_key(address: str) -> UserError:
    return UserError(
        f"found no admin key for {address}. If it is running, set {ADMIN_VARIABLE}, or pass the "
        "--state-dir that `warmlane up` was given."
    )
