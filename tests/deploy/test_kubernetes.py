"""The manifests go into a real API server, and the pods that it stores run as plain processes."""

import base64
import contextlib
import json
import os
import re
from pathlib import Path

import pytest
import yaml
from cryptography import x509

from tests.deploy import queries
from tests.deploy.api_server import ApiServer
from tests.deploy.containers import Pod, stand_ins
from tests.deploy.files import DEPLOY, MONITORING, built, flags, manifests, pod_templates, read, run
from tests.observability import Prometheus
from tests.processes import health, tool, wait_until
from tests.web import send
from warmlane.client import Client, WarmlaneError

PUBLIC_PORT = 50051


def make_secrets(api, folder, *arguments):
    path = f"{Path(tool('kubectl')).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "KUBECONFIG": str(api.kubeconfig)}
    return run(DEPLOY / "make-secrets", folder, *arguments, env=env)


def with_ledger(config):
    """Some alerts are on the ledger's metrics."""
    return config.replace('database = "off"', "")


def succeeds(done):
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("api")) as api:
        succeeds(api.apply(manifests()))
        succeeds(api.apply(make_secrets(api, api.folder / "secrets", "localhost")))
        yield api


@pytest.fixture(scope="module")
def pods(api, tmp_path_factory, model_path):
    folder = tmp_path_factory.mktemp("pods")
    objects = api.objects("configmaps,secrets,deployments,statefulsets")
    for (kind, _), each in objects.items():
        if kind == "ConfigMap" and "warmlane.toml" in each.get("data", {}):
            each["data"]["warmlane.toml"] = with_ledger(each["data"]["warmlane.toml"])
    ports = stand_ins(p["port"] for s in built("Service").values() for p in s["spec"]["ports"])
    with contextlib.ExitStack() as scope:

        def start(kind, name, index=0):
            template = objects[kind, name]["spec"]["template"]
            pod = Pod(folder / f"{name}-{index}", model_path, ports, objects, template, index)
            return scope.enter_context(pod)

        pods = {name: start("Deployment", name) for name in ("valkey", "router")}
        pods["gateway"] = start("Deployment", "router", 1)
        pods["warmer"] = start("StatefulSet", "warmer")
        for pod in pods["router"], pods["warmer"]:  # Neither needs an engine to be ready.
            pod.wait_for(lambda pod=pod: pod.passes("readiness"))
        pods["engine"] = engine = start("Deployment", "engine")
        engine.wait_for(lambda: engine.passes("startup"))
        pods["router"].wait_for(lambda: health(pods["router"].at(PUBLIC_PORT)) == "SERVING")
        yield pods


