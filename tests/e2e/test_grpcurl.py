import json
import shlex
import subprocess

import pytest

from tests.processes import tool

SERVICE = "warmlane.v1.InferenceService"


def grpcurl(*arguments):
    command = [tool("grpcurl"), "-plaintext", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_the_line_that_up_prints_streams_an_answer(stack):
    (line,) = [line for line in stack.stdout.splitlines() if "grpcurl" in line]
    result = grpcurl(*shlex.split(line)[2:])
    chunks = json.loads("[" + result.stdout.replace("}\n{", "},{") + "]")
    assert "".join(chunk.get("text", "") for chunk in chunks).strip()
    assert chunks[-1]["finish"]["reason"].startswith("FINISH_REASON_")


@pytest.mark.parametrize(
    ("symbol", "kind"),
    [
        (SERVICE, "service"),
        (f"{SERVICE}.GenerateStream", "method"),
        ("warmlane.v1.GenerateRequest", "message"),
    ],
)
def test_describe(stack, symbol, kind):
    assert f"{symbol} is a {kind}:" in grpcurl(stack.address, "describe", symbol).stdout


def test_only_public_services_are_listed(stack):
    assert set(grpcurl(stack.address, "list").stdout.split()) == {
        SERVICE,
        "warmlane.v1.AdminService",
        "grpc.health.v1.Health",
        "grpc.reflection.v1alpha.ServerReflection",
    }


@pytest.mark.parametrize("service", ["", "liveness", "readiness", SERVICE])
def test_health(stack, service):
    request = json.dumps({"service": service})
    result = grpcurl("-d", request, stack.address, "grpc.health.v1.Health/Check")
    assert json.loads(result.stdout) == {"status": "SERVING"}


def test_an_error_shows_its_reason(stack):
    result = grpcurl("-d", '{"model": "x", "prompt": "a"}', stack.address, f"{SERVICE}/Generate")
    assert "Code: NotFound" in result.stderr
    assert '"reason": "MODEL_NOT_FOUND"' in result.stderr
