"""Divides `router_memory` among open requests, in workers of `request_memory_limit` each."""

import math
from collections.abc import Collection

from warmlane_common.errors import Reason, RequestError
from warmlane_router.admission.accounts import Account

RETRY_SECONDS = 1.0  # A guess, since nobody knows when a request will end.
_RESERVED_WORKERS = 16
_SPARE_WORKERS = 16  # Beyond the limits, for RPCs that need no engine.


class Workers:
    """Each tenant has a reserve. Beyond that it borrows from the workers that are not reserved."""

    def __init__(self) -> None:
        self.total = self.used = 0
        self._worker_bytes = 1
        self._borrowed = self._borrowable = 0

    def divide(
        self, total: int, worker_bytes: int, tenants: list[Account], removed: Collection[Account]
    ) -> None:
        self.total, self._worker_bytes = total, worker_bytes
        default = total if len(tenants) == 1 else max(1, total // 2)
        # With too many tenants for a worker each, the reserves are drawn from one common half.
        reserve = min(_RESERVED_WORKERS, total // (2 * len(tenants)) or total // 64 or 1)
        for account in tenants:
            account.max_streams = min(account.settings.max_streams or default, total)
            account.max_workers = max(account.max_streams, default)
            account.reserved_workers = min(reserve, account.max_streams)
        for account in removed:
            account.reserved_workers = 0
        reserved = sum(account.reserved_workers for account in tenants)
        self._borrowable = total - min(reserved, total // 2)
        self._borrowed = sum(_borrowed(account, 0) for account in (*tenants, *removed))

    def count_for(self, size_bytes: int) -> int:
        """Never more than half of them, so that a small router can still serve any request."""
        return max(1, min(math.ceil(size_bytes / self._worker_bytes), self.total // 2))

    def take(self, account: Account, count: int, may_use_spare: bool = False) -> None:
        """A negative count gives workers back."""
        borrowed = _borrowed(account, count) - _borrowed(account, 0)
        spare = _SPARE_WORKERS * may_use_spare
        if count > 0 and account.workers + count > account.max_workers + spare:
            raise _full(f'tenant "{account.name}" may hold {account.max_workers:,} workers')
        if count > 0 and (
            self.used + count > self.total + spare
            or (borrowed and self._borrowed + borrowed > self._borrowable + spare)
        ):
            raise _full(f"all {self.total:,} workers are busy or reserved for other tenants")
        account.workers += count
        self.used += count
        self._borrowed += borrowed


class Hold:
    """The workers of one RPC, which follow the size of what it holds."""

    def __init__(self, workers: Workers, account: Account, may_use_spare: bool) -> None:
        self._workers, self._account = workers, account
        self._request_bytes = 0
        self._count = 1
        workers.take(account, 1, may_use_spare)

    def fit_request(self, size_bytes: int) -> None:
        self._request_bytes = size_bytes
        self.fit_answer(0)

    def fit_answer(self, size_bytes: int) -> None:
        count = self._workers.count_for(self._request_bytes + size_bytes)
        if count != self._count:
            try:
                self._workers.take(self._account, count - self._count)
            except RequestError as error:
                error.limit = self._account.max_workers // count
                raise
            self._count = count

    def release(self) -> None:
        self._workers.take(self._account, -self._count)


def _borrowed(account: Account, more: int) -> int:
    return max(0, account.workers + more - account.reserved_workers)


def _full(cause: str) -> RequestError:
    message = f"{cause} (router_memory / request_memory_limit), and this request needs more. Retry."
    return RequestError(Reason.ROUTER_FULL, message, RETRY_SECONDS)
