"""Connects to the server under test, or says in one line why it cannot."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from warmlane.client import AsyncClient, WarmlaneError
from warmlane_bench.openai_target import OpenAITarget, open_session
from warmlane_bench.targets import GrpcTarget, RequestFailed, Target, Unreachable, WrongKey
from warmlane_common.errors import UserError
from warmlane_common.rpc.router_address import RouterAddress

_KEY_VARIABLES = {"a": "WARMLANE_API_KEY", "b": "WARMLANE_SECOND_API_KEY"}


@dataclass(frozen=True)
class Endpoint:
    """The server to measure: the one at `url` if that is set, and otherwise `router`."""

    router: RouterAddress
    url: str | None
    model: str
    environment: Mapping[str, str] = field(repr=False)

    @property
    def name(self) -> str:
        return self.url or self.router.address

    def key(self, tenant: str) -> str:
        key = self.environment.get(_KEY_VARIABLES[tenant], "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"{_KEY_VARIABLES[tenant]} should be one line of ASCII characters.")
        return key


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[Target]:
    """Checks each key with a one-token request, so no figure includes the time to connect."""
    keys = {tenant: endpoint.key(tenant) or endpoint.key("a") for tenant in _KEY_VARIABLES}
    async with contextlib.AsyncExitStack() as scope:
        target: Target
        if endpoint.url is not None:
            _check_url(endpoint.url)
            session = await scope.enter_async_context(open_session())
            target = OpenAITarget(session, endpoint.url, keys, endpoint.model)
        else:
            clients = {
                key: await scope.enter_async_context(endpoint.router.open(AsyncClient, key))
                for key in set(keys.values())
            }
            target = GrpcTarget({t: clients[key] for t, key in keys.items()}, endpoint.model)
        for tenant in ("a", "b") if endpoint.key("b") else ("a",):
            await _check_key(target, tenant, endpoint)
        yield target


async def _check_key(target: Target, tenant: str, endpoint: Endpoint) -> None:
    try:
        await target.ask([{"role": "user", "content": "Hello"}], 1, tenant)
    except Unreachable as error:
        if isinstance(error.__cause__, WarmlaneError):
            raise endpoint.router.explain(error.__cause__) from error
        raise UserError(f"cannot reach {endpoint.url} ({error}).") from error
    except WrongKey as error:
        variable = _KEY_VARIABLES[tenant]
        raise UserError(f"set {variable} to a key that {endpoint.name} knows.") from error
    except RequestFailed as error:
        raise UserError(f"{endpoint.name} failed a one-token request. {error}") from error


def _check_url(text: str) -> None:
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError('--url should be like "http://127.0.0.1:8080".')
    if "@" in url.netloc or url.query:  # It is printed, and saved in reports.
        raise UserError("--url takes no password or query. Put the key in WARMLANE_API_KEY.")
