"""Reads the daily totals. No report here touches the records, so their number does not matter."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, Table, case, cast, func, select

from warmlane.v1.admin_pb2 import UsageRow
from warmlane_common.errors import invalid
from warmlane_router.usage.budgets import Spending
from warmlane_router.usage.connection import Database
from warmlane_router.usage.schema import SUMS, key_uses, totals, user_totals

MAX_ROWS = 100_000


class Scope(NamedTuple):
    first_day: str
    last_day: str
    tenant: str = ""  # Empty for all.

    def within(self, table: Table) -> list[ColumnElement[bool]]:
        days = table.c.day.between(self.first_day, self.last_day)
        return [days, table.c.tenant == self.tenant] if self.tenant else [days]


def usage(database: Database, scope: Scope, groups: Sequence[str]) -> list[UsageRow]:
    table = user_totals if "user" in groups else totals
    keys = [table.c[name] for name in groups]
    with database.reading() as sql:
        rates = _seconds_per_prompt_token(sql, scope._replace(tenant=""))
        rate = case(rates, value=table.c.model, else_=0.0) if rates else 0.0
        saved = func.sum(table.c.cached_prompt_tokens * rate).label("saved_thread_seconds")
        query = select(*keys, *(_sum(table, name) for name in SUMS), saved)
        query = query.where(*scope.within(table)).group_by(*keys).limit(MAX_ROWS + 1)
        rows = [UsageRow(**row) for row in sql.execute(query).mappings()]
    if len(rows) > MAX_ROWS:
        raise invalid(f"the report has over {MAX_ROWS:,} rows. Ask for fewer days or groups.")
    return sorted(rows, key=lambda row: [getattr(row, name) for name in groups])


def spending(database: Database, tenants: Collection[str], today: str) -> Spending:
    """What those tenants have spent in this month, over all routers."""
    spent, column = Spending(), totals.c
    tokens = column.prompt_tokens - column.cached_prompt_tokens + column.generated_tokens
    query = select(column.tenant, column.day, func.sum(tokens), func.sum(column.thread_seconds))
    query = query.where(column.day >= today[:7] + "-01", column.tenant.in_(tenants))
    with database.reading() as sql:
        for tenant, day, paid, seconds in sql.execute(query.group_by(column.day, column.tenant)):
            spent.add(tenant, day, int(paid), seconds)
    return spent


def last_uses(database: Database) -> dict[tuple[str, str], float]:
    """By tenant and key name."""
    with database.reading() as sql:
        return {(tenant, key): time for tenant, key, time in sql.execute(select(key_uses))}


def _sum(table: Table, name: str) -> ColumnElement[Any]:
    """PostgreSQL would give a sum of integers as a decimal."""
    total = func.sum(column := table.c[name])
    return (cast(total, BigInteger) if isinstance(column.type, BigInteger) else total).label(name)


def _seconds_per_prompt_token(sql: Connection, scope: Scope) -> dict[str, float]:
    """What each model took to read the prompts that were not cached."""
    sums = _sum(totals, "timed_prompt_seconds"), _sum(totals, "timed_prompt_tokens")
    query = select(totals.c.model, *sums).where(*scope.within(totals)).group_by(totals.c.model)
    return {model: seconds / tokens for model, seconds, tokens in sql.execute(query) if tokens}
