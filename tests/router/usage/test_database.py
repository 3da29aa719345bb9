"""The same stories in SQLite and in PostgreSQL."""

import contextlib
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy import func, select, update

from warmlane_common.errors import RequestError, UserError
from warmlane_router.usage import comparison, reports, schema, writes
from warmlane_router.usage.connection import FILE, Database, LedgerError
from warmlane_router.usage.records import Record
from warmlane_router.usage.reports import Scope

DECEMBER = Scope("2026-12-01", "2026-12-31")
NOON = 1_796_212_800.0  # Of 2026-12-02.


@pytest.fixture(params=["sqlite", "postgres"])
def connect(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param != "sqlite" else None
    with contextlib.ExitStack() as scope:
        yield lambda: scope.enter_context(contextlib.closing(Database(url, tmp_path)))


@pytest.fixture
def database(connect):
    return connect()


def record(number, **fields):
    return Record(f"{number:032x}", NOON, "2026-12-02", "web", model="chat")._replace(**fields)


def summed(database, *groups, measure="requests", scope=DECEMBER):
    rows = reports.usage(database, scope, groups)
    return {"/".join(getattr(row, g) for g in groups): getattr(row, measure) for row in rows}


def test_routers_that_repeat_and_race_count_each_request_once(connect):
    draws = random.Random(1)
    records = [
        record(n, tenant=draws.choice("abc"), user=draws.choice("xy"), generated_tokens=n)
        for n in range(300)
    ]

    def deliver(seed):
        database, mixed = connect(), random.Random(seed).sample(records * 2, 600)
        while mixed:
            with contextlib.suppress(LedgerError):  # Two may create the tables at the same time.
                writes.add(database, mixed[:50])
                del mixed[:50]

    with ThreadPoolExecutor() as routers:
        list(routers.map(deliver, range(3)))
    for group in "tenant", "user", "day":
        tokens = summed(connect(), group, measure="generated_tokens")
        assert tokens == {
            name: sum(r.generated_tokens for r in records if getattr(r, group) == name)
            for name in {getattr(r, group) for r in records}
        }


def test_a_report_covers_its_days_and_its_tenant(database):
    days = "2026-11-30", "2026-12-01", "2026-12-31", "2027-01-01"
    writes.add(
        database, [record(n, day=day, prompt_tokens=2**31 - 1) for n, day in enumerate(days)]
    )
    writes.add(
        database, [record(9, tenant="a'; --", outcome="NO_ENGINE"), record(8, outcome="CANCELLED")]
    )
    assert summed(database, "tenant", measure="prompt_tokens") == {"a'; --": 0, "web": 2**32 - 2}
    assert summed(database, "tenant", measure="errors") == {"a'; --": 1, "web": 0}
    assert summed(database, "day", scope=DECEMBER._replace(tenant="a'; --")) == {"2026-12-02": 1}


def test_a_report_with_too_many_rows_is_refused(database, monkeypatch):
    monkeypatch.setattr(reports, "MAX_ROWS", 2)
    writes.add(database, [record(n, user=str(n)) for n in range(3)])
    with pytest.raises(RequestError, match="over 2 rows"):
        summed(database, "user")


def test_cached_tokens_are_valued_at_what_their_model_took_for_long_prompts(database):
    cold = record(1, tenant="other", prompt_tokens=100, prompt_thread_seconds=2)
    warm = record(2, prompt_tokens=501, cached_prompt_tokens=500, prompt_thread_seconds=1)
    writes.add(database, [cold, warm, warm._replace(request_id="3", model="untimed")])
    saved = summed(
        database, "model", measure="saved_thread_seconds", scope=DECEMBER._replace(tenant="web")
    )
    assert saved == {"chat": pytest.approx(10), "untimed": 0}


def test_old_records_go_and_their_totals_and_key_uses_stay(database):
    writes.add(database, [record(n, time=NOON + n, key="k") for n in range(1, 5)])
    writes.add(database, [record(0, key="k")])
    assert not writes.prune(database, before=NOON + 3)
    with database.reading() as sql:
        assert sql.scalar(select(func.count()).select_from(schema.requests)) == 2
    assert summed(database, "key") == {"k": 5}
    assert reports.last_uses(database) == {("web", "k"): NOON + 4}


def test_forgetting_removes_users_even_from_records_that_come_late(database, tmp_path):
    users = "zebracanary", "zebracanary", "zebracanary2", ""
    writes.add(database, [record(n, user=user) for n, user in enumerate(users)])
    writes.add(database, [record(5, tenant="other", user="kept")])
    writes.forget_users(database, "web", now=NOON + 1)
    writes.add(database, [record(6, user="zebracanary"), record(7, user="new", time=NOON + 2)])
    assert summed(database, "tenant", "user") == {"other/kept": 1, "web/": 5, "web/new": 1}
    with database.reading() as sql:
        assert set(sql.scalars(select(schema.requests.c.user))) == {"", "kept", "new"}
    assert not any(b"zebracanary" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_comparison_has_each_models_measures_and_only_its_own_tenants_scores(database):
    timed = {"alias": "ab", "first_token_seconds": 1, "total_seconds": 3, "thread_seconds": 4}
    writes.add(database, [record(n, generated_tokens=11 + 10 * n, **timed) for n in range(3)])
    writes.add(database, [record(3, alias="ab", model="new", outcome="ENGINE_LOST"), record(4)])
    scored = [writes.score(database, tenant, f"{1:032x}", 0.5) for tenant in ("other", "web")]
    chat, new = comparison.compare(database, DECEMBER, "ab")
    assert scored == [False, True] and (chat.score.count, chat.score.mean) == (1, 0.5)
    assert (chat.requests, chat.tokens_per_second.mean, chat.thread_seconds.high) == (3, 10, 4)
    assert (new.model, new.error_rate.mean, new.first_token_seconds.count) == ("new", 1, 0)


def test_intervals_agree_with_the_textbook():
    values = [2, 4, 4, 4, 5, 5, 7, 9]
    estimate = comparison.mean(8, sum(values), sum(value**2 for value in values))
    assert (estimate.low, estimate.high) == pytest.approx((3.2125, 6.7875), abs=0.001)
    none = comparison.proportion(0, 10)
    assert (none.low, none.high) == pytest.approx((0, 0.2775), abs=0.0001)


@pytest.mark.parametrize("password", ["p@s3cret", "p@ss/s3cret"])
def test_no_part_of_a_password_is_taken_for_the_host(password, tmp_path):
    with pytest.raises(UserError, match="%40") as refused:
        Database(f"postgresql://ann:{password}@127.0.0.1/ledger", tmp_path)
    assert "s3cret" not in str(refused.value)
    Database(f"postgresql://ann:{password.replace('@', '%40')}@127.0.0.1/ledger", tmp_path)


def test_a_newer_format_is_left_alone(connect):
    with (running := connect()).writing() as sql:
        sql.execute(update(schema.formats).values(version=schema.VERSION + 1))
    for database in running, connect():
        with pytest.raises(LedgerError, match="has format 2, and this warmlane knows format 1"):
            writes.add(database, [record(1)])


def test_a_ledger_of_format_1_opens_whole(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / FILE)) as stored:
        stored.executescript(Path(__file__).with_name("format_1.sql").read_text())
    with contextlib.closing(Database(None, tmp_path)) as database:
        writes.add(database, [record(1, user="ann"), record(2, user="ann", generated_tokens=1)])
        assert summed(database, "user", measure="generated_tokens") == {"ann": 8}
        assert comparison.compare(database, DECEMBER, "ab")[0].score.mean == 1
