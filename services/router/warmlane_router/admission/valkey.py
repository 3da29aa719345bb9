"""The budgets that routers share in Valkey. One task owns the connection, so changes keep order."""

import asyncio
import contextlib
import dataclasses
import json
from collections import deque
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import structlog
from valkey.asyncio import ConnectionPool, Valkey
from valkey.exceptions import ValkeyError

from warmlane_common.errors import UserError
from warmlane_common.rpc import tls

log = structlog.get_logger()

LEASE_SECONDS = 10
_ANSWER_SECONDS = 0.5  # The most that a frozen Valkey adds to a request.
_CHECK_SECONDS = 1.0
_MOST_LATE_RELEASES = 4096  # Leases beyond this many are left to expire.
_SCRIPT = (files(__package__) / "shared_limits.lua").read_text()


@dataclasses.dataclass(frozen=True)
class Change:
    """An update to one tenant's budgets. A limit of 0 means no limit.

    Only a change that takes a request can be refused.
    """

    tenant: str
    max_streams: int
    requests_per_minute: int
    tokens_per_minute: int
    requests: int = 0
    tokens: int = 0
    hold: Sequence[str] = ()  # Leases to take or renew.
    release: Sequence[str] = ()


# The probe writes, so that a read-only replica counts as lost. No tenant can have this name.
_PROBE = Change("(probe)", 0, 0, 0)


class Shortfall(NamedTuple):
    """Why a change was refused. All fields are zero if it was made."""

    streams: float
    request_wait_seconds: float
    token_wait_seconds: float


class ValkeyStore:
    def __init__(self, url: str, tls_folder: Path | None = None) -> None:
        self.connected = False
        self._url = url
        self._tls_folder = tls_folder
        self._unsent: list[tuple[Change, asyncio.Future[Shortfall | None]]] = []
        self._has_unsent = asyncio.Event()
        self._late_releases: deque[Change] = deque(maxlen=_MOST_LATE_RELEASES)
        try:
            self._new_pool().make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, ValkeyError):  # Their text could quote a password.
            raise UserError(
                "--valkey should be a URL such as valkey://HOST:6379, or valkeys:// for TLS. "
                "A password goes before HOST as :PASSWORD@, percent-encoded."
            ) from None

    def send(self, change: Change) -> asyncio.Future[Shortfall | None]:
        """The result is None if Valkey is out of reach."""
        answer: asyncio.Future[Shortfall | None] = asyncio.get_running_loop().create_future()
        self._unsent.append((change, answer))
        if self.connected:
            self._has_unsent.set()
        else:
            self._answer([None])
        return answer

    async def run(self) -> None:
        warned = False
        while True:
            try:
                await self._serve()
            except (ValkeyError, OSError) as error:
                if self.connected or not warned:
                    cause = str(error) or "it does not answer"
                    log.warning("valkey lost, so limits are local", cause=cause)
                warned = True
            finally:
                self.connected = False
                self._answer([None] * len(self._unsent))
            await asyncio.sleep(_CHECK_SECONDS)

    async def _serve(self) -> None:
        async with Valkey.from_pool(self._new_pool()) as valkey:
            digest = await asyncio.wait_for(valkey.script_load(_SCRIPT), 4 * _ANSWER_SECONDS)

            async def apply(changes: Sequence[Change]) -> list[Shortfall | None]:
                pipeline = valkey.pipeline(transaction=False)
                for change in changes:
                    text = json.dumps(dataclasses.asdict(change))
                    pipeline.evalsha(digest, 2, *_keys(change.tenant), text, str(LEASE_SECONDS))
                replies = await asyncio.wait_for(pipeline.execute(), _ANSWER_SECONDS)
                return [Shortfall(*map(float, reply)) for reply in replies]

            await apply([_PROBE])
            # Streams that ended meanwhile would count against their tenants until they expire.
            while releases := list(self._late_releases):
                self._late_releases.clear()
                await apply(releases)
            self.connected = True
            log.info("valkey connected, so limits are shared")
            while True:
                self._has_unsent.clear()
                if self._unsent:
                    self._answer(await apply([change for change, _ in self._unsent]))
                else:
                    await apply([_PROBE])  # So that an idle router notices an outage too.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_SECONDS):
                        await self._has_unsent.wait()

    def _answer(self, results: list[Shortfall | None]) -> None:
        for (change, answer), result in zip(self._unsent, results, strict=False):
            if result is None and change.release:
                self._late_releases.append(dataclasses.replace(change, requests=0, tokens=0))
            if not answer.cancelled():
                answer.set_result(result)
        del self._unsent[: len(results)]

    def _new_pool(self) -> ConnectionPool:
        """Each pool reads the certificates afresh. Options in the URL override ours."""
        options: dict[str, object] = {}
        if self._url.startswith(("valkeys:", "rediss:")):
            options["ssl_check_hostname"] = True
            if folder := self._tls_folder:
                certificate, key, authorities = map(str, tls.files_in(folder))
                options.update(ssl_certfile=certificate, ssl_keyfile=key, ssl_ca_certs=authorities)
        pool: ConnectionPool = ConnectionPool.from_url(self._url, **options)
        return pool


def _keys(tenant: str) -> tuple[str, str]:
    """The version is that of the values' format. The braces keep both keys on one shard."""
    return f"warmlane:v1:{{{tenant}}}:streams", f"warmlane:v1:{{{tenant}}}:rates"
