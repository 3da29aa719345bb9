"""What must agree between the manifests, and which no API server checks."""

import itertools
import re
import tomllib

import pytest

from tests.deploy.files import built, flags, pod_templates
from warmlane_common.config.load import validate
from warmlane_common.config.schema import Config
from warmlane_common.config.units import parse_seconds


@pytest.fixture(scope="module")
def pods():
    return pod_templates()


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setenv("WARMLANE_API_KEY", "a-key")
    return validate(Config, tomllib.loads(built("ConfigMap")["config"]["data"]["warmlane.toml"]))


def selects(selector, pod):
    return selector.items() <= pod["metadata"]["labels"].items()


def is_allowed(direction, pod, peer, port):
    """Whether the policies let `pod` reach `peer` ("egress") or be reached by it ("ingress")."""

    def names(selector, pod):
        return selector is not None and selects(selector.get("matchLabels", {}), pod)

    policies = [policy["spec"] for policy in built("NetworkPolicy").values()]
    policies = [policy for policy in policies if names(policy["podSelector"], pod)]
    isolated = any(direction.title() in policy.get("policyTypes", ()) for policy in policies)
    for rule in (rule for policy in policies for rule in policy.get(direction, [])):
        peers, ports = rule.get("to") or rule.get("from"), rule.get("ports")
        is_peer = not peers or any(names(each.get("podSelector"), peer) for each in peers)
        if is_peer and (not ports or port in [each["port"] for each in ports]):
            return True
    return not isolated


def test_a_pod_can_reach_the_services_in_its_flags_and_no_other_internal_one(pods):
    for name, service in built("Service").items():
        (server,) = (pod for pod in pods.values() if selects(service["spec"]["selector"], pod))
        ports = {each["port"] for each in service["spec"]["ports"]}
        containers = server["spec"]["containers"]
        assert ports <= {each["containerPort"] for c in containers for each in c["ports"]}
        for client, port in itertools.product(pods.values(), ports):
            dials = any(re.search(rf"\b{name}:{port}$", value) for value in flags(client).values())
            reaches = is_allowed("egress", client, server, port)
            reaches &= is_allowed("ingress", server, client, port)
            assert reaches == (dials or name == "router"), (client["metadata"], name)


def test_a_stopping_pod_has_time_for_the_longest_answer(pods, config):
    longest = max(tenant.max_runtime for tenant in config.tenants.values())
    router, engine = pods["router"]["spec"], pods["engine"]["spec"]
    (pre_stop,) = {c["lifecycle"]["preStop"]["sleep"]["seconds"] for c in router["containers"]}
    assert longest < config.drain_timeout < router["terminationGracePeriodSeconds"] - pre_stop
    drain_seconds = parse_seconds(flags(pods["engine"])["drain-timeout"])
    assert longest < drain_seconds < engine["terminationGracePeriodSeconds"]


def test_the_engines_are_those_that_the_config_describes(pods, config):
    given = flags(pods["engine"])
    assert config.models[given["name"]].source == given["model"]
    assert config.warming.timeout == parse_seconds(given["warming-timeout"])


def test_the_warmer_can_find_an_engine_that_is_not_ready():
    service = built("Service")["engines"]["spec"]
    assert service["clusterIP"] == "None"
    assert service["publishNotReadyAddresses"]


def test_each_disruption_budget_covers_its_pods(pods):
    budgets = built("PodDisruptionBudget")
    for name in "router", "engine":
        assert selects(budgets[name]["spec"]["selector"]["matchLabels"], pods[name])
