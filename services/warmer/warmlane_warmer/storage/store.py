"""Stores what the warmer has learned. If the disk fails, it reports that and uses memory."""

import asyncio
import contextlib
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import structlog

from warmlane_common.config.schema import Config
from warmlane_common.errors import UserError
from warmlane_warmer.storage import retention
from warmlane_warmer.storage.database import Database
from warmlane_warmer.storage.folder import Folder
from warmlane_warmer.storage.prefixes import Key, Prefix, Use
from warmlane_warmer.storage.retention import Snapshot
from warmlane_warmer.storage.snapshot_file import UnfinishedFile
from warmlane_warmer.tenants import cache_of

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
log = structlog.get_logger()

_REOPEN_SECONDS = 10.0
_disk_thread = ThreadPoolExecutor(1, "disk")


def on_disk_thread(
    work: Callable[[*Arguments], Result], *arguments: *Arguments
) -> "asyncio.Future[Result]":
    """Runs `work` after all earlier work has ended, even if that was cancelled while running."""
    return asyncio.wrap_future(_disk_thread.submit(work, *arguments))


class Store:
    """Only the disk thread runs its methods. Attributes are replaced whole, so any may read."""

    def __init__(self, state_dir: Path) -> None:
        self.folder = Folder(state_dir)
        self.prefixes: Mapping[Key, Prefix] = {}  # Hottest first.
        self.snapshots: list[Snapshot] = []
        self.ranks: Mapping[str, float] = {}  # By id, of the prefixes that are on disk.
        self.problem = ""
        self._scope = contextlib.ExitStack()
        self._database: Database | None = None
        self._reopen_at = 0.0

    def try_open(self) -> None:
        if not self._database and time.monotonic() >= self._reopen_at:
            with contextlib.suppress(UserError), self._guard():
                self._open()

    def update(self, config: Config, now: float, uses: Iterable[Use] = ()) -> None:
        """Records `uses`, and deletes what has expired or what `config` no longer allows."""
        self.try_open()
        prefixes = dict(self.prefixes)
        for use in uses:
            known = prefixes.get(use.key) or Prefix(secrets.token_hex(8), *use)
            prefixes[use.key] = known.after(use)
        self.prefixes = {p.key: p for p in retention.kept(prefixes.values(), config, now)}
        stored = [p for p in self.prefixes.values() if cache_of(config, p.key.tenant) == "disk"]
        self.ranks = {prefix.id: prefix.rank for prefix in stored}
        if database := self._database:
            with contextlib.suppress(UserError), self._guard():
                # Snapshots go first: on a full disk, that makes room for the journal.
                budget_bytes = config.warming.disk_budget
                self.delete(retention.over_budget(self.snapshots, self.ranks, budget_bytes))
                database.replace(stored)
                self._report(self._expire_corrupt(now - config.warming.retention))

    def erase(self, tenant: str) -> int:
        """Returns how many prefixes it had. Raises UserError if some may be left on disk."""
        erased = self._drop(tenant)
        if self._database or self.folder.path.exists():
            with self._guard():
                database = self._database or self._open()
                erased |= self._drop(tenant)
                others = [p for p in database.prefixes.values() if p.key.tenant != tenant]
                ids = {prefix.id for prefix in others}
                self.delete([s for s in self.snapshots if s.prefix_id not in ids])
                self.folder.corrupt_database.unlink(
                    missing_ok=True
                )  # It may hold this tenant's text.
                database.replace(others)
                database.scrub()
        return len(erased)

    def make_room(self, new: Snapshot, served_layout_tags: Set[str], budget_bytes: int) -> bool:
        if not self._database or new.prefix_id not in self.ranks:
            return False
        victims = retention.room_for(
            new, self.snapshots, self.ranks, served_layout_tags, budget_bytes
        )
        self.delete(victims or [])
        return victims is not None

    def commit(self, unfinished: UnfinishedFile, new: Snapshot) -> bool:
        """False if its prefix has gone since the file was begun."""
        if not self._database or new.prefix_id not in self.ranks:
            return False
        unfinished.commit(path := self.folder.path_of(new))
        self.snapshots = [*self.snapshots, new._replace(size_bytes=path.stat().st_size)]
        return True

    def delete(self, snapshots: list[Snapshot]) -> None:
        for snapshot in snapshots:
            self.folder.path_of(snapshot).unlink(missing_ok=True)
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot not in snapshots]

    def close(self) -> None:
        self._database = None
        self._scope.close()

    def _open(self) -> Database:
        self._database = self.folder.open(self._scope)
        self.prefixes = {p.key: p for p in self._database.prefixes.values()} | dict(self.prefixes)
        self.snapshots = self.folder.snapshots()
        return self._database

    def _drop(self, tenant: str) -> set[Key]:
        dropped = {key: p.id for key, p in self.prefixes.items() if key.tenant == tenant}
        self.prefixes = {key: p for key, p in self.prefixes.items() if key not in dropped}
        self.ranks = {id_: rank for id_, rank in self.ranks.items() if id_ not in dropped.values()}
        return set(dropped)

    def _expire_corrupt(self, before: float) -> str:
        """Returns the problem, for as long as the file is there."""
        path = self.folder.corrupt_database
        if path.exists() and path.stat().st_mtime < before:
            path.unlink()
        return f"the database was corrupt. It is now {path}, which you may delete." * path.exists()

    def _report(self, problem: str) -> None:
        if problem and problem != self.problem:
            log.error("store failed", problem=problem)
        self.problem = problem

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """After any fault the folder is opened afresh, since it may have changed under us."""
        try:
            yield
        except (OSError, sqlite3.Error, UserError) as error:
            self.close()
            self._reopen_at = time.monotonic() + _REOPEN_SECONDS
            cause = f"cannot use {self.folder.path}: {getattr(error, 'strerror', error)}."
            self._report(str(error) if isinstance(error, UserError) else cause)
            raise UserError(self.problem) from error


def erase_offline(state_dir: Path, tenant: str) -> int:
    """For when no warmer runs. Returns how many prefixes it had, or raises UserError."""
    with contextlib.closing(Store(state_dir)) as store:
        return store.erase(tenant)
