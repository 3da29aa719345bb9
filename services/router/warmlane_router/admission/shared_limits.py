"""Holds a request to its tenant's limits over all routers, once this router has let it in."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import replace

from warmlane_router.admission.accounts import Account, Lane, Ticket
from warmlane_router.admission.local_limits import too_fast, too_many_streams
from warmlane_router.admission.valkey import LEASE_SECONDS, Change, Shortfall, ValkeyStore


class SharedLimits:
    """Without Valkey, or while it is unreachable, every request passes."""

    def __init__(self, store: ValkeyStore | None) -> None:
        self._store = store
        self._leases: dict[str, Account] = {}

    @property
    def shared(self) -> bool | None:
        """Whether Valkey answers, or None for a router that was given no Valkey."""
        return self._store.connected if self._store else None

    @contextlib.asynccontextmanager
    async def hold(self, ticket: Ticket, lease: str) -> AsyncIterator[None]:
        account, estimate = ticket.account, ticket.estimate.tokens
        if not self._store or (limits := _limits(ticket.lane)) == Change(account.name, 0, 0, 0):
            yield
            return
        opening = self._store.send(replace(limits, requests=1, tokens=estimate, hold=[lease]))
        try:
            if (shortfall := await asyncio.shield(opening)) and any(shortfall):
                ticket.refund()
                _refuse(ticket.lane, limits, shortfall)
            self._leases[lease] = account
            yield
        finally:
            self._leases.pop(lease, None)
            if not any((shortfall := await opening) or ()):
                closing = replace(limits, tokens=ticket.paid_tokens, release=[lease])
                if shortfall is not None:  # Valkey charged the opening, so correct that charge.
                    owed = ticket.paid_tokens - estimate
                    closing = replace(closing, requests=-ticket.refunded, tokens=owed)
                # Awaited, so that the caller's next request finds the stream free on any router.
                await self._store.send(closing)

    async def run(self) -> None:
        """Renews the open requests' leases, which also restores them if Valkey has lost them."""
        if not self._store:
            return
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._store.run())
            while True:
                await asyncio.sleep(LEASE_SECONDS / 4)
                held: defaultdict[Account, list[str]] = defaultdict(list)
                for lease, account in self._leases.items():
                    held[account].append(lease)
                for account, leases in held.items():
                    self._store.send(replace(_limits(Lane(account)), hold=leases))


def _limits(lane: Lane) -> Change:
    settings = lane.account.settings
    return Change(
        lane.account.name,
        lane.stream_limit(settings.max_streams or 0),
        settings.requests_per_minute or 0,
        settings.tokens_per_minute or 0,
    )


def _refuse(lane: Lane, limits: Change, shortfall: Shortfall) -> None:
    if streams := int(shortfall.streams):
        raise too_many_streams(lane, streams, limits.max_streams)
    raise too_fast(lane.account, shortfall.request_wait_seconds, shortfall.token_wait_seconds)
