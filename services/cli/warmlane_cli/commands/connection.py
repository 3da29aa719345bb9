"""How a command finds its router and connects to it, and the flags that say where it is."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from warmlane_common.config.keys import ADMIN_VARIABLE
from warmlane_common.errors import UserError
from warmlane_common.rpc.addresses import DEFAULT_ADDRESS, is_local
from warmlane_common.rpc.router_address import RouterAddress

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from warmlane.client import Client

Address = Annotated[
    str, Option(metavar="HOST:PORT", envvar="WARMLANE_ADDRESS", help="The router to call.")
]
Tls = Annotated[
    bool, Option("--tls", envvar="WARMLANE_TLS", help="Use TLS, with the system's authorities.")
]
CaFile = Annotated[
    Path | None,
    Option(metavar="FILE", envvar="WARMLANE_CA_FILE", help="Use TLS, with those in a PEM file."),
]
ModelName = Annotated[str, Option(metavar="NAME", help="Which model, if not the default one.")]
OptionalAddress = Annotated[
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


@contextlib.contextmanager
def connect(router: RouterAddress, admin_key: str | None = None) -> Iterator["Client"]:
    """Yields a client, and turns a failed RPC into a UserError. The default key is a tenant's."""
    from warmlane.client import Client, WarmlaneError

    key = os.environ.get("WARMLANE_API_KEY") if admin_key is None else admin_key
    try:
        with router.open(Client, key) as client:
            yield client
    except UnicodeError as error:
        raise UserError("the text is not valid UTF-8.") from error
    except WarmlaneError as error:
        if error.code.name == "UNAUTHENTICATED" and admin_key is not None:
            raise UserError(str(error)) if admin_key else no_admin_key(router.address) from error
        raise router.explain(error) from error


def as_operator(
    address: str | None,
    folder: Path | None,
    tls: bool,
    ca_file: Path | None,
    takes_tenant_key: bool = False,
) -> contextlib.AbstractContextManager["Client"]:
    """Connects with the admin key. With `takes_tenant_key`, it falls back to a tenant's."""
    address, folder = locate(address, folder)
    if address is None:
        raise UserError(
            f"found no running warmlane in {folder}. Start one with `warmlane up`, or pass "
            "--address."
        )
    key = admin_key(folder)
    if not key and takes_tenant_key and not (key := os.environ.get("WARMLANE_API_KEY")):
        raise UserError(f"{no_admin_key(address)} For a tenant's own usage, set WARMLANE_API_KEY.")
    if not key:
        raise no_admin_key(address)
    return connect(route(address, folder, tls, ca_file), key)


def locate(address: str | None, folder: Path | None) -> tuple[str | None, Path | None]:
    """Finds a stack's address from its state folder, or the reverse.

    The two must belong together, or the folder's admin key would be sent to another router.
    """
    from warmlane_cli.supervisor.state_folder import default_state_folder, running_address

    if folder:
        return (running_address(folder) if address is None else address), folder
    address = DEFAULT_ADDRESS if address is None else address
    return address, (default_state_folder(address) if is_local(address) else None)


def route(address: str, folder: Path | None, tls: bool, ca_file: Path | None) -> RouterAddress:
    """Prefers the Unix socket of the stack that runs in `folder`, which needs no TLS flags."""
    from warmlane_cli.supervisor.state_folder import router_socket, running_address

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


def as_json(response: "Message") -> str:
    from google.protobuf.json_format import MessageToJson

    return MessageToJson(
        response, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
