import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from warmlane.internal.v1 import engine_pb2, warmer_pb2, warming_pb2
from warmlane_common.rpc import engine_key
from warmlane_common.rpc.grpc_server import Server

METHODS = [
    f"/{service.full_name}/{method.name}"
    for module in (engine_pb2, warmer_pb2, warming_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


@pytest.fixture
async def channel(monkeypatch):
    """To a guarded server that implements nothing but health."""
    monkeypatch.setenv(engine_key.VARIABLE, "k" * 16)
    server = Server("any", "127.0.0.1:0", -1, interceptors=[engine_key.Guard()])
    await server.start()
    async with grpc.aio.insecure_channel(server.address) as channel:
        yield channel
    await server.grpc.stop(0)


async def statuses(channel, metadata):
    return {await channel.unary_unary(method)(b"", metadata=metadata).code() for method in METHODS}


async def test_every_internal_call_needs_the_key(channel):
    ((header, key),) = engine_key.metadata()
    for wrong in (), ((header, key[1:]),):
        assert await statuses(channel, wrong) == {grpc.StatusCode.UNAUTHENTICATED}
    assert await statuses(channel, ((header, key),)) == {grpc.StatusCode.UNIMPLEMENTED}


async def test_probes_need_none(channel):
    request = health_pb2.HealthCheckRequest(service="liveness")
    response = await health_pb2_grpc.HealthStub(channel).Check(request)
    assert response.status == response.SERVING
