"""Several routers' admission, against a real Valkey."""

import asyncio
import contextlib
import signal
import time
import uuid

import pytest
from structlog.testing import capture_logs

from tests.router.admission.test_local_limits import admitted
from tests.router.configs import policy
from tests.valkey import Valkey
from warmlane.v1.inference_pb2 import Usage
from warmlane_common.errors import RequestError, UserError
from warmlane_router.admission.estimates import Estimate
from warmlane_router.admission.local_limits import Admission
from warmlane_router.admission.shared_limits import SharedLimits
from warmlane_router.admission.valkey import ValkeyStore


class Router(contextlib.AsyncExitStack):
    """Holds every request that it lets in until it is closed."""

    def __init__(self, url, limits):
        super().__init__()
        self.admission = Admission(policy({"web": limits}), time.monotonic)
        self.shared_limits = SharedLimits(ValkeyStore(url))
        self.task = asyncio.create_task(self.shared_limits.run())

    @contextlib.asynccontextmanager
    async def request(self, tokens=50):
        lane = self.admission.lane("web")
        with admitted(self.admission, lane, "chat", Estimate(tokens, 0), []) as ticket:
            async with self.shared_limits.hold(ticket, uuid.uuid4().hex):
                yield ticket

    async def enter(self, tokens=50):
        """The reason for its refusal, or "OK"."""
        try:
            await self.enter_async_context(self.request(tokens))
        except RequestError as refusal:
            return refusal.reason
        return "OK"


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def valkey(tmp_path, monkeypatch):
    for module in "valkey", "shared_limits":
        monkeypatch.setattr(f"warmlane_router.admission.{module}.LEASE_SECONDS", 2)
    with Valkey(tmp_path) as valkey:
        yield valkey


@pytest.fixture
async def routers(valkey):
    started = []

    async def start(**limits):
        started.extend(Router(valkey.url, limits) for _ in range(2))
        await until(lambda: all(router.shared_limits.shared for router in started))
        return started

    yield start
    for router in started:
        await router.aclose()
        router.task.cancel()
    await asyncio.gather(*(router.task for router in started), return_exceptions=True)


async def test_requests_that_arrive_together_on_two_routers_share_one_limit(routers, valkey):
    a, b = await routers(max_streams=5)
    results = await asyncio.gather(*(router.enter() for router in (a, b) * 4))
    assert sorted(results) == ["OK"] * 5 + ["STREAM_LIMIT"] * 3
    await a.aclose()
    await b.aclose()
    assert valkey.leases() == 0


async def test_tokens_are_reserved_by_estimate_and_settled_by_use(routers):
    a, b = await routers(tokens_per_minute=100)
    async with a.request(tokens=90) as ticket:
        assert await b.enter(tokens=60) == "TOKEN_RATE_LIMIT"
        ticket.record(Usage(prompt_tokens=20, cached_prompt_tokens=10, generated_tokens=20))
    assert await b.enter(tokens=90) == "TOKEN_RATE_LIMIT"
    assert await b.enter(tokens=60) == "OK"


async def test_a_request_that_the_shared_limit_refuses_costs_its_router_nothing(routers):
    a, b = await routers(max_streams=1, requests_per_minute=2)
    assert await a.enter() == "OK"
    assert [await b.enter() for _ in range(3)] == ["STREAM_LIMIT"] * 3
    await a.aclose()
    assert await b.enter() == "OK"
    assert b.admission.accounts["web"].refusals == {"STREAM_LIMIT": 3}


async def test_a_caller_who_hangs_up_while_valkey_is_asked_leaves_no_lease(routers, valkey):
    a, _ = await routers(max_streams=1)
    entering = asyncio.create_task(a.enter())
    await asyncio.sleep(0)
    entering.cancel()
    await asyncio.wait([entering])
    assert entering.cancelled() and valkey.leases() == 0


async def test_a_dead_routers_leases_expire_and_a_live_ones_do_not(routers, valkey):
    dead, live = await routers(max_streams=2)
    assert [await live.enter(), await dead.enter()] == ["OK", "OK"]
    dead.task.cancel()
    assert await live.enter() == "STREAM_LIMIT"
    await until(lambda: valkey.leases() < 2)
    assert valkey.leases() == 1 and await live.enter() == "OK"


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_without_valkey_limits_are_local_until_it_is_back(routers, valkey, fault):
    a, b = await routers(max_streams=1)
    with capture_logs() as logs:
        valkey.process.send_signal(fault)
        assert [await r.enter() for r in (a, b, a)] == ["OK", "OK", "STREAM_LIMIT"]
    assert (a.shared_limits.shared, logs[0]["event"]) == (False, "valkey lost, so limits are local")
    await b.aclose()
    valkey.__exit__()
    valkey.start()
    await until(lambda: b.shared_limits.shared and valkey.leases() == 1)
    assert await b.enter() == "STREAM_LIMIT"


async def test_streams_that_end_while_valkey_is_frozen_are_free_once_it_thaws(
    routers, valkey, monkeypatch
):
    monkeypatch.setattr("warmlane_router.admission.valkey.LEASE_SECONDS", 600)
    a, _ = await routers(max_streams=2)
    assert [await a.enter() for _ in range(2)] == ["OK", "OK"]
    valkey.process.send_signal(signal.SIGSTOP)
    await a.aclose()
    valkey.process.send_signal(signal.SIGCONT)
    await until(lambda: a.shared_limits.shared)
    assert valkey.leases() == 0


async def test_a_valkey_that_refuses_writes_counts_as_lost(routers, valkey):
    a, _ = await routers(max_streams=1)
    with valkey.client() as client:
        client.config_set("min-replicas-to-write", 1)
    await until(lambda: not a.shared_limits.shared)
    with capture_logs() as logs:
        await asyncio.sleep(1.2)  # It tries again after a second.
    assert not any("connected" in record["event"] for record in logs)


async def test_requests_that_find_no_engine_use_up_no_rate(routers):
    a, b = await routers(requests_per_minute=1)
    for router in a, b, a:
        async with router.request() as ticket:
            ticket.refund()
    assert [await a.enter(), await b.enter()] == ["OK", "REQUEST_RATE_LIMIT"]


@pytest.mark.parametrize("url", ["host:6379", "valkey://:secret@host:port", "valkey://h?secret=1"])
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(UserError, match="valkey://HOST:6379") as error:
        ValkeyStore(url)
    assert "secret" not in str(error.value)
