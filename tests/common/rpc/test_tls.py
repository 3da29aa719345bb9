"""Certificates, and real handshakes between a server and a channel in this process."""

import asyncio
import contextlib
import subprocess
from contextlib import aclosing
from datetime import datetime

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from structlog.testing import capture_logs

from tests.certificates import Authority
from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import check_replacement
from warmlane_common.errors import UserError
from warmlane_common.rpc import tls
from warmlane_common.rpc.grpc_channel import handshake_fault, internal_channel, redial
from warmlane_common.rpc.grpc_server import Server
from warmlane_common.rpc.tls import Certificates

OURS, OTHERS = Authority(), Authority()
LONG_AGO = datetime(2020, 1, 1)


@pytest.fixture(autouse=True)
def poll_quickly(monkeypatch):
    monkeypatch.setattr("warmlane_common.rpc.tls._POLL_SECONDS", 0.01)
    monkeypatch.setattr("warmlane_common.rpc.grpc_channel._REDIAL_SECONDS", 0.005)


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def encrypt_key(folder):
    command = ["openssl", "pkey", "-aes128", "-passout", "pass:test"]
    rewrite(folder / "tls.key", lambda key: subprocess.check_output(command, input=key))


def swap_key(folder):
    (OURS.write(folder / "other") / "tls.key").replace(folder / "tls.key")


FAULTS = {
    "cannot read .*ca.crt: No such file": lambda f: (f / "ca.crt").unlink(),
    "tls.key holds no private key": lambda f: (f / "tls.key").write_text(""),
    "ca.crt is cut short": lambda f: rewrite(f / "ca.crt", lambda pem: pem + pem[:200]),
    "cannot load .*ca.crt": lambda f: rewrite(f / "ca.crt", lambda pem: pem[:99] + pem[120:]),
    "tls.key is encrypted": encrypt_key,
    "are not a pair": swap_key,
    "has expired": lambda f: OURS.write(f, not_after=LONG_AGO),
    "not valid for 'warmlane.internal'": lambda f: OURS.write(f, names=["localhost"]),
    "unable to get local issuer": lambda f: OURS.write(f, trusting=[OTHERS]),
}


@pytest.mark.parametrize("message", FAULTS)
async def test_bad_files_stop_a_start_but_not_a_running_service(tmp_path, message):
    running = Certificates.in_folder(OURS.write(tmp_path))
    old = running.pems
    FAULTS[message](tmp_path)
    with pytest.raises(UserError, match=message) as error:
        Certificates.in_folder(tmp_path)
    assert "\n" not in str(error.value)
    with capture_logs() as logs:
        await running.refresh()
        await running.refresh()
    assert running.pems == old and [line["problem"] for line in logs] == [str(error.value)]
    OURS.write(tmp_path)
    await running.refresh()
    assert running.pems != old


def test_a_public_certificate_may_have_any_name_but_must_not_have_expired(tmp_path):
    OURS.write(tmp_path, names=["llm.example"])
    Certificates(tmp_path / "tls.crt", tmp_path / "tls.key")
    OURS.write(tmp_path, not_after=LONG_AGO)
    with pytest.raises(UserError, match="has expired"):
        Certificates(tmp_path / "tls.crt", tmp_path / "tls.key")


def test_a_reload_may_not_change_the_tls_table(tmp_path):
    def load(table):
        (tmp_path / "config").write_text(f'[models.a]\nsource = "a/b"\n{table}')
        return ConfigSource(tmp_path / "config").load()

    table = '[tls]\ncert_file = "a.crt"\nkey_file = "a.key"'
    plain, secure, moved = load(""), load(table), load(table.replace("a.", "b."))
    assert secure.tls.cert_file == str(tmp_path / "a.crt")
    for old, new, cause in (plain, secure, "on"), (secure, plain, "off"), (secure, moved, "change"):
        with pytest.raises(UserError, match=f"{cause} without a restart"):
            check_replacement(old, new)
    with pytest.raises(UserError, match="Did you mean cert_file"):
        load(table.replace("cert_file", "certfile"))


@contextlib.asynccontextmanager
async def serving(certificates):
    server = Server("test", "127.0.0.1:0", -1, certificates=certificates)
    await server.start()
    try:
        yield server
    finally:
        await server.grpc.stop(0)


async def answers(channel):
    try:
        await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
    except grpc.aio.AioRpcError:
        return False
    return True


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [
        ([OTHERS, OURS], [OURS], "CERTIFICATE_VERIFY_FAILED"),
        ([OTHERS], [OURS, OTHERS], "failed to connect"),  # A gRPC server hangs up with no alert.
        (None, [OURS], "WRONG_VERSION_NUMBER"),
        ([OTHERS], None, "failed to connect"),
    ],
)
async def test_a_refusal_is_explained_once(tmp_path, theirs, ours, cause):
    certificates = theirs and Certificates.in_folder(OTHERS.write(tmp_path, trusting=theirs))
    folder = ours and OURS.write(tmp_path / "ours", trusting=ours)
    with tls.using(folder), capture_logs() as logs:
        async with serving(certificates) as server, aclosing(redial(server.address)) as channels:
            assert not any([await answers(await anext(channels)) for _ in range(5)])
    (line,) = logs
    assert line["peer"] == server.address and cause in line["cause"]


async def test_a_peer_that_is_away_or_well_has_no_handshake_fault():
    async with serving(None) as server:
        assert await handshake_fault(server.address) == ""
    assert await handshake_fault(server.address) == ""


async def test_a_caller_with_no_certificate_is_refused(tmp_path):
    async with serving(Certificates.in_folder(OURS.write(tmp_path))) as server:
        trust = grpc.ssl_channel_credentials(OURS.pem)
        async with grpc.aio.secure_channel(server.address, trust) as channel:
            assert not await answers(channel)


async def test_files_from_a_windows_editor_work(tmp_path):
    for path in OURS.write(tmp_path).iterdir():
        rewrite(path, lambda pem: b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n") + b"\r\n")
    with tls.using(tmp_path):
        certificates = Certificates.in_folder(tmp_path)
        async with serving(certificates) as server, internal_channel(server.address) as channel:
            assert await answers(channel)


async def test_both_ends_follow_a_new_authority_and_cut_no_call(tmp_path):
    with tls.using(OURS.write(tmp_path / "caller")):
        theirs = Certificates.in_folder(OURS.write(tmp_path / "server"))
        async with serving(theirs) as server, aclosing(redial(server.address)) as first:
            early = await anext(first)
            watch = health_pb2_grpc.HealthStub(early).Watch(health_pb2.HealthCheckRequest())
            await watch.read()
            OTHERS.write(tmp_path / "server")
            await theirs.refresh()
            async with aclosing(redial(server.address)) as late, asyncio.timeout(60):
                assert not await answers(await anext(late))
                OTHERS.write(tmp_path / "caller")
                while not await answers(await anext(late)):
                    await asyncio.sleep(0.01)
            assert await answers(early)
            await server.set_serving(True)
            assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING
