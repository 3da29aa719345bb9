"""`warmlane forget`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from warmlane_cli.commands.ask import CaFile, Tls
from warmlane_cli.commands.status import Address, StateDir, admin_key, locate, no_admin_key, route
from warmlane_common.errors import UserError, quote

if TYPE_CHECKING:
    from warmlane.v1.admin_pb2 import ForgetTenantResponse
    from warmlane_common.rpc.router_address import RouterAddress

_TIMEOUT_SECONDS = 120


def forget(
    tenant: Annotated[str, Argument(metavar="TENANT", help="Its name, now or in an old config.")],
    address: Address = None,
    state_dir: StateDir = None,
    tls: Tls = False,
    ca_file: CaFile = None,
) -> None:
    """Delete a tenant's cached and stored prompts everywhere.

    The key is as for status. If no router answers, the state folder is cleared instead.
    """
    if not (tenant and tenant.isascii()):
        raise UserError(f"no tenant can be called {quote(tenant)}.")
    address, folder = locate(address, state_dir)
    at_address = f" at {address}" if address else ""
    router = None if address is None else route(address, folder, tls, ca_file)
    if router and (done := _ask_router(tenant, router, admin_key(folder))):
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
        print(f"warning: nothing was stored under that name. {advice}", file=sys.stderr)


def _ask_router(
    tenant: str, router: "RouterAddress", key: str | None
) -> "ForgetTenantResponse | None":
    """None if no router answers."""
    from warmlane_cli.commands.terminal import NoRouter, WrongKey, connect

    try:
        with connect(router, key or "") as client:
            return client.forget_tenant(tenant, timeout=_TIMEOUT_SECONDS)
    except NoRouter:
        return None
    except WrongKey as error:
        raise no_admin_key(router.address) from error


def _erase_folder(tenant: str, folder: Path, at_address: str) -> int:
    import filelock

    from warmlane_cli.supervisor import state_folder
    from warmlane_warmer.storage.store import erase_offline

    try:
        # A stack that is running has engines, from which its warmer would learn it all again.
        with state_folder.lock(folder):
            return erase_offline(folder, tenant)
    except filelock.Timeout:
        raise UserError(
            f"a warmlane is using {folder}, but no router answers{at_address}. "
            "Pass its --address, or retry."
        ) from None
    except OSError as error:
        raise state_folder.unusable(folder, error) from error
