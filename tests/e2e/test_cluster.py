import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster import ENGINES, ROUTERS, Cluster
from tests.processes import health, wait_until
from warmlane.client import Client, WarmlaneError

TENANTS = """
[tenants.free]
api_keys = ["free-key"]
[tenants.narrow]
api_keys = ["narrow-key"]
max_streams = 3
[tenants.metered]
api_keys = ["metered-key"]
requests_per_minute = 2
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, model_path):
    with Cluster(tmp_path_factory.mktemp("cluster"), model_path, TENANTS) as cluster:
        yield cluster


@pytest.fixture
def clients(cluster):
    with contextlib.ExitStack() as scope:
        yield lambda key: [scope.enter_context(Client(cluster.addresses[r], key)) for r in ROUTERS]


def refusal_of(client):
    with pytest.raises(WarmlaneError) as refusal:
        client.generate(prompt="Hello", max_new_tokens=1)
    return refusal.value


def test_one_stream_limit_holds_over_both_routers(cluster, clients):
    a, b = clients("narrow-key")
    streams = [c.stream(prompt="Once", max_new_tokens=4000, ignore_eos=True) for c in (a, a, b)]
    for stream in streams:
        next(stream)
    assert [refusal_of(client).reason for client in (a, b)] == ["STREAM_LIMIT"] * 2
    for stream in streams:
        stream.close()
    wait_until(lambda: cluster.valkey.leases() == 0)
    assert b.generate(prompt="Hello", max_new_tokens=1).tokens


def test_one_request_rate_holds_over_both_routers(clients):
    a, b = clients("metered-key")
    for client in a, b:
        client.generate(prompt="Hello", max_new_tokens=1)
    for refusal in map(refusal_of, (a, b)):
        assert refusal.reason == "REQUEST_RATE_LIMIT" and refusal.retry_after_seconds


def test_a_rolling_restart_of_the_engines_under_load_fails_no_request(cluster, clients):
    done, lengths = threading.Event(), []

    def keep_asking(client):
        while not done.is_set():
            chunks = client.stream(prompt="Once upon a time", max_new_tokens=24, ignore_eos=True)
            lengths.append(sum(len(chunk.tokens) for chunk in chunks))

    with ThreadPoolExecutor() as threads:
        users = [threads.submit(keep_asking, client) for client in 2 * clients("free-key")]
        try:
            for name in ENGINES:
                enough = len(lengths) + len(users)
                wait_until(lambda enough=enough: len(lengths) >= enough)
                old = cluster.services[name].process
                old.terminate()
                assert old.wait(60) == 0
                cluster.start(name)
                cluster.wait_until_whole()
        finally:
            done.set()
    assert [user.exception() for user in users] == [None] * 4 and set(lengths) == {24}


def test_a_draining_router_finishes_its_streams_and_sends_new_calls_to_the_other(cluster):
    leaving = cluster.services[ROUTERS[0]]
    both = "ipv4:" + ",".join(cluster.addresses[router] for router in ROUTERS)
    with Client(both, "free-key") as client:
        stream = client.stream(prompt="Once", max_new_tokens=200, ignore_eos=True)
        first = next(stream)
        leaving.process.terminate()
        wait_until(lambda: health(leaving.address) == "UNAVAILABLE")
        assert leaving.process.poll() is None
        assert client.generate(prompt="Hello", max_new_tokens=1).tokens
        assert sum(len(chunk.tokens) for chunk in (first, *stream)) == 200
    assert leaving.process.wait(60) == 0
