"""Forgets a tenant's users in a state folder that no router is using."""

import contextlib
import time
from pathlib import Path

from warmlane_common.errors import UserError
from warmlane_router.usage import connection, spool, writes


def forget_offline(folder: Path, tenant: str) -> None:
    """A ledger in PostgreSQL is reached only through a router."""
    if (folder / spool.FILE).exists():
        with contextlib.closing(spool.Spool(folder)) as waiting:
            waiting.forget_users(tenant)
        if waiting.problem:
            raise UserError(waiting.problem)
    if (path := folder / connection.FILE).exists():
        try:
            with contextlib.closing(connection.Database(None, folder)) as database:
                writes.forget_users(database, tenant, time.time())
        except connection.LedgerError as error:
            raise UserError(f"cannot use {path}: {error}.") from None
