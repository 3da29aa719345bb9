import os
import socket
import subprocess
import sys

import pytest

from tests.processes import free_address
from warmlane_common.errors import UserError
from warmlane_common.telemetry.settings import GRPC, HTTP, Settings, read

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
COLLECTOR = {ENDPOINT: "http://localhost:4317"}
SERVICE = """
import sys
from warmlane_common.telemetry.logs import configure_logs
from warmlane_common.telemetry.setup import telemetry
from warmlane_common.telemetry.tracing import tracer
configure_logs(sys.argv[1])
with telemetry(sys.argv[1]):
    for _ in range(5000):
        tracer.start_span("work").end()
print(any(name.startswith("opentelemetry.sdk") for name in sys.modules))
"""


def run(service, env):
    command = [sys.executable, "-c", SERVICE, service]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=60, check=True
    )


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ({ENDPOINT: " ", "OTEL_SERVICE_NAME": "lab"}, Settings()),
        (COLLECTOR, Settings(GRPC, GRPC)),
        (COLLECTOR | {"OTEL_SDK_DISABLED": "TRUE"}, Settings()),
        (COLLECTOR | {"OTEL_METRICS_EXPORTER": "none"}, Settings(GRPC)),
        (COLLECTOR | {"OTEL_EXPORTER_OTLP_METRICS_PROTOCOL": HTTP}, Settings(GRPC, HTTP)),
        ({ENDPOINT: "http://localhost:4318"}, Settings(HTTP, HTTP)),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "https://localhost/v1/traces"}, Settings(HTTP)),
        ({"OTEL_METRICS_EXPORTER": "otlp, prometheus"}, Settings(None, GRPC, ("localhost", 9464))),
    ],
)
def test_the_variables_choose_what_is_exported(env, settings):
    assert read(env) == settings


@pytest.mark.parametrize(
    "slip",
    [
        {ENDPOINT: "localhost:4317"},
        {ENDPOINT: "http://user:hunter2@localhost:port"},
        {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"},
        {"OTEL_EXPORTER_OTLP_HEADERS": "authorization: hunter2"},
        {"OTEL_EXPORTER_OTLP_HEADERS": 'authorization=hunter2;"x'},
        {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20hunter2%0Ax"},
        {"OTEL_TRACES_EXPORTER": "jaeger"},
        {"OTEL_TRACES_SAMPLER": "sometimes"},
        {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "10%"},
        {"OTEL_METRICS_EXPORTER": "prometheus", "OTEL_EXPORTER_PROMETHEUS_PORT": "99999"},
    ],
)
def test_a_slip_names_its_variable_and_no_secret(slip):
    with pytest.raises(UserError, match=f"^{[*slip][-1]} ") as raised:
        read(COLLECTOR | slip)
    assert "hunter2" not in str(raised.value)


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


@pytest.mark.parametrize("protocol", [GRPC, HTTP])
def test_a_frozen_collector_costs_one_line_and_does_not_hold_the_exit(protocol):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        env = {
            ENDPOINT: f"http://127.0.0.1:{frozen.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
        }
        (line,) = run("router", env).stderr.splitlines()
    assert "telemetry failing" in line
