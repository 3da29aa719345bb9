"""Sorts more rows than memory holds."""

import sqlite3
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

Row = TypeVar("Row", bound=tuple[Any, ...])


class DiskSort(Generic[Row]):
    """Uses a temporary SQLite database, which leaves no file behind even after a kill."""

    def __init__(self, row: Callable[..., Row], width: int) -> None:
        self._row = row
        self._count = 0
        columns = ", ".join(f"c{index}" for index in range(width))
        self._insert = f"INSERT INTO rows VALUES ({', '.join('?' * width)})"
        self._select = f"SELECT * FROM rows ORDER BY {columns}"
        self._database = sqlite3.connect("")
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute(f"CREATE TABLE rows ({columns})")

    def add(self, row: Row) -> None:
        self._database.execute(self._insert, row)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        return (self._row(*values) for values in self._database.execute(self._select))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()
