"""A stack's own folder. Only its owner can read it, and only one `up` can use it."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from warmlane_common.errors import UserError
from warmlane_common.text_files import read_text

# A Unix socket's whole path may have 103 bytes on macOS.
_LONGEST_SOCKET_FOLDER = 80
_ADMIN_KEY = "admin.key"


def default_state_folder(listen: str) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return home / "warmlane" / Path(listen.rpartition(":")[2]).name


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Locks the folder, gives it an admin key, and yields an owner-only folder for sockets."""
    sockets = folder.absolute() / "sockets"
    with contextlib.ExitStack() as scope:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            scope.enter_context(filelock.FileLock(folder / "lock", timeout=0))
            if not read_admin_key(folder):
                _create_admin_key(folder)
            shutil.rmtree(sockets, ignore_errors=True)
            if len(bytes(sockets)) > _LONGEST_SOCKET_FOLDER:
                sockets = Path(tempfile.mkdtemp(prefix="warmlane-", dir="/tmp"))
            sockets.mkdir(mode=0o700, exist_ok=True)
        except filelock.Timeout:
            raise UserError(
                f"another warmlane is using {folder}. Stop it, or choose another --listen "
                "and --state-dir."
            ) from None
        except OSError as error:
            raise UserError(f"cannot use state folder {folder}: {error.strerror}.") from error
        scope.callback(shutil.rmtree, sockets, ignore_errors=True)
        yield sockets


def read_admin_key(folder: Path) -> str | None:
    """None if no stack has used the folder. A key that we cannot read is a UserError."""
    path = folder / _ADMIN_KEY
    return (read_text(path).strip() or None) if os.path.exists(path) else None


def _create_admin_key(folder: Path) -> None:
    descriptor, draft = tempfile.mkstemp(dir=folder, prefix=f".{_ADMIN_KEY}.")  # Mode 0600.
    with open(descriptor, "w") as file:
        print(secrets.token_urlsafe(32), file=file, flush=True)
        os.fsync(descriptor)
    os.replace(draft, folder / _ADMIN_KEY)
