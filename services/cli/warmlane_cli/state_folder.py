"""A stack's own folder. Only its owner can read it, and only one `up` can use it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from warmlane_common.errors import UserError

# A Unix socket's whole path may have 103 bytes on macOS.
_LONGEST_SOCKET_FOLDER = 80


def default_state_folder(listen: str) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return home / "warmlane" / Path(listen.rpartition(":")[2]).name


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Locks the state folder, and yields an empty, owner-only folder for sockets."""
    sockets = folder.absolute() / "sockets"
    with contextlib.ExitStack() as scope:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            scope.enter_context(filelock.FileLock(folder / "lock", timeout=0))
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
