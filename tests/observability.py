"""A real Jaeger and a real Prometheus, on loopback ports."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from tests.processes import free_address, tool, wait_until


def get(address, path, **query):
    """The status and the body."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET", f"{path}?{urlencode(query)}")
        response = connection.getresponse()
        return response.status, response.read().decode()


def _start(log_path, command, ready):
    with log_path.open("a") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)

    def is_ready():
        assert process.poll() is None, log_path.read_text()
        with contextlib.suppress(OSError):
            return ready()

    try:
        wait_until(is_ready)
    except BaseException:
        _stop(process)
        raise
    return process


def _stop(process):
    process.kill()
    process.wait()


@dataclass
class Span:
    trace_id: str
    span_id: str
    parent_id: str | None
    links: list  # Of (trace id, span id).
    service: str
    name: str
    start: float  # In seconds, like the next.
    duration: float
    tags: dict
    resource: dict
    events: list


def _spans(trace):
    def values(tags):
        return {tag["key"]: tag["value"] for tag in tags}

    def references(span, kind):
        chosen = (r for r in span["references"] if r["refType"] == kind)
        return [(r["traceID"].zfill(32), r["spanID"]) for r in chosen]

    return [
        Span(
            trace_id=span["traceID"].zfill(32),
            span_id=span["spanID"],
            parent_id=next((span_id for _, span_id in references(span, "CHILD_OF")), None),
            links=references(span, "FOLLOWS_FROM"),
            service=trace["processes"][span["processID"]]["serviceName"],
            name=span["operationName"],
            start=span["startTime"] / 1e6,
            duration=span["duration"] / 1e6,
            tags=values(span["tags"]),
            resource=values(trace["processes"][span["processID"]]["tags"]),
            events=[values(event["fields"]) for event in span["logs"]],
        )
        for span in sorted(trace["spans"], key=lambda span: (span["startTime"], -span["duration"]))
    ]


class Jaeger:
    """`process` is its OTLP receiver: kill or freeze that, and `start` it on the same ports."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._grpc, self._http, self._thrift, self._query = (free_address() for _ in range(4))
        self.otlp_grpc, self.otlp_http = f"http://{self._grpc}", f"http://{self._http}"
        self.process = None

    def __enter__(self):
        unused = ["admin.http.", "http-server.", "query.grpc-server."]
        unused += [f"processor.{name}.server-" for name in ("jaeger-binary", "jaeger-compact")]
        unused += ["processor.zipkin-compact.server-"]
        command = [
            tool("jaeger-all-in-one"),
            "--memory.max-traces=20000",
            f"--collector.http-server.host-port={self._thrift}",
            f"--collector.grpc-server.host-port={free_address()}",
            f"--query.http-server.host-port={self._query}",
            *(f"--{name}host-port=127.0.0.1:0" for name in unused),
        ]
        self._store = _start(
            self.folder / "jaeger.log", command, lambda: get(self._query, "/api/services")[0] == 200
        )
        try:
            self.start()
        except BaseException:
            _stop(self._store)
            raise
        return self

    def __exit__(self, *_):
        _stop(self.process)
        _stop(self._store)

    def start(self):
        def listens():
            host, port = self._http.split(":")
            socket.create_connection((host, port)).close()
            return True

        if self.process:
            _stop(self.process)
        script, metrics = Path(__file__).with_name("otlp_receiver.py"), self.folder / "metrics"
        metrics.touch()
        command = [sys.executable, "-P", script, self._grpc, self._http, self._thrift, metrics]
        self.process = _start(self.folder / "receiver.log", command, listens)

    def trace(self, trace_id):
        """The spans that have arrived so far, by their start."""
        status, body = get(self._query, f"/api/traces/{trace_id}")
        return _spans(json.loads(body)["data"][0]) if status == 200 else []

    def traces(self, service, **query):
        _, body = get(self._query, "/api/traces", service=service, limit=1000, **query)
        return [_spans(trace) for trace in json.loads(body)["data"]]

    def metrics(self):
        """Every export of metrics that the receiver has had, in OTLP's JSON form."""
        return [json.loads(line) for line in (self.folder / "metrics").read_text().split("\n")[:-1]]


class Prometheus:
    """Scrapes each HOST:PORT of `targets` twice a second, as the job "warmlane"."""

    def __init__(self, folder, targets, rule_files=()):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.address = free_address()
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(Path(path).resolve()) for path in rule_files],
            "scrape_configs": [
                {"job_name": "warmlane", "static_configs": [{"targets": list(targets)}]}
            ],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))

    def __enter__(self):
        command = [
            tool("prometheus"),
            f"--config.file={self.folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={self.folder / 'data'}",
            f"--web.listen-address={self.address}",
        ]
        self.process = _start(
            self.folder / "prometheus.log", command, lambda: get(self.address, "/-/ready")[0] == 200
        )
        return self

    def __exit__(self, *_):
        _stop(self.process)

    def api(self, path, **query):
        status, body = get(self.address, f"/api/v1/{path}", **query)
        assert status == 200, body
        return json.loads(body)["data"]

    def query(self, promql):
        """A (labels, value) pair for each series. The first scrape comes after about 5 s."""
        result = self.api("query", query=promql)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]
