"""Keeps a router's records on its own disk until the database has them."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from warmlane_router.usage.budgets import Spending
from warmlane_router.usage.connection import LedgerError, create_private
from warmlane_router.usage.records import Record

FILE = "usage-spool.sqlite"
VERSION = 1
MAX_RECORDS = 1_000_000  # About 300 MB.
MAX_HELD_RECORDS = 20_000  # About 10 MB.

# It is not synced, since it has to outlive only the process. A log would keep forgotten users.
_SET_UP = "PRAGMA synchronous = OFF; PRAGMA secure_delete = ON; PRAGMA auto_vacuum = FULL;"
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (id INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS spending (tenant, period, tokens, thread_seconds);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Spool:
    """For one thread. While its file cannot be written, it holds fewer records in memory.

    It also keeps what the tenants have spent, for a router that starts while the database is away.
    """

    def __init__(self, folder: Path) -> None:
        self.dropped = 0
        self._faults = {"filling": "", "emptying": ""}  # One may work while the other fails.
        self._path = folder / FILE
        self._connection: sqlite3.Connection | None = None
        self._held: list[Record] = []
        self._stored = 0
        self._saved_spending: list[tuple[str, str, float, float]] = []
        self._taken_up_to: int | None = None  # The last id that `oldest` gave, if it read the file.

    @property
    def problem(self) -> str:
        return self._faults["filling"] or self._faults["emptying"]

    @property
    def waiting(self) -> int:
        return self._stored + len(self._held)

    def spending(self) -> Spending:
        with self._noting_faults("emptying"), self._transaction() as sql:
            self._saved_spending = sql.execute("SELECT * FROM spending").fetchall()
        return Spending(self._saved_spending)

    def add(self, records: Sequence[Record], spending: Spending) -> int:
        """Returns how many now wait. Records that find no room are dropped, and counted."""
        self._held += records
        has_news = self._held or list(spending.rows()) != self._saved_spending
        if has_news or self.problem or not self._connection:
            self._save(list(spending.rows()))
        self.dropped += len(self._held[MAX_HELD_RECORDS:])
        del self._held[MAX_HELD_RECORDS:]
        return self.waiting

    def oldest(self, count: int) -> list[Record]:
        """They stay until `remove`. Those in memory come first, since a kill would lose them."""
        self._taken_up_to = None
        if not self._held:
            with self._noting_faults("emptying"), self._transaction() as sql:
                rows = sql.execute("SELECT * FROM records ORDER BY id LIMIT ?", (count,)).fetchall()
                records = [Record(*json.loads(text)) for _, text in rows]
                self._taken_up_to = rows[-1][0] if rows else None
                return records
        return self._held[:count]

    def remove(self, records: Sequence[Record]) -> bool:
        """Takes what `oldest` has just returned. One that was saved meanwhile will come again."""
        if self._taken_up_to is None:
            delivered = {record.request_id for record in records}
            self._held = [record for record in self._held if record.request_id not in delivered]
            return True
        with self._noting_faults("emptying"), self._transaction() as sql:
            sql.execute("DELETE FROM records WHERE id <= ?", (self._taken_up_to,))
        return bool(self._connection)  # A fault closes it.

    def forget_users(self, tenant: str) -> None:
        """Reaches only the records in the file."""
        user, owner = (f"$[{Record._fields.index(name)}]" for name in ("user", "tenant"))
        blank = (
            "UPDATE records SET record = json_set(record, ?, '') WHERE json_extract(record, ?) = ?"
        )
        with self._noting_faults("filling"), self._transaction() as sql:
            sql.execute(blank, (user, owner, tenant))

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _save(self, spending: list[tuple[str, str, float, float]]) -> None:
        with self._noting_faults("filling"), self._transaction() as sql:
            fitting = self._held[: max(0, MAX_RECORDS - self._stored)]
            rows = ((json.dumps(record, separators=(",", ":")),) for record in fitting)
            sql.executemany("INSERT INTO records (record) VALUES (?)", rows)
            sql.execute("DELETE FROM spending")
            sql.executemany("INSERT INTO spending VALUES (?, ?, ?, ?)", spending)
            sql.commit()
            del self._held[: len(fitting)]
            self._saved_spending = spending

    @contextlib.contextmanager
    def _noting_faults(self, job: str) -> Iterator[None]:
        try:
            yield
            self._faults[job] = ""
        except (sqlite3.Error, OSError, LedgerError, ValueError, TypeError) as error:
            cause = getattr(error, "strerror", None) or error
            self._faults[job] = f"cannot use {self._path}: {cause}."
            self.close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        if not self._connection:
            create_private(self._path)
            self._connection = sqlite3.connect(self._path, timeout=1)
            self._connection.executescript(_SET_UP)
            (version,) = self._connection.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise LedgerError(f"it has format {version}, and this warmlane knows {VERSION}")
            if not version:
                self._connection.executescript(_SCHEMA)
        with self._connection as sql:
            yield sql
        span = "SELECT (SELECT max(id) FROM records) - (SELECT min(id) FROM records) + 1"
        self._stored = sql.execute(span).fetchone()[0] or 0
