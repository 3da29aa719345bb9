"""The warmer's part of a state folder, which one process at a time may open."""

import contextlib
import secrets
from pathlib import Path

import filelock
import structlog

from warmlane_common.errors import UserError
from warmlane_warmer.storage.database import CorruptError, Database
from warmlane_warmer.storage.retention import Snapshot

log = structlog.get_logger()


class Folder:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "warmer"
        self.corrupt_database = self.path / "prefixes.db.corrupt"
        self._snapshots = self.path / "snapshots"

    def open(self, scope: contextlib.ExitStack) -> Database:
        """Holds the folder until `scope` ends, and sweeps what a killed warmer left."""
        for folder in self.path.parent, self.path, self._snapshots:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.chmod(0o700)  # A copy of a state folder may have lost its modes.
        try:
            scope.enter_context(filelock.FileLock(self.path / "lock", timeout=0, mode=0o600))
        except filelock.Timeout:
            raise UserError(f"another warmer is using {self.path}.") from None
        path = self.path / "prefixes.db"
        try:
            database = Database(path)
        except CorruptError:
            log.error("database corrupt", moved_to=str(self.corrupt_database))
            path.replace(self.corrupt_database)
            self.corrupt_database.touch()  # Its retention starts now.
            path.with_name("prefixes.db-journal").unlink(missing_ok=True)
            database = Database(path)
        scope.callback(database.close)
        for unfinished in self._snapshots.glob("*.unfinished"):
            unfinished.unlink()
        return database

    def snapshots(self) -> list[Snapshot]:
        found = []
        for path in self._snapshots.glob("*.kv"):
            if len(parts := path.stem.split("-")) == 3 and path.is_file():
                stat = path.stat()
                found.append(Snapshot(parts[0], parts[1], parts[2], stat.st_size, stat.st_mtime))
        return found

    def path_of(self, snapshot: Snapshot) -> Path:
        return self._snapshots / f"{'-'.join(snapshot[:3])}.kv"

    def unfinished_path(self) -> Path:
        return self._snapshots / f"{secrets.token_hex(8)}.unfinished"
