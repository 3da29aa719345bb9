"""What is in deploy/, as data."""

import functools
import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.processes import tool

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
MONITORING = DEPLOY / "monitoring"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
IMAGE_ENV = dict(re.findall(r"^ENV (?!PATH=)(\w+)=(.*)", DOCKERFILE, re.MULTILINE))
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])


def read(path):
    return yaml.safe_load(path.read_text())


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@functools.cache
def manifests(name="base"):
    return run(tool("kustomize"), "build", DEPLOY / "kubernetes" / name)


def built(kind):
    """The base's objects of one kind, by name."""
    objects = yaml.load_all(manifests(), yaml.CSafeLoader)
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def pod_templates():
    workloads = built("Deployment") | built("StatefulSet")
    return {name: workload["spec"]["template"] for name, workload in workloads.items()}


def flags(template):
    arguments = template["spec"]["containers"][0].get("args", [])
    return dict(argument.removeprefix("--").split("=", 1) for argument in arguments[1:])


def rules():
    return [rule for group in read(MONITORING / "rules.yaml")["groups"] for rule in group["rules"]]
