"""Starts the exporters that the OTEL_* variables name. The SDK reads and checks the other ones.

The SDK is slow to import, so it is imported only once an exporter is asked for.
"""

import contextlib
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import structlog
from opentelemetry import metrics, trace

from warmlane_common import lifecycle
from warmlane_common.errors import UserError, quote

log = structlog.get_logger()

_FLUSH_SECONDS = 1.8
_SUPERVISED_FLUSH_SECONDS = _FLUSH_SECONDS / 3  # `up` stops three kinds of service in turn.
_QUIET_SECONDS = 600.0
# Only the config adds series. The SDK's own limit, 2,000, would be reached by 200 tenants.
_SERIES_PER_METRIC = 100_000
_OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
# A URL's query, its user and password, and the value that a complaint about a header quotes.
_SECRETS = re.compile(r"(?<=\?)\S+|[^/\s]+(?=@)|(header[^:'\"]*)[:'\"].+", re.I | re.S)


@contextlib.contextmanager
def telemetry(service: str) -> Iterator[None]:
    """Exports until the scope ends. Only a router has metrics, since engines report to it."""
    library = logging.getLogger("opentelemetry")
    library.handlers, library.propagate = [_ThrottledHandler()], False
    # This logger quotes a caller's malformed tracestate, which the W3C says to ignore.
    logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)
    traces = exporter_names("traces") if service != "up" else []
    meters = exporter_names("metrics") if service == "router" else []
    try:
        shutdowns = _start(service, traces, meters) if traces or meters else []
    except (UserError, ImportError):
        raise
    except Exception as error:  # The SDK has no one type for these, and raises some on import.
        raise UserError(f"an OTEL_* variable has a bad value: {_redact(error)}") from None
    try:
        yield
    finally:
        _flush(shutdowns, _SUPERVISED_FLUSH_SECONDS if _is_supervised() else _FLUSH_SECONDS)


def exporter_names(signal: str) -> list[str]:
    """The names of the SDK's entry points. Beyond its rules, an endpoint alone turns OTLP on."""
    if _variable("SDK_DISABLED").lower() == "true":
        return []
    endpoint, protocol = (
        _variable(f"EXPORTER_OTLP_{signal}_{setting}") or _variable(f"EXPORTER_OTLP_{setting}")
        for setting in ("ENDPOINT", "PROTOCOL")
    )
    looks_like_http = re.search(r"://[^/]*(:4318\b|/+[^/])", endpoint)  # That port, or a path.
    protocol = protocol.lower() or ("http/protobuf" if looks_like_http else "grpc")
    otlp = _OTLP_EXPORTERS.get(protocol, f"otlp over {protocol}")
    listed = _variable(f"{signal}_EXPORTER").lower() or ("otlp" if endpoint else "none")
    names = dict.fromkeys(name.strip() for name in listed.split(","))
    return [otlp if name == "otlp" else name for name in names if name != "none"]


def _start(service: str, traces: list[str], meters: list[str]) -> list[Callable[[], None]]:
    """Installs the global providers, and returns the functions that flush and stop them."""
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.metrics.view import View
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if _variable("EXPORTER_OTLP_COMPRESSION") == "none":  # Standard, but the SDK refuses it.
        del os.environ["OTEL_EXPORTER_OTLP_COMPRESSION"]
    given = OTELResourceDetector().detect().attributes.get("service.name")
    # The children of `up` all inherit one environment, so there the given name is a prefix.
    name = given if given and not _is_supervised() else f"{given or 'warmlane'}-{service}"
    version = Resource({"service.version": metadata.version("warmlane")})
    resource = version.merge(Resource.create({"service.name": name}))
    shutdowns: list[Callable[[], None]] = []
    if traces:
        tracer_provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in traces:
            tracer_provider.add_span_processor(BatchSpanProcessor(_exporter("traces", exporter)))
        trace.set_tracer_provider(tracer_provider)
        shutdowns.append(tracer_provider.shutdown)
    if meters:
        readers = [
            _serve_prometheus()
            if exporter == "prometheus"
            else PeriodicExportingMetricReader(_exporter("metrics", exporter))
            for exporter in meters
        ]
        views = [View(instrument_name="*", aggregation_cardinality_limit=_SERIES_PER_METRIC)]
        meter_provider = MeterProvider(readers, resource, shutdown_on_exit=False, views=views)
        metrics.set_meter_provider(meter_provider)
        shutdowns.append(meter_provider.shutdown)
    return shutdowns


def _exporter(signal: str, name: str) -> Any:
    installed = metadata.entry_points(group=f"opentelemetry_{signal}_exporter")
    if name not in installed.names:
        raise UserError(f"OTEL_{signal.upper()}_EXPORTER: {quote(name)} is not installed.")
    # A supervised child's stdout is its pipe to `up`.
    options = {"out": sys.stderr} if name == "console" and _is_supervised() else {}
    return installed[name].load()(**options)


def _serve_prometheus() -> Any:
    """The SDK's own entry point would add labels for the instrumentation scope to every series."""
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import start_http_server

    reader = PrometheusMetricReader(scope_info_enabled=False)
    host = _variable("EXPORTER_PROMETHEUS_HOST") or "localhost"
    port = _variable("EXPORTER_PROMETHEUS_PORT") or "9464"
    try:
        if not 0 < int(port) < 2**16:  # The socket library would wrap it around.
            raise ValueError("a port is from 1 to 65535")
        start_http_server(int(port), host)
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot serve metrics on {host}:{port} (OTEL_EXPORTER_PROMETHEUS_HOST and _PORT): "
            f"{getattr(error, 'strerror', None) or error}."
        ) from None
    return reader


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name.upper()}", "").strip()


def _redact(message: object) -> str:
    return _SECRETS.sub(r"\1...", str(message))


def _is_supervised() -> bool:
    return lifecycle.SUPERVISED in os.environ


def _flush(shutdowns: list[Callable[[], None]], seconds: float) -> None:
    """The SDK's own timeouts do not interrupt an export, so a stuck thread is abandoned."""
    deadline = time.monotonic() + seconds
    threads = [threading.Thread(target=shutdown, daemon=True) for shutdown in shutdowns]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())


class _ThrottledHandler(logging.Handler):
    """Logs few of the SDK's warnings. A dead collector causes one for every batch and retry."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if (now := time.monotonic()) >= self._quiet_until.get(record.name, 0):
            self._quiet_until[record.name] = now + _QUIET_SECONDS
            log.warning("telemetry failing", problem=_redact(record.getMessage()))
