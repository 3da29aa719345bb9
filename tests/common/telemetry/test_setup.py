import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import free_address
from warmlane_common.lifecycle import SUPERVISED
from warmlane_common.telemetry.setup import exporter_names

GRPC, HTTP = "otlp_proto_grpc", "otlp_proto_http"
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
COLLECTOR = {ENDPOINT: "http://localhost:4317"}
SERVICE = """
import sys
from warmlane_common.telemetry.logs import configure_logs
from warmlane_common.telemetry.setup import telemetry
from warmlane_common.telemetry.tracing import tracer
configure_logs(sys.argv[1])
with telemetry(sys.argv[1]):
    for _ in range(int(sys.argv[2])):
        tracer.start_span("work").end()
print(any(name.startswith("opentelemetry.sdk") for name in sys.modules))
"""


def run(service, env, spans=5000, check=True):
    command = [sys.executable, "-c", SERVICE, service, str(spans)]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=60, check=check
    )


@pytest.mark.parametrize(
    ("env", "traces", "metrics"),
    [
        ({ENDPOINT: " ", "OTEL_SERVICE_NAME": "lab"}, [], []),
        (COLLECTOR, [GRPC], [GRPC]),
        (COLLECTOR | {"OTEL_SDK_DISABLED": "TRUE"}, [], []),
        (COLLECTOR | {"OTEL_SDK_DISABLED": "0"}, [GRPC], [GRPC]),
        (COLLECTOR | {"OTEL_METRICS_EXPORTER": "none"}, [GRPC], []),
        (COLLECTOR | {"OTEL_EXPORTER_OTLP_METRICS_PROTOCOL": "http/protobuf"}, [GRPC], [HTTP]),
        ({ENDPOINT: "http://localhost:4318"}, [HTTP], [HTTP]),
        ({ENDPOINT: "http://localhost:43180/"}, [GRPC], [GRPC]),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "https://localhost/v1/traces"}, [HTTP], []),
        ({"OTEL_METRICS_EXPORTER": "OTLP, prometheus"}, [], [GRPC, "prometheus"]),
    ],
)
def test_the_variables_choose_what_is_exported(monkeypatch, env, traces, metrics):
    monkeypatch.setattr(os, "environ", env)
    assert (exporter_names("traces"), exporter_names("metrics")) == (traces, metrics)


def test_a_bad_value_is_reported_without_its_secret_and_stops_what_the_sdk_would_stop():
    address, headers = free_address(), "OTEL_EXPORTER_OTLP_HEADERS"
    base = {ENDPOINT: f"http://{address}/otlp", "OTEL_EXPORTER_OTLP_TIMEOUT": "0.1"}
    prometheus = {"OTEL_METRICS_EXPORTER": "prometheus"}
    cases = [
        ({ENDPOINT: "http://user:hunter2@127.0.0.1:port"}, 0, "...@127.0.0.1:port"),
        ({headers: "authorization: hunter2"}, 0, "Header format invalid"),
        ({headers: "authorization=Bearer%20hunter2%0Ax"}, 0, "in header value..."),
        ({"OTEL_TRACES_SAMPLER": "sometimes"}, 0, "sampler sometimes"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, 1, '"otlp over http/json" is not'),
        ({"OTEL_TRACES_EXPORTER": "jaeger"}, 1, 'OTEL_TRACES_EXPORTER: "jaeger" is not'),
        (prometheus | {"OTEL_EXPORTER_PROMETHEUS_PORT": "99999"}, 1, "_PORT): a port is"),
    ]
    with ThreadPoolExecutor(2) as threads:
        results = threads.map(lambda case: run("router", base | case[0], 1, check=False), cases)
    for (_, code, text), result in zip(cases, results, strict=True):
        assert result.returncode == code and text in result.stderr, result
        assert "hunter2" not in result.stderr


def test_the_console_exporter_stays_out_of_a_childs_pipe_to_up():
    env = {"OTEL_TRACES_EXPORTER": "console", "OTEL_METRICS_EXPORTER": "console"}
    assert '"name": "work"' in run("router", env, spans=1).stdout
    child = run("router", env | {SUPERVISED: "1"}, spans=1)
    assert child.stdout == "True\n" and '"name": "work"' in child.stderr


@pytest.mark.parametrize(("service", "env"), [("router", {}), ("up", COLLECTOR)])
def test_the_sdk_is_imported_only_to_export(service, env):
    assert run(service, env).stdout == "False\n"


def test_a_dead_collectors_credentials_stay_out_of_the_log():
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://{free_address()}/v1/traces?token=hunter2",
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20hunter2",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "none",
    }
    log = run("router", env).stderr
    assert "/v1/traces?..." in log and "hunter2" not in log


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_frozen_collector_costs_one_line_and_does_not_hold_the_exit(protocol):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        env = {
            ENDPOINT: f"http://127.0.0.1:{frozen.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
        }
        (line,) = run("router", env).stderr.splitlines()
    assert "telemetry failing" in line