@pytest.fixture(scope="module")
def prometheus(api, pods, tmp_path_factory):
    """With the scrape config that we ship. It finds the router's pod in the API server."""
    router, pod = pods["router"], pod_templates()["router"]
    pod |= {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"]["name"] = "router-1"
    for port in pod["spec"]["containers"][0]["ports"]:
        port["containerPort"] = int(router.localize(str(port["containerPort"])))
    succeeds(api.apply(json.dumps(pod)))
    running = json.dumps({"status": {"phase": "Running", "podIP": "127.0.0.1"}})
    succeeds(api.kubectl("patch", "pod/router-1", "--subresource=status", f"--patch={running}"))

    prometheus = Prometheus(tmp_path_factory.mktemp("prometheus"), [], [MONITORING / "rules.yaml"])
    path = prometheus.folder / "prometheus.yml"
    (job,) = read(MONITORING / "prometheus.yaml")["scrape_configs"]
    job["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(api.kubeconfig)
    path.write_text(json.dumps(read(path) | {"scrape_configs": [job]}))
    with prometheus:
        yield prometheus


@pytest.fixture(scope="module")
def refusal(pods):
    """A tenant is added to the running router. It misses its target, and then meets its limit."""
    router = pods["router"]
    config = with_ledger(built("ConfigMap")["config"]["data"]["warmlane.toml"])
    config += '[tenants.second]\napi_keys = ["second"]\ntokens_per_day = 99\n'
    config += 'requests_per_minute = 1\ninter_token_target = "0.01ms"\n'
    router.mount("/etc/warmlane", {"warmlane.toml": config})
    router.wait_for(lambda: router.logs("config reloaded", tenants=2))
    with Client(router.at(PUBLIC_PORT), "second") as client:
        client.generate(prompt="1, 2,", max_new_tokens=4, ignore_eos=True)
        with pytest.raises(WarmlaneError) as refused:
            client.generate(prompt="1, 2,", max_new_tokens=4)
    return refused.value


def test_the_overlay_with_a_shared_model_volume_is_accepted(api):
    succeeds(api.apply(manifests("shared-models"), "--dry-run=server"))


@pytest.mark.parametrize(
    ("ours", "slip", "complaint"),
    [
        ("minReadySeconds", "minReadySecond", "minReadySecond"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
    ],
)
def test_the_server_would_notice_a_slip(api, ours, slip, complaint):
    engine = yaml.dump(built("Deployment")["engine"]).replace(ours, slip)
    done = api.apply(engine, "--dry-run=server", "--server-side")
    assert done.returncode != 0
    assert complaint in done.stderr


def test_an_engine_pod_is_guaranteed_whole_cpus(api):
    pod = {"apiVersion": "v1", "kind": "Pod"} | pod_templates()["engine"]
    pod["metadata"]["name"] = "engine-1"
    stored = json.loads(api.apply(json.dumps(pod), "--dry-run=server", "--output=json").stdout)
    assert stored["status"]["qosClass"] == "Guaranteed"
    assert stored["spec"]["containers"][0]["resources"]["limits"]["cpu"].isdigit()


def test_secrets_made_again_keep_their_keys_and_renew_the_certificate(api):
    tls, keys = yaml.safe_load_all(make_secrets(api, api.folder / "secrets"))
    earlier = {name: secret["data"] for (_, name), secret in api.objects("secrets").items()}
    assert keys["data"] == earlier["keys"]
    assert tls["data"]["ca.crt"] == earlier["internal-tls"]["ca.crt"]

    certificate = x509.load_pem_x509_certificate(base64.b64decode(tls["data"]["tls.crt"]))
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    valkey = re.search(r"//(.*):", flags(pod_templates()["router"])["valkey"])[1]
    assert names.get_values_for_type(x509.DNSName) == ["warmlane.internal", valkey]


def test_the_pods_pass_their_probes_and_answer_a_request(pods, prometheus):
    for name in "router", "engine", "warmer":
        assert all(pods[name].passes(probe) for probe in ("startup", "readiness", "liveness"))
    assert pods["warmer"].wait_for(lambda: pods["warmer"].logs("engine warmed"))

    router = pods["router"]
    with Client(router.at(PUBLIC_PORT), router.env["WARMLANE_API_KEY"]) as client:
        assert "4" in client.generate(prompt="1, 2, 3,", max_new_tokens=4, temperature=0).text
    with Client(router.at(PUBLIC_PORT), router.env["WARMLANE_ADMIN_KEY"]) as admin:
        assert router.wait_for(lambda: admin.status().limits_shared)


def test_the_gateway_serves_its_routers_tenants_without_holding_a_key(pods):
    gateway, key = pods["gateway"], pods["router"].env["WARMLANE_API_KEY"]
    address = gateway.at(gateway.spec["readinessProbe"]["tcpSocket"]["port"])
    gateway.wait_for(lambda: gateway.logs("gateway listening"))
    gateway.wait_for(lambda: send(address, "/health").status == 200)
    assert key not in gateway.env.values()
    assert send(address, "/v1/models").status == 401
    assert send(address, "/v1/models", None, {"Authorization": f"Bearer {key}"}).status == 200


def test_an_edit_of_the_config_map_applies_without_a_restart(refusal):
    assert refusal.reason == "REQUEST_RATE_LIMIT"


def test_every_query_names_real_metrics_and_labels(prometheus, refusal):
    wait_until(lambda: all(prometheus.query(query) for query in queries.of_dashboard()))
    for query, shown in (queries.of_dashboard() | queries.of_rules()).items():
        prometheus.query(query)
        assert not queries.unknown_names(query, shown, prometheus), query


def test_the_autoscaler_gets_its_figure_through_the_adapters_rule(prometheus):
    (rule,) = read(MONITORING / "adapter.yaml")["rules"]["external"]
    (wanted,) = built("HorizontalPodAutoscaler")["engine"]["spec"]["metrics"]
    metric = wanted["external"]["metric"]
    assert (
        re.sub(rule["name"]["matches"], rule["name"]["as"], rule["seriesQuery"]) == metric["name"]
    )

    (namespace_label,) = rule["resources"]["overrides"]
    labels = metric["selector"]["matchLabels"] | {namespace_label: "warmlane"}
    matchers = ",".join(f'{label}="{value}"' for label, value in labels.items())
    query = rule["metricsQuery"].replace("<<.Series>>", rule["seriesQuery"])
    query = query.replace("<<.LabelMatchers>>", matchers)
    ((found, _),) = wait_until(lambda: prometheus.query(query))
    assert found == {"model": flags(pod_templates()["engine"])["name"]}
