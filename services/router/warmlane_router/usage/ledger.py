"""Takes each request's record, and carries it to the database off the request's path.

    request ends -> memory -(every half second)-> spool -(every second)-> database

Whatever becomes of the spool or the database, no request waits for them.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import structlog

from warmlane_common.config.schema import Config, TenantSettings
from warmlane_router.usage import reports, writes
from warmlane_router.usage.budgets import Budget, Spending
from warmlane_router.usage.connection import Database, LedgerError
from warmlane_router.usage.records import Record
from warmlane_router.usage.spool import MAX_HELD_RECORDS, Spool
from warmlane_router.usage.worker import Arguments, Result, Worker

log = structlog.get_logger()

SPOOL_SECONDS = 0.5
DELIVERY_SECONDS = 1.0
_PATIENCE_SECONDS = 3.0  # For a delivery that a start, a stop or a report would like to see done.
_STALL_SECONDS = 5.0
_PRUNE_SECONDS = 60.0
_BATCH_RECORDS = 500


class Ledger:
    def __init__(self, database: Database, folder: Path, config: Callable[[], Config]) -> None:
        self.database = database
        self.writer = Worker("ledger")
        self.last_uses: dict[tuple[str, str], float] = {}  # By tenant and key, over all routers.
        self._config = config
        self._spool, self._spooler = Spool(folder), Worker("spool")
        self._fresh: list[Record] = []
        self._overflow = 0
        self._spending = Spending()  # The database's figures, and this router's since then.
        self._recent = Spending()  # This router's, since the last delivery began.
        self._delivering = asyncio.Lock()
        self._fault = ""
        self._asked_at = math.inf  # When the database was given the job that it has not finished.
        self._prune_at = 0.0

    @property
    def waiting(self) -> int:
        return len(self._fresh) + self._spool.waiting

    @property
    def dropped(self) -> int:
        return self._overflow + self._spool.dropped

    @property
    def fault(self) -> str:
        """Why the database takes no records, or "" if it does."""
        if (seconds := time.monotonic() - self._asked_at) > _STALL_SECONDS:
            return f"it has not answered for {seconds:.0f} s"
        return self._fault

    def problems(self) -> list[str]:
        problems = [f"the database fails: {self.fault}."] * bool(self.fault)
        return problems + [self._spool.problem] * bool(self._spool.problem)

    def now(self) -> datetime:
        return datetime.now(self._config().usage.zone)

    def budgets(self, tenant: str, settings: TenantSettings) -> list[Budget]:
        return list(self._spending.budgets(tenant, settings, self.now()))

    def add(self, record: Record) -> None:
        if len(self._fresh) < MAX_HELD_RECORDS:
            self._fresh.append(record)
        else:  # The spool's disk hangs.
            self._overflow += 1
        if (settings := self._config().tenants.get(record.tenant)) and settings.budgets:
            tokens = record.read_tokens + record.generated_tokens
            for spending in self._spending, self._recent:
                spending.add(record.tenant, record.day, tokens, record.thread_seconds)

    async def open(self) -> None:
        """Learns what has been spent, so that a restart forgives nothing."""
        if self._config().budgeted_tenants:
            self._spending = await self._spooler.run(self._spool.spending)
            await self.flush()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_spooling())
            while True:
                await self._deliver()
                await asyncio.sleep(DELIVERY_SECONDS)

    async def flush(self) -> None:
        """Gives the database what has ended so far, unless that takes long."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._deliver(), _PATIENCE_SECONDS)

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._save()
                await self._deliver()
                await self._spooler.run(self._spool.close)
                await self.writer.run(self.database.close)
        if self.waiting:
            log.warning("usage records left", records=self.waiting)

    async def forget_users(self, tenant: str) -> None:
        """Raises LedgerError. Delivery is what takes them out of this router's spool."""
        if not self.fault:
            await self.writer.run(writes.forget_users, self.database, tenant, time.time())
            await self._deliver()
        if self.fault:
            raise LedgerError(self.fault)

    async def _keep_spooling(self) -> None:
        while True:
            await asyncio.sleep(SPOOL_SECONDS)
            await self._save()

    async def _save(self) -> int:
        """Returns how many records the spool then has."""
        records, self._fresh = self._fresh, []
        spending = Spending(self._spending.rows())  # A copy, for the other thread.
        return await asyncio.shield(self._spooler.run(self._spool.add, records, spending))

    async def _deliver(self) -> None:
        async with self._delivering:
            earlier_fault, self._recent = self._fault, Spending()
            # Later records stay for the next delivery, or `_recent` would count them a second time.
            count = await self._save()
            try:
                await self._move_to_database(count)
                spent, self.last_uses = await self._ask(self._review, self._config(), self.now())
                self._spending, self._fault = spent + self._recent, ""
            except LedgerError as error:
                self._fault = str(error)
            except Exception:  # The ledger's fault must stay its own.
                if not earlier_fault:
                    log.exception("ledger failed")
                self._fault = "a bug in warmlane, which the router's log shows"
            if self._fault and not earlier_fault:
                log.warning("ledger unreachable", cause=self._fault)
            elif earlier_fault and not self._fault:
                log.info("ledger reachable")

    async def _move_to_database(self, count: int) -> None:
        while records := await self._spooler.run(self._spool.oldest, min(count, _BATCH_RECORDS)):
            await self._ask(writes.add, self.database, records)
            if not await self._spooler.run(self._spool.remove, records):
                return
            count -= len(records)

    async def _ask(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        self._asked_at = min(self._asked_at, time.monotonic())

        def answer() -> Result:
            try:
                return job(*arguments)
            finally:
                self._asked_at = math.inf

        return await self.writer.run(answer)

    def _review(
        self, config: Config, now: datetime
    ) -> tuple[Spending, dict[tuple[str, str], float]]:
        """On the writer's thread: deletes old records, and reads what all routers have written."""
        if time.monotonic() >= self._prune_at:
            has_more = writes.prune(self.database, now.timestamp() - config.usage.retention)
            self._prune_at = 0 if has_more else time.monotonic() + _PRUNE_SECONDS
        spent = reports.spending(self.database, config.budgeted_tenants, now.date().isoformat())
        return spent, reports.last_uses(self.database)
