"""`warmlane forget`."""

import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from warmlane_cli.commands import connection
from warmlane_cli.commands.connection import CaFile, OptionalAddress, StateDir, Tls
from warmlane_common.errors import UserError, quote
from warmlane_common.rpc.addresses import split_address
from warmlane_common.rpc.router_address import NoRouter, RouterAddress

if TYPE_CHECKING:
    from warmlane.v1.admin_pb2 import ForgetTenantResponse

_TIMEOUT_SECONDS = 120


def forget(
    tenant: Annotated[str, Argument(metavar="TENANT", help="Its name, now or in an old config.")],
    address: OptionalAddress = None,
    state_dir: StateDir = None,
    tls: Tls = False,
    ca_file: CaFile = None,
) -> None:
    """Delete a tenant's prompts everywhere, and its user values from the ledger.

    The key is as for status. If no router answers, the state folder is cleared instead.
    """
    if not (tenant and tenant.isascii()):
        raise UserError(f"no tenant can be called {quote(tenant)}.")
    address, folder = connection.locate(address, state_dir)
    at_address = f" at {address}" if address else ""
    router = None if address is None else connection.route(address, folder, tls, ca_file)
    if router and (done := _ask_router(tenant, router, connection.admin_key(folder))):
        deleted = done.stored_prefixes
        counts = f"Engines cleared: {done.engines}. Stored prefixes deleted: {deleted}"
    elif folder and folder.is_dir():
        deleted = _erase_folder(tenant, folder, at_address)
        counts = f"No router answers{at_address}. Prefixes deleted from {folder}: {deleted}"
    else:
        raise UserError(
            f"no router answers{at_address}, and there is no state folder"
            f"{f' {folder}' if folder else ''}. Pass --address or --state-dir."
        )
    print(f"Forgot tenant {quote(tenant)}. {counts}.")
    if not deleted:
        advice = "Check its spelling and case against `warmlane status`."
        print(f"warning: no prompt was stored under that name. {advice}", file=sys.stderr)


def _ask_router(
    tenant: str, router: RouterAddress, key: str | None
) -> "ForgetTenantResponse | None":
    """Returns None if nothing listens at the router's address."""
    try:
        with connection.connect(router, key or "") as client:
            return client.forget_tenant(tenant, timeout=_TIMEOUT_SECONDS)
    except NoRouter:
        try:
            socket.create_connection(split_address(router.address), timeout=1).close()
        except (OSError, ValueError):
            return None
        raise  # After a failed TLS handshake, say, the router is up and still has the prompts.


def _erase_folder(tenant: str, folder: Path, at_address: str) -> int:
    import filelock

    from warmlane_cli.supervisor import state_folder
    from warmlane_router.usage.offline import forget_offline
    from warmlane_warmer.storage.store import erase_offline

    try:
        # The lock fails if a stack is running, whose warmer would relearn from its engines.
        with state_folder.lock(folder):
            forget_offline(folder, tenant)
            return erase_offline(folder, tenant)
    except filelock.Timeout:
        raise UserError(
            f"a warmlane is using {folder}, but no router answers{at_address}. "
            "Pass its --address, or retry."
        ) from None
    except OSError as error:
        raise state_folder.unusable(folder, error) from error
