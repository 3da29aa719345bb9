import asyncio
import contextlib
import itertools
import sqlite3
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy

from tests.router.configs import config
from warmlane_router.usage import reports, spool, writes
from warmlane_router.usage.budgets import Spending, longest_spent, refusal
from warmlane_router.usage.connection import FILE, Database
from warmlane_router.usage.ledger import Ledger
from warmlane_router.usage.offline import forget_offline
from warmlane_router.usage.records import Record

CONFIG = config({"web": {"tokens_per_month": 100}})
IDS = map(str, itertools.count())


def ledger_in(folder, database_folder=None):
    return Ledger(Database(None, database_folder or folder), folder, lambda: CONFIG)


def serve(ledger, requests, **fields):
    for _ in range(requests):
        day = ledger.now().date().isoformat()
        ledger.add(Record(next(IDS), time.time(), day, "web", generated_tokens=10, **fields))


def spent(ledger):
    (budget,) = ledger.budgets("web", CONFIG.tenants["web"])
    return budget.spent


def stored(ledger):
    rows = reports.usage(ledger.database, reports.Scope("2000", "9999"), ["user"])
    return {row.user: row.requests for row in rows}


def test_budgets_reset_at_midnight_in_their_time_zone_and_the_later_reset_is_named():
    budgets = {"tokens_per_day": 10, "thread_hours_per_month": 1}
    settings, spending = config({"web": budgets}).tenants["web"], Spending()
    spending.add("web", "2027-03-27", 10, 3599)

    def spent_on(day):
        now = datetime(2027, 3, day, 23, tzinfo=ZoneInfo("Europe/Berlin"))
        budget = longest_spent(spending.budgets("web", settings, now))
        return budget and refusal("web", budget, now)

    assert spent_on(27).retry_seconds == 3600 and not spent_on(28)
    spending.add("web", "2027-03-01", 0, 1)
    assert "month). The budget resets at 2027-04-01T00:00:00+02:00." in str(spent_on(27))
    assert spent_on(27).retry_seconds == 4 * 86_400  # The clocks go forward in between.


async def test_routers_see_their_own_spending_at_once_and_each_others_after_a_delivery(tmp_path):
    one, other = (ledger_in(tmp_path / name, tmp_path) for name in "ab")
    serve(one, 3)
    serve(other, 1)
    assert (spent(one), spent(other)) == (30, 10)
    for ledger in one, other, one:
        await ledger.flush()
    assert (spent(one), spent(other)) == (40, 40)


async def test_a_restart_while_the_database_is_away_loses_and_forgives_nothing(tmp_path):
    serve(first := ledger_in(tmp_path), 2)
    await first.close()
    (tmp_path / FILE).rename(tmp_path / "away")
    (tmp_path / FILE).write_text("not a database" * 100)
    await (killed := ledger_in(tmp_path)).open()
    serve(killed, 1200, user="ann")
    await killed.flush()
    assert killed.problems() == ["the database fails: file is not a database."]
    await (third := ledger_in(tmp_path)).open()
    assert (spent(third), third.waiting) == (12_020, 1200)
    (tmp_path / "away").replace(tmp_path / FILE)
    await third.flush()
    assert stored(third) == {"": 2, "ann": 1200}
    assert (spent(third), third.waiting, third.problems()) == (12_020, 0, [])


async def test_records_wait_while_the_databases_disk_is_full(tmp_path):
    await (ledger := ledger_in(tmp_path)).flush()
    pages = [1]  # SQLite then allows no more than it has.

    @sqlalchemy.event.listens_for(ledger.database._engine, "begin")
    def limit(sql):
        sql.connection.execute(f"PRAGMA max_page_count = {pages[0]}")

    serve(ledger, 300)
    await ledger.flush()
    assert ledger.waiting == 300 and "disk is full" in ledger.fault
    pages[0] = 10_000
    await ledger.flush()
    assert stored(ledger) == {"": 300}


async def test_a_spool_that_cannot_be_written_is_reported_and_records_still_arrive(tmp_path):
    (tmp_path / "file").touch()
    serve(ledger := ledger_in(tmp_path / "file/spool", tmp_path), 1100)
    await ledger.flush()
    assert stored(ledger) == {"": 1100} and "Not a directory" in ledger.problems()[0]


def test_a_full_spool_keeps_the_oldest_and_counts_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_RECORDS", 3)
    monkeypatch.setattr(spool, "MAX_HELD_RECORDS", 2)
    waiting, kept = spool.Spool(tmp_path), []
    for n in range(7):
        waiting.add([Record(str(n), 1, "day", "web")], Spending())
    assert (waiting.waiting, waiting.dropped) == (5, 2)
    while records := waiting.oldest(2):
        kept += (record.request_id for record in records)
        waiting.remove(records)
    assert sorted(kept) == list("01234")


async def test_a_full_spool_is_emptied_even_if_requests_keep_ending(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_RECORDS", 3)
    (tmp_path / FILE).write_text("not a database" * 100)
    serve(ledger := ledger_in(tmp_path), 3)
    await ledger.flush()
    (tmp_path / FILE).unlink()
    serve(ledger, 1)
    await ledger.flush()
    assert (stored(ledger), ledger.waiting, spent(ledger)) == ({"": 4}, 0, 40)


async def test_a_request_that_ends_during_a_delivery_is_spent_once(tmp_path, monkeypatch):
    ledger, loop, add = ledger_in(tmp_path), asyncio.get_running_loop(), writes.add

    async def end_a_request():
        serve(ledger, 1)
        await ledger._save()

    def add_slowly(*arguments):
        monkeypatch.setattr(writes, "add", add)
        asyncio.run_coroutine_threadsafe(end_a_request(), loop).result()
        add(*arguments)

    monkeypatch.setattr(writes, "add", add_slowly)
    serve(ledger, 600)
    await ledger._deliver()
    assert spent(ledger) == 6010


async def test_a_spool_is_delivered_after_a_restart_with_no_budgets_and_no_traffic(tmp_path):
    spool.Spool(tmp_path).add([Record("1", time.time(), "2027-01-01", "web")], Spending())
    ledger = Ledger(Database(None, tmp_path), tmp_path, lambda: config({"web": {}}))
    await ledger.flush()
    assert stored(ledger) == {"": 1}


async def test_deleting_a_damaged_spool_ends_its_problem(tmp_path):
    (tmp_path / spool.FILE).write_text("not a database" * 100)
    await (ledger := ledger_in(tmp_path)).flush()
    assert "not a database" in ledger.problems()[0]
    (tmp_path / spool.FILE).unlink()
    await ledger.flush()
    assert ledger.problems() == []


def test_a_spool_that_takes_records_but_cannot_give_them_back_keeps_its_problem(tmp_path):
    (waiting := spool.Spool(tmp_path)).add([Record("1", 1, "day", "web")], Spending())
    with contextlib.closing(sqlite3.connect(tmp_path / spool.FILE)) as file, file:
        file.execute("UPDATE records SET record = 'damaged'")
    assert waiting.oldest(1) == []
    waiting.add([Record("2", 1, "day", "web")], Spending())
    assert waiting.problem


@pytest.mark.parametrize(("tenant", "user"), [("web", ""), ("other", "zebracanary")])
def test_forgetting_reaches_the_spool_of_a_stopped_router(tmp_path, tenant, user):
    spool.Spool(tmp_path).add([Record("1", 1, "day", "web", user="zebracanary")], Spending())
    forget_offline(tmp_path, tenant)
    assert spool.Spool(tmp_path).oldest(1)[0].user == user
    assert (b"zebracanary" in (tmp_path / spool.FILE).read_bytes()) == bool(user)
