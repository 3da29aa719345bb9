"""`warmlane forget`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument

from warmlane_cli.status_command import Address, StateDir, admin_key, locate, no_admin_key
from warmlane_common.errors import UserError, quote

if TYPE_CHECKING:
    from warmlane.v1.admin_pb2 import ForgetTenantResponse

_TIMEOUT_SECONDS = 120


def forget(
    tenant: Annotated[str, Argument(metavar="TENANT", help="Its name, now or in an old config.")],
    address: Address = None,
    state_dir: StateDir = None,
) -> None:
    """Delete a tenant's cached and stored prompts everywhere.

    The key is as for status. If no router answers, the state folder is cleared instead.
    """
    if not (tenant and tenant.isascii()):
        raise UserError(f"no tenant can be called {quote(tenant)}.")
    address, folder = locate(address, state_dir)
    at_address = f" at {address}" if address else ""
    if address is not None and (done := _ask_router(tenant, address, admin_key(folder))):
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


def _ask_router(tenant: str, address: str, key: str | None) -> "ForgetTenantResponse | None":
    """None if no router answers."""
    import grpc
    from grpc_status import rpc_status

    from warmlane.v1 import admin_pb2, admin_pb2_grpc

    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):  # gRPC's own error would quote it.
        raise UserError("an admin key is one line of ASCII characters.")
    with grpc.insecure_channel(address) as channel:
        try:
            return admin_pb2_grpc.AdminServiceStub(channel).ForgetTenant(
                admin_pb2.ForgetTenantRequest(tenant=tenant),
                timeout=_TIMEOUT_SECONDS,
                metadata=(("authorization", f"Bearer {key}".strip()),),
            )
        except grpc.RpcError as error:
            from_router = rpc_status.from_call(cast(grpc.Call, error))
            if error.code() is grpc.StatusCode.UNAVAILABLE and not from_router:
                return None
            if error.code() is grpc.StatusCode.UNAUTHENTICATED and not key:
                raise no_admin_key(address) from error
            raise UserError(f"{error.code().name}: {error.details()}") from error


def _erase_folder(tenant: str, folder: Path, at_address: str) -> int:
    import filelock

    from warmlane_cli import state_folder
    from warmlane_warmer.store import erase_offline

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
