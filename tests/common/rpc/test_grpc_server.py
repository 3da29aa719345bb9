import asyncio
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from warmlane_common.rpc import grpc_server

PATIENCE = "grpc.server_max_unrequested_time_in_server"


@pytest.mark.parametrize(("seconds", "cancels"), [(1, True), (None, False)], ids=["short", "ours"])
async def test_an_rpc_waits_for_a_busy_loop(tmp_path, monkeypatch, seconds, cancels):
    """gRPC's own patience is 30 seconds. The short one shows that this option decides it."""
    options = dict(grpc_server._OPTIONS)
    assert options[PATIENCE] >= 600
    options[PATIENCE] = seconds or options[PATIENCE]
    monkeypatch.setattr(grpc_server, "_OPTIONS", list(options.items()))
    server = grpc_server.Server("test", f"unix:{tmp_path}/s", 2**20)
    await server.start()
    with grpc.insecure_channel(server.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        checks = [check.future(health_pb2.HealthCheckRequest()) for _ in range(5)]
        time.sleep(2.5)
        codes = [await asyncio.to_thread(each.code) for each in checks]
    await server.stop()
    assert (grpc.StatusCode.CANCELLED in codes) == cancels
