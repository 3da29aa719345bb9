"""OTLP for conda-forge's Jaeger, 1.31, which is older than Jaeger's own receiver.

Usage: otlp_receiver.py GRPC_ADDRESS HTTP_ADDRESS JAEGER_ADDRESS METRICS_FILE
Spans go on to Jaeger in its Thrift format. Metrics go into the file, one export to a line.
"""

import http.client
import json
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

BOOL, DOUBLE, I32, I64, STRING, STRUCT, LIST = 2, 4, 8, 10, 11, 12, 15
FOLLOWS_FROM = 1
KINDS = {2: "server", 3: "client"}


def thrift(*fields):
    """A struct in Thrift's binary protocol, from (number, type, value). Lists hold structs."""
    encoders = {
        BOOL: lambda value: struct.pack(">?", value),
        DOUBLE: lambda value: struct.pack(">d", value),
        I32: lambda value: struct.pack(">i", value),
        I64: lambda value: struct.pack(">Q", value % 2**64),
        STRING: lambda value: struct.pack(">i", len(value.encode())) + value.encode(),
        STRUCT: lambda value: value,
        LIST: lambda value: struct.pack(">bi", STRUCT, len(value)) + b"".join(value),
    }
    parts = (struct.pack(">bh", kind, n) + encoders[kind](value) for n, kind, value in fields)
    return b"".join(parts) + b"\0"


def plain(value):
    content = getattr(value, value.WhichOneof("value"))
    return [plain(item) for item in content.values] if value.HasField("array_value") else content


def tags(attributes, more=()):
    def tag(key, value):
        value = json.dumps(value) if isinstance(value, list) else value
        index, kind = {str: (0, STRING), float: (1, DOUBLE), bool: (2, BOOL), int: (3, I64)}[
            type(value)
        ]
        return thrift((1, STRING, key), (2, I32, index), (3 + index, kind, value))

    return [tag(*pair) for pair in [*((a.key, plain(a.value)) for a in attributes), *more]]


def ids(span, first):
    parts = span.trace_id[8:], span.trace_id[:8], span.span_id
    return [(first + k, I64, int.from_bytes(part)) for k, part in enumerate(parts)]


def to_jaeger(span):
    more = [("span.kind", KINDS.get(span.kind, "internal"))]
    if span.status.code == span.status.STATUS_CODE_ERROR:
        more += [("error", True), ("otel.status_description", span.status.message)]
    events = [
        thrift(
            (1, I64, e.time_unix_nano // 1000), (2, LIST, tags(e.attributes, [("event", e.name)]))
        )
        for e in span.events
    ]
    return thrift(
        *ids(span, 1),
        (4, I64, int.from_bytes(span.parent_span_id)),
        (5, STRING, span.name),
        (6, LIST, [thrift((1, I32, FOLLOWS_FROM), *ids(link, 2)) for link in span.links]),
        (7, I32, 1),
        (8, I64, span.start_time_unix_nano // 1000),
        (9, I64, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
        (10, LIST, tags(span.attributes, more)),
        (11, LIST, events),
    )


def serve(grpc_address, http_address, jaeger_address, metrics_file):
    def traces(body, _context=None):
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            attributes = group.resource.attributes
            service = next(plain(a.value) for a in attributes if a.key == "service.name")
            process = thrift((1, STRING, service), (2, LIST, tags(attributes)))
            spans = [to_jaeger(span) for scope in group.scope_spans for span in scope.spans]
            jaeger = http.client.HTTPConnection(jaeger_address)
            batch = thrift((1, STRUCT, process), (2, LIST, spans))
            jaeger.request("POST", "/api/traces", batch, {"Content-Type": "application/x-thrift"})
            assert jaeger.getresponse().status == 202
            jaeger.close()
        return b""

    def metrics(body, _context=None):
        with open(metrics_file, "a") as file:
            file.write(
                json.dumps(MessageToDict(ExportMetricsServiceRequest.FromString(body))) + "\n"
            )
        return b""

    class Http(BaseHTTPRequestHandler):
        def do_POST(self):
            take = {"/v1/traces": traces, "/v1/metrics": metrics}[self.path]
            take(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    services = {"trace.v1.TraceService": traces, "metrics.v1.MetricsService": metrics}
    handlers = [
        grpc.method_handlers_generic_handler(
            f"opentelemetry.proto.collector.{name}",
            {"Export": grpc.unary_unary_rpc_method_handler(take)},
        )
        for name, take in services.items()
    ]
    server = grpc.server(ThreadPoolExecutor(2), handlers)
    server.add_insecure_port(grpc_address)
    server.start()
    host, port = http_address.split(":")
    ThreadingHTTPServer((host, int(port)), Http).serve_forever()


if __name__ == "__main__":
    serve(*sys.argv[1:])
