"""Measures what the ledger costs `crowd`, and how reports and memory fare when it is large."""

import asyncio
import contextlib
import statistics
import time
from pathlib import Path

import typer
from sqlalchemy import func, insert, literal, select, text

from benchmarks import servers
from benchmarks.pairs import compare_in_pairs
from warmlane.client import Client
from warmlane_bench.workloads import crowd
from warmlane_cli.supervisor.state_folder import read_admin_key
from warmlane_router.usage import schema
from warmlane_router.usage.connection import Database

_TENANTS = {"a": 'cache = "off"'}  # Every round sends the same prompts.
# 50 tenants with 2 keys and 200 users each, on 3 models, evenly over 31 days of a month.
_FILL = """
WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :count)
INSERT INTO warmlane_requests
  (request_id, time, day, tenant, key, alias, model, adapter, user, rpc, outcome, prompt_tokens,
   cached_prompt_tokens, reasoning_tokens, generated_tokens, thread_seconds, total_seconds,
   first_token_seconds)
SELECT printf('%032x', n), :start + 31 * 86400.0 * n / :count,
  date(:start + 31 * 86400.0 * n / :count, 'unixepoch'), 'tenant-' || (n % 50),
  'key-' || (n / 50 % 2), 'chat', 'model-' || (n % 3), '', 'user-' || (n / 50 % 200), 'Generate',
  'OK', 500 + n % 900, n % 400, 0, 20 + n % 300, 1 + n % 7, 2 + n % 9, 0.1 + n % 5 / 10.0
FROM numbers
"""
_JANUARY_2100 = 4_102_444_800  # So that no record is past its retention.
_GROUPINGS = ["tenant"], ["tenant", "key", "model", "day"], ["tenant", "user"]


def fill(folder: Path, count: int) -> None:
    """Writes made-up records and their totals in SQL, since a router would take far longer."""
    records = schema.requests.c
    with contextlib.closing(Database(None, folder)) as database, database.writing() as sql:
        sql.execute(text(_FILL), {"count": count, "start": _JANUARY_2100})
        for table in schema.totals, schema.user_totals:
            groups = [records[column.name] for column in table.primary_key]
            sums = [
                func.sum(records.get(column.name, literal(int(column.name != "errors"))))
                for column in table.c
                if not column.primary_key
            ]
            folded = select(*groups, *sums).group_by(*groups)
            sql.execute(insert(table).from_select(list(table.c), folded))


def report(server: servers.Warmlane) -> None:
    with Client(server.address, read_admin_key(server.state_dir)) as client:
        for groups in _GROUPINGS:
            seconds = []
            for _ in range(5):
                start = time.perf_counter()
                rows = client.usage(groups, last_day="2100-01-31").rows
                seconds.append(time.perf_counter() - start)
            print(
                f"  by {', '.join(groups)}: {sum(row.requests for row in rows):,} requests in "
                f"{len(rows):,} rows, {1000 * statistics.median(seconds):,.0f} ms"
            )
        start = time.perf_counter()
        client.compare_alias("chat", last_day="2100-01-31")
        print(f"  comparing an alias: {time.perf_counter() - start:.1f} s")
    time.sleep(11)  # For freed memory to be returned.
    print(f"  the router then has {server.resident_bytes()['router'] / 1e6:.0f} MB")


async def measure(model: Path, pairs: int, sizes: list[int]) -> None:
    async with (
        servers.warmlane(model, _TENANTS, settings='usage.database = "off"') as off,
        servers.warmlane(model, {"a": f"{_TENANTS['a']}\ntokens_per_month = {10**12}"}) as on,
    ):

        async def throughput(server: servers.Warmlane) -> float:
            (figure,) = await crowd(server.target)
            return figure.value

        runs = {"ledger off": lambda: throughput(off), "ledger on": lambda: throughput(on)}
        await compare_in_pairs(runs, pairs, "tokens/s")
    for count in sizes:
        async with servers.warmlane(model) as server:
            await server.stop()
            fill(server.state_dir, count)
            await server.start()
            size_bytes = sum(path.stat().st_size for path in server.state_dir.glob("usage.*"))
            print(f"{count:,} records, {size_bytes / 1e6:,.0f} MB")
            report(server)


def main(model: Path, pairs: int = 20, records: list[int] | None = None) -> None:
    asyncio.run(measure(model, pairs, records or [1_000_000, 10_000_000]))


if __name__ == "__main__":
    typer.run(main)
