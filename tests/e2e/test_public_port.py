"""One `up` with TLS, whose connections age and whose children are checked quickly."""

import json
import os
import shlex
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.certificates import Authority
from tests.chats import CAPITAL, ENDLESS, count_to, counted, text_of
from tests.processes import Stack, patching, tool, warmlane
from warmlane.client import AsyncClient, Client, WarmlaneError

AUTHORITY = Authority()
TLS = '[tls]\ncert_file = "live/tls.crt"\nkey_file = "live/tls.key"\n'


@pytest.fixture(scope="module")
def stack(tmp_path_factory, model_table):
    folder = tmp_path_factory.mktemp("public")
    (folder / "live").symlink_to(AUTHORITY.write(folder / "first"))
    env = patching(
        folder / "patches",
        router="import warmlane_router.main as m; m._MAX_CONNECTION_AGE_SECONDS = 0.3",
        up="import warmlane_cli.supervisor.process as p; p._CHECK_SECONDS = 0.15",
    )
    config = f"[models.default]\n{model_table}engines = 1\n{TLS}"
    with Stack(folder, "--sample", config=config, env=env) as stack:
        stack.ca_file = folder / "first/ca.crt"
        yield stack
    assert stack.process.returncode == 0 and "Traceback" not in stack.stderr


@pytest.fixture
def client(stack):
    with Client(stack.address, ca_file=stack.ca_file) as client:
        yield client


def test_the_sample_and_the_line_that_up_prints_work(stack):
    assert "tokens/s" in stack.stderr and "with TLS" in stack.stdout
    (line,) = [line for line in stack.stdout.splitlines() if "grpcurl" in line]
    printed = shlex.split(line.replace(": 64}", ": 2}"))[1:]
    assert b"FINISH_REASON" in subprocess.check_output([tool("grpcurl"), *printed], timeout=60)
    verifying = ["-cacert", stack.ca_file, stack.address, "grpc.health.v1.Health/Check"]
    assert b'"SERVING"' in subprocess.check_output([tool("grpcurl"), *verifying], timeout=60)


async def test_a_client_needs_tls_and_the_right_authority(stack, monkeypatch):
    for options in {}, {"tls": True}:
        with Client(stack.address, **options) as client, pytest.raises(WarmlaneError):
            client.list_models()
    monkeypatch.setenv("SSL_CERT_FILE", str(stack.ca_file))  # The system's authorities.
    async with AsyncClient(stack.address, tls=True) as client:
        assert "Paris" in (await client.generate(**CAPITAL)).text


def test_commands_reach_it_or_say_why_not(stack):
    at, trusting = ["--address", stack.address], ["--ca-file", stack.ca_file]
    generate = ["generate", "Hello", "--max-new-tokens=1", *at]
    bench = ["bench", "--users=1", "--requests=1", "--max-new-tokens=2", "--prompt-words=1", *at]
    cases = [
        ([*generate, *trusting], 0, "tokens/s"),
        (generate, 1, "pass --tls or --ca-file"),
        ([*generate, "--tls"], 1, "CERTIFICATE_VERIFY_FAILED"),
        ([*generate, "--ca-file", stack.config_path], 1, "holds no certificate"),
        ([*bench, *trusting], 0, "users"),
        (["forget", "anonymous", *at, "--state-dir", stack.folder], 1, "pass --tls or --ca-file"),
        (["status", "--state-dir", stack.state_dir], 0, "anonymous"),
        (["forget", "anonymous", "--state-dir", stack.state_dir], 0, "Engines cleared: 1"),
    ]
    with ThreadPoolExecutor(2) as threads:
        results = threads.map(lambda case: warmlane(*case[0]), cases)
    for (_, code, text), result in zip(cases, results, strict=True):
        assert result.returncode == code and text in result.stdout + result.stderr, result
    key = {"WARMLANE_ADMIN_KEY": (stack.state_dir / "admin.key").read_text()}
    remote = warmlane("status", "--json", *at, *trusting, env=os.environ | key)
    assert json.loads(remote.stdout)["engines"]


def test_a_swapped_certificate_is_served_without_a_restart(stack, client):
    host, port = stack.address.split(":")
    fresh = AUTHORITY.write(stack.folder / "second")
    (stack.folder / "draft").symlink_to(fresh)
    (stack.folder / "draft").replace(stack.folder / "live")
    stack.wait_for(lambda: stack.logs("certificate reloaded"))
    assert ssl.get_server_certificate((host, int(port))) == (fresh / "tls.crt").read_text()
    assert client.list_models()


def test_turning_tls_off_needs_a_restart(stack, client):
    config = stack.config_path.read_text()
    stack.rewrite(config.replace(TLS, ""))
    (line, *_) = stack.wait_for(lambda: stack.logs("config refused"))
    assert line["problem"] == "[tls] cannot be turned off without a restart."
    assert client.list_models()
    stack.rewrite(config)


def test_a_stream_outlives_its_connections_age_while_new_calls_move_on(stack, client):
    port = int(stack.address.split(":")[1])
    stream, connections = client.stream(**ENDLESS), set()
    next(stream)
    while len(connections) < 4:
        client.list_models()
        connections |= {c.laddr for c in psutil.Process().net_connections() if port in c.raddr}
    for _ in range(20):
        assert not next(stream).HasField("finish")
    stream.close()
    assert stack.wait_for(lambda: stack.logs("request finished", status="CANCELLED"))
    assert not stack.logs("engine unlinked")


def test_frozen_children_are_replaced_and_a_stream_goes_on(stack, client):
    def deaths():
        return [line["cause"] for name in names for line in stack.logs(f"{name} died")]

    names = "engine", "warmer", "router"
    assert not deaths()
    engine, warmer, router = (stack.children(name)[0] for name in names)
    stream = client.stream(**count_to(20))
    first = next(stream)
    engine.suspend()
    warmer.suspend()
    assert text_of([first, *stream]) == counted(20)
    assert stack.wait_for(lambda: stack.logs("request finished", failovers=1))
    links = len(stack.logs("engine linked"))
    router.suspend()
    stack.wait_for(lambda: len(stack.logs("engine linked")) > links)
    with Client(f"unix:{(stack.state_dir / 'sockets/router.sock').resolve()}") as local:
        assert "Paris" in local.generate(**CAPITAL).text
    assert deaths() == [f"the {name} was frozen, so it was killed." for name in names]
