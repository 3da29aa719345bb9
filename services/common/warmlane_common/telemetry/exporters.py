"""Sets up OpenTelemetry's SDK. Each exporter is imported only if it is asked for."""

import importlib
import importlib.metadata
from collections.abc import Callable
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.metrics.view import View
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from warmlane_common.errors import UserError
from warmlane_common.telemetry.settings import GRPC, Settings

# Only the config adds series. The SDK's own limit, 2,000, would be reached by 200 tenants.
_SERIES_PER_METRIC = 100_000


def start(settings: Settings, service: str, supervised: bool) -> list[Callable[[], None]]:
    """Installs the global providers, and returns what flushes and stops each."""
    resource, shutdowns = _resource(service, supervised), []
    if settings.traces:
        shutdowns.append(_start_traces(settings.traces, resource))
    if settings.metrics or settings.prometheus:
        shutdowns.append(_start_metrics(settings, resource))
    return shutdowns


def _resource(service: str, supervised: bool) -> Resource:
    given = OTELResourceDetector().detect().attributes.get("service.name")
    # The children of `up` all inherit one environment.
    name = given if given and not supervised else f"{given or 'warmlane'}-{service}"
    version = Resource({"service.version": importlib.metadata.version("warmlane")})
    return version.merge(Resource.create({"service.name": name}))


def _start_traces(protocol: str, resource: Resource) -> Callable[[], None]:
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = _otlp(protocol, "trace_exporter").OTLPSpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return provider.shutdown


def _start_metrics(settings: Settings, resource: Resource) -> Callable[[], None]:
    readers: list[MetricReader] = []
    if settings.prometheus:
        readers.append(_serve_prometheus(*settings.prometheus))
    if settings.metrics:
        exporter = _otlp(settings.metrics, "metric_exporter").OTLPMetricExporter()
        readers.append(PeriodicExportingMetricReader(exporter))
    views = [View(instrument_name="*", aggregation_cardinality_limit=_SERIES_PER_METRIC)]
    provider = MeterProvider(readers, resource, shutdown_on_exit=False, views=views)
    metrics.set_meter_provider(provider)
    return provider.shutdown


def _otlp(protocol: str, module: str) -> Any:
    transport = "grpc" if protocol == GRPC else "http"
    return importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}")


def _serve_prometheus(host: str, port: int) -> MetricReader:
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import start_http_server

    reader = PrometheusMetricReader(scope_info_enabled=False)
    try:
        start_http_server(port, host)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"cannot serve metrics on {host}:{port} (OTEL_EXPORTER_PROMETHEUS_HOST and _PORT): "
            f"{getattr(error, 'strerror', None) or error}."
        ) from None
    return reader
