"""The image and the Compose file, as far as they can be checked with no container engine."""

import json
import os
import re
import sys
import tomllib
from pathlib import Path

import pytest

from tests.deploy.containers import Container, stand_ins
from tests.deploy.files import DEPLOY, DOCKERFILE, ROOT, pod_templates, read, run
from tests.observability import Jaeger, get
from tests.processes import tool, wait_until, warmlane
from tests.web import send


@pytest.fixture(scope="module")
def service():
    command = [tool("docker-compose"), f"--file={DEPLOY / 'compose.yaml'}", "config"]
    resolved = run(*command, "--format=json", env=os.environ | {"WARMLANE_API_KEY": "a-key"})
    return json.loads(resolved)["services"]["warmlane"]


def test_hadolint_accepts_the_dockerfile():
    run(Path(sys.executable).with_name("hadolint"), DEPLOY / "Dockerfile")


def test_the_builder_is_sent_what_the_dockerfile_copies():
    lines = re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.MULTILINE)
    copied = set(" ".join(lines).split())
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / path).exists() for path in copied)


def test_images_are_tagged_with_this_version(service):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    router, gateway = pod_templates()["router"]["spec"]["containers"]
    assert service["image"] == router["image"] == gateway["image"] == f"warmlane:{version}"


def test_the_service_answers_and_reports_to_jaeger_and_prometheus(service, tmp_path, model_path):
    (job,) = read(DEPLOY / "compose/prometheus.yaml")["scrape_configs"]
    (scraped,) = (int(target.partition(":")[2]) for target in job["static_configs"][0]["targets"])
    public, http = (port["target"] for port in service["ports"])
    with Jaeger(tmp_path / "jaeger") as jaeger:
        ports = stand_ins([public, http, scraped]) | {4318: jaeger.otlp_http.rpartition(":")[2]}
        container = Container(tmp_path / "container", model_path, ports)
        for volume in service["volumes"]:
            files = Path(volume["source"]).iterdir() if volume["type"] == "bind" else []
            container.mount(volume["target"], {file.name: file.read_text() for file in files})
        with container.start(None, service["command"], service["environment"]):
            container.wait_for(lambda: "Serving on" in container.stdout)
            inside = {"env": container.env | {"WARMLANE_ADDRESS": container.at(public)}}
            assert warmlane("generate", "--max-new-tokens=4", "Hi", **inside).returncode == 0
            body = {"inputs": "private", "parameters": {"max_new_tokens": 2}}
            reply = send(container.at(http), "/generate", body, {"Authorization": "Bearer a-key"})
            assert reply.status == 200
            assert "first" in warmlane("status", **inside).stdout
            assert 'tenant="first"' in get(container.at(scraped), "/metrics")[1]
        assert container.process.returncode == 0
        assert wait_until(lambda: jaeger.traces("warmlane-router"))
        (spans,) = wait_until(lambda: jaeger.traces("warmlane-gateway"))
        (root,) = (span for span in spans if span.service == "warmlane-gateway")
        children = sorted((s for s in spans if s.parent_id == root.span_id), key=lambda s: s.name)
        call, key_check = children
        assert call.name.endswith("/Generate") and key_check.name.endswith("/ListModels")
        assert (root.name, call.service) == ("POST /generate", "warmlane-router")
        assert root.tags["warmlane.request_id"] == reply.headers["x-request-id"]
        assert "private" not in repr(spans) and "a-key" not in repr(spans)
