import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from warmlane.internal.v1 import engine_pb2, warmer_pb2, warming_pb2
from warmlane_common.rpc import engine_key
from warmlane_common.rpc.grpc_channel import internal_channel
from warmlane_common.rpc.grpc_server import Server

METHODS = [
    f"/{service.full_name}/{method.name}"
    for module in (engine_pb2, warmer_pb2, warming_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


@pytest.fixture
async def address(monkeypatch):
    """Of a guarded server that implements nothing but health."""
    monkeypatch.setenv(engine_key.VARIABLE, "k" * 16)
    server = Server("any", "127.0.0.1:0", -1, interceptors=[engine_key.Guard()])
    await server.start()
    yield server.address
    await server.grpc.stop(0)


async def statuses(channel, **options):
    rpcs = [channel.stream_stream(method)(**options) for method in METHODS]
    for kind in channel.unary_unary, channel.unary_stream:
        rpcs += [kind(method)(b"", **options) for method in METHODS]
    return {await rpc.code() for rpc in rpcs}


async def test_every_internal_rpc_needs_the_key(address):
    async with grpc.aio.insecure_channel(address) as channel:
        for wrong in (), (("warmlane-engine-key-bin", b"k" * 15),):
            assert await statuses(channel, metadata=wrong) == {grpc.StatusCode.UNAUTHENTICATED}


async def test_an_internal_channel_sends_it_with_every_kind_of_rpc(address):
    async with internal_channel(address) as channel:
        assert await statuses(channel) == {grpc.StatusCode.UNIMPLEMENTED}


async def test_probes_need_none(address):
    request = health_pb2.HealthCheckRequest(service="liveness")
    async with grpc.aio.insecure_channel(address) as channel:
        response = await health_pb2_grpc.HealthStub(channel).Check(request)
    assert response.status == response.SERVING
