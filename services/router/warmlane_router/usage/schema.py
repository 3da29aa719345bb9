"""The ledger's tables, the same in SQLite and PostgreSQL. docs/usage.md describes them."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import BigInteger, Column, Connection, Double, Integer, MetaData, Table, Text

GROUPS = "day", "tenant", "key", "alias", "model"
_TOKENS = "prompt_tokens", "cached_prompt_tokens", "reasoning_tokens", "generated_tokens"
SUMS = "requests", "errors", *_TOKENS, "thread_seconds"

_tables = MetaData()


def _keys(*names: str) -> list[Column[Any]]:
    return [Column(name, Text, primary_key=True) for name in names]


def _columns(kind: Any, *names: str, nullable: bool = False) -> list[Column[Any]]:
    return [Column(name, kind, nullable=nullable) for name in names]


def _totals(name: str, *groups: str) -> Table:
    counts = _columns(BigInteger, "requests", "errors", *_TOKENS, "timed_prompt_tokens")
    seconds = _columns(Double, "thread_seconds", "timed_prompt_seconds")
    return Table(name, _tables, *_keys(*groups), *counts, *seconds, sqlite_with_rowid=False)


formats = Table("warmlane_format", _tables, *_keys("name"), *_columns(Integer, "version"))
requests = Table(
    "warmlane_requests",
    _tables,
    *_keys("request_id"),
    Column("time", Double, nullable=False, index=True),
    *_columns(Text, *GROUPS, "adapter", "user", "rpc", "outcome"),
    *_columns(Integer, *_TOKENS),
    *_columns(Double, "thread_seconds", "total_seconds"),
    *_columns(Double, "prompt_thread_seconds", "queued_seconds", nullable=True),
    *_columns(Double, "first_token_seconds", "score", nullable=True),
)
# Users may be nearly as many as requests, so only a report by user reads their totals.
totals = _totals("warmlane_totals", *GROUPS)
user_totals = _totals("warmlane_user_totals", *GROUPS, "user")
key_uses = Table("warmlane_key_uses", _tables, *_keys("tenant", "key"), *_columns(Double, "time"))
# When each tenant was last forgotten, for the records that some router has yet to deliver.
forgotten = Table("warmlane_forgotten", _tables, *_keys("tenant"), *_columns(Double, "time"))

# Step N turns format N into format N + 1, and format 0 is an empty database. Before you change a
# table above, give the first step a copy of the tables as they are.
MIGRATIONS: list[Callable[[Connection], None]] = [_tables.create_all]
VERSION = len(MIGRATIONS)
