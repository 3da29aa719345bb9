"""A router and a warmer that find two engines by name, and reach them with mutual TLS.

The tests follow one cluster's life, in order.
"""

import contextlib
import subprocess

import psutil
import pytest

from tests.certificates import Authority
from tests.chats import CAPITAL, ENDLESS, count_to, counted, text_of
from tests.processes import WARMLANE, Service, free_address, health, patching, warmlane
from warmlane.client import Client, WarmlaneError
from warmlane.v1 import admin_pb2 as admin

HOSTS = "127.0.0.2", "127.0.0.3"
QUICK_DNS = "import warmlane_common.rpc.discovery as d; d._RESOLVE_SECONDS = 0.05\n"
QUICK_PINGS = """import warmlane_common.rpc.grpc_channel as c
c._OPTIONS[:] = [(k, v // 8 if "keepalive" in k or "ping" in k else v) for k, v in c._OPTIONS]"""


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, model_path):
        super().__init__()
        self.folder, self.model_path = folder, model_path
        self.port = free_address().split(":")[1]
        self.tls = Authority().write(folder / "tls")

    def start(self, name, *arguments, **options):
        probes = free_address()
        flags = ["--model", self.model_path, "--internal-tls", self.tls, "--health-listen", probes]
        service = self.enter_context(Service(self.folder / name, *arguments, *flags, **options))
        service.probes = probes
        return service

    def start_engine(self, host):
        flags = ["--threads=1", "--max-batch-total-tokens=512", "--drain-timeout=50ms"]
        flags.append("--warming-timeout=60s")
        return self.start(host, "engine", *flags, address=f"{host}:{self.port}")

    def publish(self, *hosts):
        """In place, since the file is mounted, and at one length, so that it is never empty."""
        with (self.folder / "hosts").open("r+") as file:
            file.write("".join(f"{host} engines.test\n" for host in hosts).ljust(100))

    def wait_for_engines(self, *hosts):
        wanted = [(f"{host}:{self.port}", admin.ENGINE_STATE_SERVING) for host in hosts]
        self.router.wait_for(
            lambda: [(e.address, e.state) for e in self.admin.status().engines] == wanted
        )

    def stream_on(self, host, request):
        """Begins a stream on that engine, with the other one ready to take over."""
        self.publish(host)
        self.wait_for_engines(host)
        return (stream := self.client.stream(**request)), next(stream)


def with_own_hosts_file(folder):
    """A `warmlane` in a private mount namespace, where names come from folder/hosts alone."""
    if not psutil.LINUX or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this machine has no private mount namespaces")
    (folder / "hosts").touch()
    (folder / "nsswitch.conf").write_text("hosts: files\n")
    mounts = "".join(f"mount --bind {folder}/{n} /etc/{n} && " for n in ("hosts", "nsswitch.conf"))
    script = folder / "warmlane"
    script.write_text(
        f"""#!/bin/sh\nexec unshare -rm sh -c '{mounts}exec "$@"' - {WARMLANE} "$@"\n"""
    )
    script.chmod(0o755)
    return script


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, model_path):
    folder = tmp_path_factory.mktemp("network")
    env = patching(folder / "patches", router=QUICK_DNS + QUICK_PINGS, warmer=QUICK_DNS)
    options = {"executable": with_own_hosts_file(folder), "env": env | {"WARMLANE_ADMIN_KEY": "k"}}
    with Cluster(folder, model_path) as cluster:
        name = f"--engine=dns:engines.test:{cluster.port}"
        cluster.warmer = cluster.start("warmer", "warmer", name, "--state-dir=state", **options)
        warmer = f"--warmer={cluster.warmer.address}"
        cluster.router = router = cluster.start("router", "router", name, warmer, **options)
        for service in router, cluster.warmer:
            service.wait_for(lambda s=service: health(s.probes, "liveness") == "SERVING")
        cluster.client = cluster.enter_context(Client(router.address))
        cluster.admin = cluster.enter_context(Client(router.address, "k"))
        yield cluster
    assert "Traceback" not in router.stderr + cluster.warmer.stderr


