import asyncio
import socket

import pytest
from structlog.testing import capture_logs

from warmlane_common.rpc.addresses import dns_target
from warmlane_common.rpc.discovery import follow_engines


class Zone:
    """A resolver, and the addresses that it has led to."""

    def __init__(self):
        self.records, self.broken, self.reports = {}, False, []

    async def resolve(self, name, family):
        if self.broken:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        hosts = self.records.get(name, [])
        if found := [host for host in hosts if (":" in host) == (family == socket.AF_INET6)]:
            return found
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    def follow(self, *targets):
        self.task = asyncio.create_task(follow_engines(targets, self.reports.append, self.resolve))

    async def engines(self, **records):
        self.records |= records
        for _ in range(10):
            await asyncio.sleep(0)
        return self.reports[-1]


@pytest.fixture
async def zone(monkeypatch):
    monkeypatch.setattr("warmlane_common.rpc.discovery._RESOLVE_SECONDS", 0)
    yield (zone := Zone())
    assert zone.task.cancel()


async def test_engines_come_and_go_and_outlast_a_failing_resolver(zone):
    zone.follow("dns:pods:7")
    with capture_logs() as logs:
        assert await zone.engines() == []
        both = await zone.engines(pods=["127.0.0.3", "127.0.0.2"])
        assert both == ["127.0.0.2:7", "127.0.0.3:7"]
        zone.broken = True
        assert await zone.engines(pods=["127.0.0.3"]) == both
        zone.broken = False
        assert await zone.engines() == ["127.0.0.3:7"]
        assert await zone.engines(pods=[]) == ["127.0.0.3:7"]
    assert len(zone.reports) == 4
    assert [line["event"] for line in logs].count("DNS failed, so engines stay") == 1


async def test_no_engine_counts_twice(zone):
    zone.follow("127.0.0.2:7", "unix:/a", "dns:dual:7", "dns:same:7")
    found = await zone.engines(dual=["::1", "127.0.0.2", "127.0.0.3"], same=["127.0.0.3"] * 2)
    assert found == ["127.0.0.2:7", "unix:/a", "127.0.0.3:7"]


async def test_a_name_may_have_only_ipv6_addresses(zone):
    zone.follow("dns:pods:7")
    assert await zone.engines(pods=["::1"]) == ["[::1]:7"]


@pytest.mark.parametrize("text", ["dns:a", "dns::7", "dns:///a:7", "dns:a..b:7", "dns:a:70000"])
def test_a_malformed_target_is_refused(text):
    with pytest.raises(ValueError, match="should be"):
        dns_target(text)
