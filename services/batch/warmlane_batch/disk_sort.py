"""Sorts more rows than memory holds."""

import sqlite3
from collections.abc import Iterator
from typing import Generic, NamedTuple, Self, TypeVar

from warmlane_common.errors import UserError

Row = TypeVar("Row", bound=NamedTuple)


class DiskSort(Generic[Row]):
    """Uses a temporary SQLite database, which leaves no file behind even after a kill."""

    def __init__(self, row: type[Row]) -> None:
        self.count = 0
        self._row = row
        columns = ", ".join(f"c{index}" for index in range(len(row._fields)))
        self._insert = f"INSERT INTO rows VALUES ({', '.join('?' * len(row._fields))})"
        self._select = f"SELECT * FROM rows ORDER BY {columns}"
        self._database = sqlite3.connect("")
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute(f"CREATE TABLE rows ({columns})")

    def add(self, row: Row) -> None:
        self._database.execute(self._insert, row)
        self.count += 1

    def __iter__(self) -> Iterator[Row]:
        return map(self._row._make, self._database.execute(self._select))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        self._database.close()
        if isinstance(error, sqlite3.OperationalError):
            raise UserError(f"cannot sort the lines: {error}. Set TMPDIR to a folder with room.")
