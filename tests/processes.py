"""Real warmlane processes, for tests and benchmarks."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

WARMLANE = str(Path(sys.executable).with_name("warmlane"))


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def wait_until(condition, timeout=60):
    """Returns the first true value of `condition()`. The timeout only keeps a test from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def tool(name):
    """The path of a program that `make tools` installs. Only outside CI may it be missing."""
    ours = Path(__file__).parents[1] / ".tools/bin"
    if path := shutil.which(name, path=f"{ours}{os.pathsep}{os.environ['PATH']}"):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def warmlane(*arguments, **options):
    command = [WARMLANE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def patching(folder, **statements):
    """An environment in which each named command, as a child of `up` too, first runs its code."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(
        f"import sys\nfor command, code in {statements!r}.items():\n"
        "    if command in sys.orig_argv:\n        exec(code)\n"
    )
    return {"PYTHONPATH": str(folder), "GRPC_VERBOSITY": "NONE"}


def health(address, service=""):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(address, options) as channel:
        try:
            request = health_pb2.HealthCheckRequest(service=service)
            response = health_pb2_grpc.HealthStub(channel).Check(request, timeout=10)
        except grpc.RpcError as error:
            return error.code().name
    return health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)


def _arguments(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


class Service:
    """A `warmlane` command that listens. Its output is kept in `folder`."""

    def __init__(
        self,
        folder,
        *arguments,
        address=None,
        listen_flag=True,
        executable=WARMLANE,
        env=None,
        log_to=None,
    ):
        """Without `listen_flag`, its config must name `address`."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.address = address or free_address()
        with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                [executable, *map(str, arguments), *["--listen", self.address] * listen_flag],
                stdout=stdout,
                stderr=log_to or stderr,
                cwd=folder,
                env=os.environ | {"XDG_STATE_HOME": str(folder)} | (env or {}),
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def wait_for(self, condition):
        def holds():
            assert self.process.poll() is None, self.stderr
            return condition()

        return wait_until(holds)

    def wait_until_serving(self):
        self.wait_for(lambda: health(self.address) == "SERVING")
        return self

    def logs(self, event, **fields):
        lines = self.stderr.split("\n")[:-1]
        records = [json.loads(line) for line in lines if line.startswith("{")]
        return [r for r in records if r["event"] == event and fields.items() <= r.items()]

    def children(self, command=None):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if command is None or command in _arguments(child)]


class Stack(Service):
    """`warmlane up`, with `config` as its config file if one is given."""

    def __init__(self, folder, *arguments, config=None, **options):
        folder.mkdir(parents=True, exist_ok=True)
        self.config_path = folder / "warmlane.toml"
        if config is not None:
            self.config_path.write_text(config)
            arguments += ("--config", self.config_path)
        self.state_dir = folder / "state"
        super().__init__(folder, "up", "--state-dir", self.state_dir, *arguments, **options)

    def __enter__(self):
        try:
            self.wait_for(lambda: "Serving on" in self.stdout)
        except BaseException:
            self.__exit__()
            raise
        return self

    def engines(self, model):
        return self.children(f"--name={model}")

    def rewrite(self, config):
        """Replaces the config file in one step, as a careful editor does."""
        draft = self.config_path.with_suffix(".draft")
        draft.write_text(config)
        draft.replace(self.config_path)
