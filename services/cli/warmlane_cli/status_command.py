"""`warmlane status`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from warmlane_cli.ask_commands import Address
from warmlane_common.addresses import DEFAULT_ADDRESS, is_local
from warmlane_common.errors import UserError
from warmlane_common.keys import ADMIN_VARIABLE


def status(
    address: Address = DEFAULT_ADDRESS,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="As given to up, which keeps its admin key there.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show a router's tenants, engines and config problems.

    The key is WARMLANE_ADMIN_KEY, or else the one in the state folder.
    """
    from warmlane_cli import status_report
    from warmlane_cli.terminal import connect

    with connect(address, _admin_key(address, state_dir)) as client:
        state = client.status(timeout=30)
    print(status_report.as_json(state) if as_json else status_report.as_tables(state))


def _admin_key(address: str, folder: Path | None) -> str:
    from warmlane_cli.state_folder import default_state_folder, read_admin_key

    if not folder and is_local(address):  # Another machine must not be sent this one's key.
        folder = default_state_folder(address)
    if key := os.environ.get(ADMIN_VARIABLE) or (read_admin_key(folder) if folder else None):
        return key
    raise UserError(
        f"found no admin key for {address}. If it is running, set {ADMIN_VARIABLE}, or pass the "
        "--state-dir that `warmlane up` was given."
    )
