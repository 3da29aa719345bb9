"""Transactions on the ledger's database, which is SQLite or PostgreSQL."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy
from sqlalchemy import Connection, Table, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from warmlane_common.config.database import OFF, database_url
from warmlane_common.config.schema import UsageSettings
from warmlane_common.errors import UserError
from warmlane_router.usage.schema import MIGRATIONS, VERSION, formats

FILE = "usage.sqlite"
# A network that drops packets must end in an error. A URL's own values override these.
_POSTGRES_OPTIONS = {"connect_timeout": "5", "tcp_user_timeout": "30000", "keepalives_idle": "10"}
# A router that freezes while it has the write lock must not keep it from the others.
_POSTGRES_LIMITS = (
    "SELECT set_config('idle_in_transaction_session_timeout', '10s', true), "
    "set_config('statement_timeout', '100s', true)"
)


class LedgerError(Exception):
    """The database or the spool failed. The message is for operators."""


class Database:
    """Any thread may use it. It connects and migrates when it is first used."""

    def __init__(self, url: str | None, folder: Path) -> None:
        """Without a PostgreSQL `url`, it is a file in `folder`."""
        self.is_shared = url is not None
        self._path = folder / FILE
        self._is_current = False
        if url is None:
            self._engine = sqlalchemy.create_engine(
                sqlalchemy.URL.create("sqlite", database=str(self._path))
            )
            sqlalchemy.event.listen(self._engine, "connect", _set_up_sqlite)
        else:
            self._engine = sqlalchemy.create_engine(_postgres_url(url), pool_pre_ping=True)

    def insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """Both kinds have the same methods for a conflict."""
        return postgresql.insert(table) if self.is_shared else sqlite.insert(table)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Connection]:
        """Raises LedgerError."""
        try:
            if not self._is_current:
                self._migrate()
            with self._engine.begin() as sql:
                if self.is_shared:
                    sql.exec_driver_sql(_POSTGRES_LIMITS)
                yield sql
        except (SQLAlchemyError, OSError) as error:
            self._is_current = False  # It may come back empty.
            # Further lines, and SQLAlchemy's own text, may quote a row.
            raise LedgerError(str(getattr(error, "orig", error)).partition("\n")[0]) from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        """One writer at a time, over all routers, so that none can deadlock with another."""
        with self.reading() as sql:
            _lock(sql)
            yield sql

    def scrub(self) -> None:
        """Empties SQLite's log, which holds the earlier contents of changed rows."""
        if not self.is_shared:
            with self.reading() as sql:
                if sql.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
                    raise LedgerError("a report is still reading it")

    def close(self) -> None:
        self._engine.dispose()

    def _migrate(self) -> None:
        if not self.is_shared:
            create_private(self._path)
        with self._engine.begin() as sql:
            formats.create(sql, checkfirst=True)
            if sql.scalar(select(formats.c.version)) != VERSION:
                first = self.insert(formats).values(name="ledger", version=0)
                sql.execute(first.on_conflict_do_nothing())
                for step in MIGRATIONS[_lock(sql) :]:
                    step(sql)
                sql.execute(update(formats).values(version=VERSION))
        self._is_current = True


def open_database(settings: UsageSettings, folder: Path) -> Database | None:
    """None if the ledger is off. It raises UserError for a bad URL, and does not connect yet."""
    if settings.database == OFF:
        return None
    return Database(database_url(settings.database) if settings.database else None, folder)


def create_private(path: Path) -> None:
    """SQLite gives the files beside it the same mode."""
    if not path.exists():  # Closing a file would release this process's locks on it.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)


def _lock(sql: Connection) -> int:
    """Takes the write lock, and returns the database's format."""
    touch = update(formats).values(version=formats.c.version).returning(formats.c.version)
    version: int = sql.execute(touch).scalar_one()
    if version > VERSION:
        raise LedgerError(f"it has format {version}, and this warmlane knows format {VERSION}")
    return version


def _set_up_sqlite(connection: Any, _: object) -> None:
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON;")


def _postgres_url(text: str) -> sqlalchemy.URL:
    try:
        url = sqlalchemy.make_url(text)
    except (ArgumentError, ValueError):
        url = None
    if not url or url.drivername not in ("postgres", "postgresql"):
        raise UserError("usage.database should be postgresql://USER:PASSWORD@HOST:PORT/NAME.")
    # The rest of the password would be taken for the host or the name, which faults quote.
    if "@" in f"{url.host}{url.database}":
        raise UserError("usage.database has an @ too many. In a password, write it as %40.")
    return url.set(drivername="postgresql+psycopg", query={**_POSTGRES_OPTIONS, **url.query})
