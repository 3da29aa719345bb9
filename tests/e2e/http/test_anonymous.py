"""A gateway of its own, in front of a router that has no tenants."""

import asyncio
import contextlib
import ssl

import aiohttp
import pytest
from aiohttp import web

from tests.certificates import Authority
from tests.processes import warmlane
from tests.web import Gateway, send
from warmlane_common.rpc.router_address import RouterAddress
from warmlane_gateway import connections, exchange
from warmlane_gateway.access import Access
from warmlane_gateway.app import create_app
from warmlane_gateway.router import connect

LOOPBACK = Access("127.0.0.1:8080", allow_anonymous=False)
EVERYWHERE = Access("0.0.0.0:8080", allow_anonymous=False)
ALLOWED = Access("0.0.0.0:8080", allow_anonymous=True)


@contextlib.asynccontextmanager
async def caller(stack, access):
    """Of a gateway that believes `access`, but listens on loopback."""
    async with connect(RouterAddress(stack.address)) as router:
        await (runner := web.AppRunner(create_app(router, access))).setup()
        listener = await connections.Connections(runner.server).listen("127.0.0.1", 0, tls=None)
        port = listener.sockets[0].getsockname()[1]
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client:
            yield client, port
        listener.close()
        await runner.cleanup()


@pytest.mark.parametrize(
    ("access", "headers", "status"),
    [
        (LOOPBACK, {}, 200),
        (LOOPBACK, {"Host": "[::1]", "Authorization": "Bearer any"}, 200),
        (LOOPBACK, {"Host": "example.com:8080"}, 403),
        (LOOPBACK, {"Origin": "https://example.com", "Authorization": "Bearer any"}, 403),
        (EVERYWHERE, {"Host": "localhost", "Authorization": "Bearer any"}, 403),
        (ALLOWED, {"Host": "example.com:8080"}, 200),
        (ALLOWED, {"Origin": "null"}, 403),
    ],
)
async def test_only_programs_on_this_machine_are_served(stack, access, headers, status):
    async with caller(stack, access) as (client, _):
        assert (await client.get("/v1/models", headers=headers)).status == status


async def test_a_body_that_stalls_is_given_up_on(stack, monkeypatch):
    monkeypatch.setattr(exchange, "BODY_SECONDS", 0.01)
    async with caller(stack, LOOPBACK) as (_, port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            assert b" 408 " in await reader.readline()


async def is_closed(reader):
    with contextlib.suppress(ConnectionResetError):
        await asyncio.wait_for(reader.read(), 60)
    return True


async def test_the_oldest_connection_without_a_key_gives_way_to_a_new_one(stack, monkeypatch):
    monkeypatch.setattr(connections, "MOST_KEYLESS", 4)
    async with caller(stack, LOOPBACK) as (client, port):
        silent = [await asyncio.open_connection("127.0.0.1", port) for _ in range(6)]
        assert (await client.get("/v1/models")).status == 200
        assert all([await is_closed(reader) for reader, _ in silent[:3]])
        assert not any(reader.at_eof() for reader, _ in silent[3:])
        for _, writer in silent:
            writer.close()


@pytest.mark.parametrize("endless", [False, True], ids=["silent", "endless headers"])
async def test_a_connection_without_a_key_is_bounded(stack, monkeypatch, endless):
    monkeypatch.setattr(connections, "_KEYLESS_SECONDS", 600 if endless else 0.01)
    async with caller(stack, LOOPBACK) as (_, port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(b"GET / HTTP/1.1\r\n" + b"a: %b\r\n" % (b"a" * 8000) * 9 * endless)
            assert await is_closed(reader)


def test_it_does_not_start_beyond_loopback(stack):
    done = warmlane("gateway", "--router", stack.address, "--listen", "0.0.0.0:0")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith("error: anyone who can reach")) == (1, True)


def test_it_speaks_tls_with_a_certificate_that_rotates(stack, tmp_path):
    old, new = Authority(), Authority()
    old.write(tmp_path / "live")
    config = tmp_path / "warmlane.toml"
    config.write_text('[tls]\ncert_file = "live/tls.crt"\nkey_file = "live/tls.key"\n')
    proxy = {"http_proxy": "http://127.0.0.1:1", "grpc_proxy": "http://127.0.0.1:1"}

    def is_signed_by(authority):
        trust = ssl.create_default_context(cadata=authority.pem.decode())
        with contextlib.suppress(ssl.SSLCertVerificationError):
            return send(gateway.address, "/health", tls=trust).status == 200

    with Gateway(tmp_path, "--router", stack.address, "--config", config, env=proxy) as gateway:
        assert is_signed_by(old) and not is_signed_by(new)
        new.write(tmp_path / "live")
        gateway.wait_for(lambda: is_signed_by(new))
    assert gateway.process.returncode == 0
