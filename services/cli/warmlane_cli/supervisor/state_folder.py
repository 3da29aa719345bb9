"""A stack's own folder. Only its owner can read it, and only one `up` can use it."""

import contextlib
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from warmlane_common.errors import UserError
from warmlane_common.files import read_text
from warmlane_common.rpc.addresses import socket_path

# A Unix socket's whole path may have 103 bytes on macOS.
_LONGEST_SOCKET_FOLDER = 80
_ADMIN_KEY = "admin.key"
_ADDRESS = "address"
_SOCKETS = "sockets"
WEIGHTS = "weights"  # Packed ones, which engines share while they run.
ROUTER_SOCKET = "router.sock"


def default_state_folder(listen: str) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return home / "warmlane" / Path(listen.rpartition(":")[2]).name


def lock(folder: Path) -> filelock.BaseFileLock:
    """Entering it raises filelock.Timeout while a stack runs there."""
    return filelock.FileLock(folder / "lock", timeout=0)


def unusable(folder: Path, error: OSError) -> UserError:
    return UserError(f"cannot use state folder {folder}: {error.strerror}.")


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Locks the folder, gives it an admin key, and yields an owner-only folder for sockets."""
    with contextlib.ExitStack() as scope:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            scope.enter_context(lock(folder))
            (folder / _ADDRESS).unlink(missing_ok=True)
            if not read_admin_key(folder):
                _write_line(folder / _ADMIN_KEY, secrets.token_urlsafe(32))
            sockets = entry = folder.resolve() / _SOCKETS
            if entry.is_symlink():
                entry.unlink()
            for stale in entry, folder / WEIGHTS:
                shutil.rmtree(stale, ignore_errors=True)
            if len(bytes(sockets)) > _LONGEST_SOCKET_FOLDER:
                sockets = Path(tempfile.mkdtemp(prefix="warmlane-", dir="/tmp"))
                entry.symlink_to(sockets)
                scope.callback(entry.unlink, missing_ok=True)
            sockets.mkdir(mode=0o700, exist_ok=True)
        except filelock.Timeout:
            raise UserError(
                f"another warmlane is using {folder}. Stop it, or choose another --listen "
                "and --state-dir."
            ) from None
        except OSError as error:
            raise unusable(folder, error) from error
        scope.callback(shutil.rmtree, sockets, ignore_errors=True)
        yield sockets


def is_intact(folder: Path) -> bool:
    """Whether a claimed folder still has its sockets, through which restarted services link up."""
    return os.path.isdir(folder / _SOCKETS)


def read_admin_key(folder: Path) -> str | None:
    """None if no stack has used the folder. A key that we cannot read or send is a UserError."""
    path = folder / _ADMIN_KEY
    damaged = UserError(f"{path} is damaged. Delete it, and `warmlane up` makes a new key.")
    try:
        key = read_text(path).strip() if os.path.exists(path) else ""
    except UserError as error:
        raise (error if isinstance(error.__cause__, OSError) else damaged) from None
    if not re.fullmatch(r"[ -~]{0,1000}", key):
        raise damaged
    return key or None


def router_socket(folder: Path) -> str | None:
    """The address at which this machine can reach the folder's router without TLS."""
    path = folder / _SOCKETS / ROUTER_SOCKET
    return f"unix:{path.resolve()}" if os.path.exists(path) else None


def record_address(folder: Path, address: str) -> None:
    path = socket_path(address)
    _write_line(folder / _ADDRESS, f"unix:{Path(path).absolute()}" if path else address)


def running_address(folder: Path) -> str | None:
    """None unless a stack is running there: after it ends, another program may take its port."""
    if not os.path.exists(folder / _ADDRESS):
        return None
    try:
        with lock(folder):
            return None
    except filelock.Timeout:
        return read_text(folder / _ADDRESS).strip() or None
    except OSError as error:
        raise unusable(folder, error) from error


def _write_line(path: Path, line: str) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")  # Mode 0600.
    with open(descriptor, "wb") as file:
        file.write(os.fsencode(f"{line}\n"))
        file.flush()
        os.fsync(descriptor)
    os.replace(draft, path)
