"""The learned prefixes in SQLite. docs/warming.md describes the format."""

import math
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from google.protobuf.message import DecodeError

from warmlane.v1.inference_pb2 import GenerateRequest
from warmlane_common.errors import UserError
from warmlane_warmer.storage.prefixes import Key, Prefix

VERSION = 1
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE prefixes (
  id TEXT PRIMARY KEY, tenant TEXT NOT NULL, model TEXT NOT NULL, tokens INTEGER NOT NULL,
  heat REAL NOT NULL, used_at REAL NOT NULL, request BLOB NOT NULL
);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_COLUMN_TYPES = [str, str, str, int, float, float, bytes]
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class CorruptError(Exception):
    pass


class Database:
    """Uses a rollback journal, since a write-ahead log would keep deleted text on disk."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            path.touch(mode=0o600)  # SQLite gives the journal the same mode.
        self._connection = sqlite3.connect(path, timeout=1)
        try:
            self.prefixes = {prefix.id: prefix for prefix in self._load(path)}
        except BaseException as error:
            self.close()
            # An error without a code is from text that is not UTF-8, and would quote it.
            if isinstance(error, sqlite3.Error | UnicodeError) and (
                getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE
            ):
                raise CorruptError from None
            raise

    def close(self) -> None:
        self._connection.close()

    def replace(self, prefixes: Iterable[Prefix]) -> None:
        """Makes these its whole content, in one transaction that writes only the difference."""
        old, new = self.prefixes, {prefix.id: prefix for prefix in prefixes}
        with self._connection as sql:
            for gone in old.keys() - new.keys():
                sql.execute("DELETE FROM prefixes WHERE id = ?", (gone,))
            for p in new.values():
                if p.id not in old:
                    tenant, model, request = p.key
                    row = (p.id, tenant, model, p.tokens, p.heat, p.used_at, request)
                    sql.execute("INSERT INTO prefixes VALUES (?, ?, ?, ?, ?, ?, ?)", row)
                elif p != old[p.id]:
                    sql.execute(
                        "UPDATE prefixes SET tokens = ?, heat = ?, used_at = ? WHERE id = ?",
                        (p.tokens, p.heat, p.used_at, p.id),
                    )
        self.prefixes = new

    def scrub(self) -> None:
        """Rewrites the file, so that no page keeps a stale copy of a row that has moved."""
        self._connection.execute("VACUUM")

    def _load(self, path: Path) -> list[Prefix]:
        sql = self._connection
        sql.executescript("PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;")
        (version,) = sql.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise UserError(
                f"{path} has format {version}, and this warmlane reads format {VERSION}. "
                "Upgrade warmlane, or delete the file."
            )
        if not version:
            sql.executescript(_SCHEMA)
        if sql.execute("PRAGMA quick_check").fetchone() != ("ok",):
            raise CorruptError
        return [_to_prefix(row) for row in sql.execute("SELECT * FROM prefixes")]


def _to_prefix(row: tuple[str, str, str, int, float, float, bytes]) -> Prefix:
    if [type(value) for value in row] != _COLUMN_TYPES:
        raise CorruptError
    prefix_id, tenant, model, tokens, heat, used_at, request = row
    in_range = 0 < tokens < 2**31 and 0 < heat < math.inf and 0 < used_at < 2**35
    if not (in_range and prefix_id.isalnum()):
        raise CorruptError
    try:
        GenerateRequest.FromString(request)
    except DecodeError:
        raise CorruptError from None
    return Prefix(prefix_id, Key(tenant, model, request), tokens, heat, used_at)