def test_a_router_with_no_engine_is_ready_and_says_unavailable(cluster):
    probes = cluster.router.probes
    assert [health(probes, name) for name in ("readiness", "")] == ["SERVING", "NOT_SERVING"]
    with pytest.raises(WarmlaneError, match="UNAVAILABLE: no engine"):
        cluster.client.generate(**CAPITAL)
    with Client(probes) as client, pytest.raises(WarmlaneError, match="UNIMPLEMENTED"):
        client.list_models()


def test_engines_with_a_new_authority_are_refused_until_the_others_have_it_too(cluster):
    router, warmer, old_folder = cluster.router, cluster.warmer, cluster.tls
    successor = Authority()
    cluster.tls = successor.write(cluster.folder / "new-tls")
    cluster.engines = [cluster.start_engine(host) for host in HOSTS]
    cluster.publish(*HOSTS)
    for engine in cluster.engines:
        (line, *_) = router.wait_for(
            lambda e=engine: router.logs("handshake failed", peer=e.address)
        )
        assert "CERTIFICATE_VERIFY_FAILED" in line["cause"]
    warmer.wait_for(
        lambda: "CERTIFICATE_VERIFY_FAILED" in str(cluster.admin.status().warmer.problems)
    )

    successor.write(old_folder)
    cluster.wait_for_engines(*HOSTS)
    assert "Paris" in cluster.client.generate(**CAPITAL).text
    warmer.wait_for(lambda: not cluster.admin.status().warmer.problems)
    assert cluster.admin.forget_tenant("anonymous").engines == 2
    for engine in cluster.engines:
        assert (health(engine.probes), health(engine.address)) == ("SERVING", "UNAVAILABLE")


def test_an_engine_that_leaves_dns_finishes_its_stream(cluster):
    stream, first = cluster.stream_on(HOSTS[0], count_to(25))
    cluster.publish(HOSTS[1])
    cluster.router.wait_for(
        lambda: admin.ENGINE_STATE_DRAINING in [e.state for e in cluster.admin.status().engines]
    )
    assert text_of([first, *stream]) == counted(25)
    cluster.wait_for_engines(HOSTS[1])
    assert not cluster.router.logs("engine lost")


def test_a_stream_leaves_a_frozen_engine(cluster):
    stream, first = cluster.stream_on(HOSTS[0], count_to(15))
    frozen = psutil.Process(cluster.engines[0].process.pid)
    frozen.suspend()
    try:
        cluster.publish(*HOSTS)
        assert text_of([first, *stream]) == counted(15)
    finally:
        frozen.resume()
    assert len(cluster.router.logs("engine lost")) == 1
    cluster.wait_for_engines(*HOSTS)


def test_a_stream_that_outlasts_a_drain_is_handed_over(cluster):
    leaver = cluster.engines[0]
    stream, _ = cluster.stream_on(HOSTS[0], ENDLESS)
    cluster.publish(*HOSTS)
    leaver.process.terminate()
    leaver.wait_for(lambda: health(leaver.probes, "readiness") == "NOT_SERVING")
    assert health(leaver.probes, "liveness") == "SERVING"
    assert leaver.process.wait(60) == 0
    cluster.router.wait_for(lambda: cluster.admin.status().engines[1].running_sequences)
    stream.close()
    cluster.router.wait_for(
        lambda: cluster.router.logs("request finished", status="CANCELLED", failovers=1)
    )


def test_a_folder_without_certificates_is_one_line(tmp_path):
    flags = ["--model=a/b", "--engine=127.0.0.1:1", "--listen", free_address()]
    result = warmlane("router", *flags, "--internal-tls", tmp_path)
    assert result.stderr == f"error: cannot read {tmp_path}/ca.crt: No such file or directory.\n"
