"""Every change that is made to the ledger. Each may be repeated, and raises LedgerError."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection, Table, delete, func, literal, select, update
from sqlalchemy.dialects import postgresql, sqlite

from warmlane_router.usage.connection import Database
from warmlane_router.usage.records import Record
from warmlane_router.usage.schema import GROUPS, forgotten, key_uses, requests, totals, user_totals

PRUNED_AT_ONCE = 10_000


def add(database: Database, records: Sequence[Record]) -> None:
    """Only a record whose request id is new is added to the totals, in the same transaction."""
    with database.writing() as sql:
        erased: dict[str, float] = dict(sql.execute(select(forgotten)).all())
        by_id = {
            r.request_id: r._replace(user="") if r.time <= erased.get(r.tenant, 0) else r
            for r in records
        }
        insert = database.insert(requests).on_conflict_do_nothing().returning(requests.c.request_id)
        new_ids = sql.scalars(insert, [record._asdict() for record in by_id.values()])
        if new := [by_id[request_id] for request_id in new_ids]:
            _fold(database, sql, totals, new)
            _fold(database, sql, user_totals, new)
            _note_keys(database, sql, new)


def score(database: Database, tenant: str, request_id: str, value: float) -> bool:
    """Returns whether the tenant has such a record."""
    its_own = requests.c.request_id == request_id, requests.c.tenant == tenant
    with database.writing() as sql:
        return bool(sql.execute(update(requests).where(*its_own).values(score=value)).rowcount)


def prune(database: Database, before: float) -> bool:
    """Deletes some of the records that are older. Returns whether more are left."""
    old = select(requests.c.request_id).where(requests.c.time < before).limit(PRUNED_AT_ONCE)
    with database.writing() as sql:
        deleted = sql.execute(delete(requests).where(requests.c.request_id.in_(old)))
        return deleted.rowcount == PRUNED_AT_ONCE


def forget_users(database: Database, tenant: str, now: float) -> None:
    """What the tenant's users have used stays in its totals, under no user."""
    groups = [user_totals.c[name] for name in GROUPS]
    sums = [func.sum(column) for column in user_totals.c if not column.primary_key]
    named = user_totals.c.tenant == tenant, user_totals.c.user != ""
    merged = select(*groups, literal(""), *sums).where(*named).group_by(*groups)
    with database.writing() as sql:
        mark = database.insert(forgotten).values(tenant=tenant, time=now)
        sql.execute(mark.on_conflict_do_update(index_elements=["tenant"], set_={"time": now}))
        its_own = requests.c.tenant == tenant, requests.c.user != ""
        sql.execute(update(requests).where(*its_own).values(user=""))
        sql.execute(_adding(database.insert(user_totals).from_select(list(user_totals.c), merged)))
        sql.execute(delete(user_totals).where(*named))
    database.scrub()


def _fold(database: Database, sql: Connection, table: Table, records: Sequence[Record]) -> None:
    names = table.primary_key.columns.keys()
    groups: dict[tuple[str, ...], dict[str, float]] = defaultdict(lambda: defaultdict(int))
    for record in records:
        sums = groups[tuple(getattr(record, name) for name in names)]
        for name, amount in record.sums().items():
            sums[name] += amount
    rows = [dict(zip(names, group, strict=True), **sums) for group, sums in groups.items()]
    sql.execute(_adding(database.insert(table)), rows)


def _adding(insert: sqlite.Insert | postgresql.Insert) -> sqlite.Insert | postgresql.Insert:
    """Adds a row's sums to those of its group, if the table has that group already."""
    columns = insert.table.c
    sums = {c.name: c + insert.excluded[c.name] for c in columns if not c.primary_key}
    groups = [column for column in columns if column.primary_key]
    return insert.on_conflict_do_update(index_elements=groups, set_=sums)


def _note_keys(database: Database, sql: Connection, records: Sequence[Record]) -> None:
    latest = {(r.tenant, r.key): r.time for r in sorted(records, key=lambda r: r.time)}
    insert = database.insert(key_uses)
    newer = insert.on_conflict_do_update(
        index_elements=["tenant", "key"],
        set_={"time": insert.excluded.time},
        where=insert.excluded.time > key_uses.c.time,
    )
    sql.execute(newer, [{"tenant": t, "key": k, "time": at} for (t, k), at in latest.items()])
