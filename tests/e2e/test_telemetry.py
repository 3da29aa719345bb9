"""Traces as Jaeger has them, and metrics as Prometheus does."""

import json
import os
import secrets
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.chats import ask
from tests.observability import Jaeger, Prometheus, get
from tests.processes import Service, Stack, free_address, wait_until, warmlane
from warmlane.client import Client
from warmlane.v1 import inference_pb2 as api
from warmlane.v1.inference_pb2_grpc import InferenceServiceStub

SECRET = "swordfish"  # In every prompt and key.
STREAM = "warmlane.v1.InferenceService/GenerateStream"
CALLER_SPAN = "00f067aa0ba902b7"


class Caller:
    """One call, under a trace of its own."""

    def __init__(self, stack, tenant="web", flags="01", metadata=(), **request):
        self.trace_id = secrets.token_hex(16)
        self._channel = grpc.insecure_channel(stack.address)
        if "messages" not in request:
            request.setdefault("prompt", f"The password is {SECRET}. Repeat it:")
        metadata = [
            ("authorization", f"Bearer {tenant}-{SECRET}"),
            ("traceparent", f"00-{self.trace_id}-{CALLER_SPAN}-{flags}"),
            *metadata,
        ]
        request = api.GenerateRequest(ignore_eos=True, **request)
        self.stream = InferenceServiceStub(self._channel).GenerateStream(request, metadata=metadata)

    def finish(self):
        with self._channel:
            try:
                self.last = list(self.stream)[-1]
            except grpc.RpcError:
                self.last = None
            self.request_id = dict(self.stream.trailing_metadata() or ()).get("x-request-id")
        return self

    def spans(self, jaeger, *awaited):
        """By name. A service ends its outermost span last, so those are the ones to wait for."""

        def arrived():
            spans = jaeger.trace(self.trace_id)
            return {STREAM, *awaited} <= {span.name for span in spans} and spans

        wait_until(arrived)
        # Jaeger stores the spans of one batch on several threads.
        seen = None
        while seen != (spans := arrived()):
            seen = spans
        return spans


def named(spans, name):
    return [span for span in spans if span.name == name]


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with Jaeger(tmp_path_factory.mktemp("jaeger")) as jaeger:
        yield jaeger


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("prometheus"), [target := free_address()]) as server:
        server.target = target
        yield server


@pytest.fixture(scope="module")
def lab(tmp_path_factory, model_path, jaeger, prometheus):
    config = f"""
    admin_keys = ["admin-{SECRET}"]
    [warming]
    shadow_fraction = 1
    [models.chat]
    source = "{model_path}"
    engines = 2
    max_batch_total_tokens = 256
    [tenants.web]
    api_keys = ["web-{SECRET}"]
    [tenants.bulk]
    api_keys = ["bulk-{SECRET}"]
    [tenants.tight]
    api_keys = ["tight-{SECRET}"]
    requests_per_minute = 1
    max_threads = 0.2
    inter_token_target = "1ms"
    [tenants.idle]
    api_keys = ["idle-{SECRET}"]
    """
    host, port = prometheus.target.split(":")
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_grpc,
        "OTEL_SERVICE_NAME": "lab",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
        "OTEL_BSP_SCHEDULE_DELAY": "100",
        "OTEL_METRIC_EXPORT_INTERVAL": "1000",
        "OTEL_METRICS_EXPORTER": "otlp,prometheus",
        "OTEL_EXPORTER_PROMETHEUS_HOST": host,
        "OTEL_EXPORTER_PROMETHEUS_PORT": port,
    }
    with Stack(tmp_path_factory.mktemp("lab"), config=config, env=env) as stack:
        stack.wait_for(lambda: len(stack.logs("engine linked")) == 2)
        yield stack
    assert stack.process.returncode == 0
    assert "Traceback" not in stack.stderr


def test_a_callers_trace_goes_on_through_router_and_engine(lab, jaeger):
    Caller(lab, messages=ask(SECRET), max_new_tokens=1).finish()
    caller = Caller(lab, messages=ask(SECRET), max_new_tokens=12).finish()
    spans = caller.spans(jaeger, "sequence")
    by_id = {span.span_id: span.name for span in spans} | {CALLER_SPAN: "caller"}
    phases = ["tokenize", "queue", "cache lookup", "prefill", "decode"]
    assert sorted((span.service, span.name, by_id[span.parent_id]) for span in spans) == sorted(
        [
            ("lab-router", STREAM, "caller"),
            ("lab-router", "admission", STREAM),
            ("lab-router", "dispatch", STREAM),
            ("lab-engine", "sequence", "dispatch"),
            *(("lab-engine", name, "sequence") for name in phases),
        ]
    )
    rpc, lookup, prefill, decode = (named(spans, name)[0] for name in (STREAM, *phases[2:]))
    usage = caller.last.finish.usage
    assert {
        "span.kind": "server",
        "rpc.system.name": "grpc",
        "rpc.method": STREAM,
        "rpc.status_code": "OK",
        "gen_ai.operation.name": "chat",
        "gen_ai.request.max_tokens": 12,
        "gen_ai.response.model": "chat",
        "gen_ai.response.id": caller.request_id,
        "gen_ai.response.finish_reasons": '["max_tokens"]',
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_prompt_tokens,
        "gen_ai.usage.output_tokens": 12,
        "warmlane.tenant": "web",
    }.items() <= rpc.tags.items()
    assert rpc.resource["deployment.environment.name"] == "test"
    assert lookup.tags["warmlane.cached_tokens"] == usage.cached_prompt_tokens
    assert prefill.tags["warmlane.tokens"] == usage.prompt_tokens - usage.cached_prompt_tokens
    assert decode.tags["warmlane.tokens"] == 11
    assert rpc.start <= prefill.start <= decode.start <= rpc.start + rpc.duration
    assert lab.logs("request finished", trace_id=caller.trace_id, request_id=caller.request_id)


def test_a_hang_up_ends_every_span(lab, jaeger):
    caller = Caller(lab)
    next(caller.stream)
    caller.stream.cancel()
    spans = caller.finish().spans(jaeger, "sequence")
    for name in STREAM, "dispatch", "sequence":
        (span,) = named(spans, name)
        assert span.tags["error.type"] == "CANCELLED" and "error" not in span.tags
    assert named(spans, STREAM)[0].tags["gen_ai.usage.output_tokens"] >= 1


def test_a_cap_and_a_refusal_are_shown_as_the_tenants_own(lab, jaeger):
    served = Caller(lab, "tight", max_new_tokens=40).finish()
    (decode,) = named(served.spans(jaeger, "sequence"), "decode")
    assert decode.tags["warmlane.seconds.capped"] > 0
    refused = Caller(lab, "tight").finish()
    rpc, admission = refused.spans(jaeger, "admission")
    assert rpc.tags["rpc.status_code"] == "RESOURCE_EXHAUSTED"
    assert rpc.tags["error.type"] == admission.tags["error.type"] == "REQUEST_RATE_LIMIT"
    assert rpc.tags["warmlane.request_id"] == refused.request_id


def test_a_preempted_request_shows_who_had_the_engine_meanwhile(lab, jaeger):
    # Any two of these fit into an engine's 256 cells at first, but not to their ends.
    callers = [
        Caller(lab, tenant, prompt=f"{n} {SECRET}" + " word" * 95, max_new_tokens=45)
        for n, tenant in enumerate(["web", "web", "bulk", "bulk"])
    ]
    with ThreadPoolExecutor(4) as threads:
        traces = [c.spans(jaeger, "sequence") for c in threads.map(Caller.finish, callers)]
    spans = next(spans for spans in traces if named(spans, "preempted"))
    pauses = named(spans, "preempted")
    assert named(spans, "sequence")[0].tags["warmlane.preemptions"] >= len(pauses)
    assert len(named(spans, "prefill")) == len(pauses) + 1
    blame = {"warmlane.seconds.same_tenant", "warmlane.seconds.other_tenants"}
    assert blame & pauses[0].tags.keys() and "warmlane.seconds.own" not in pauses[0].tags


def test_warm_ups_and_shadows_have_marked_traces_of_their_own(lab, jaeger):
    caller = Caller(lab, prompt=f"Shadow my {SECRET}.", max_new_tokens=1).finish()
    live = caller.spans(jaeger, "sequence")
    link = caller.trace_id, named(live, STREAM)[0].span_id

    def whole(operation, links):
        traces = jaeger.traces("lab-warmer", operation=operation)
        return next((t for t in traces if t[0].links == links and named(t, "sequence")), None)

    for purpose, links in ("shadow", [link]), ("warm-up", []):
        root, *rest = wait_until(lambda: whole(purpose, links))  # noqa: B023
        assert root.parent_id is None and root.trace_id != caller.trace_id
        assert {s.tags["warmlane.purpose"] for s in [root, *named(rest, "sequence")]} == {purpose}
    assert [span.tags["warmlane.purpose"] for span in named(live, "sequence")] == ["live"]


def test_unsampled_requests_and_polls_leave_no_spans(lab, jaeger):
    unsampled = Caller(lab, flags="00", max_new_tokens=2).finish()
    with Client(lab.address, f"admin-{SECRET}") as admin:
        admin.status()
    Caller(lab, max_new_tokens=2).finish().spans(jaeger, "sequence")
    assert lab.logs("request finished", trace_id=unsampled.trace_id)
    assert not jaeger.trace(unsampled.trace_id)
    assert not jaeger.traces("lab-router", operation="warmlane.v1.AdminService/GetStatus")


def test_prometheus_has_each_tenants_and_engines_figures(lab, jaeger, prometheus):
    def value(promql):
        return sum(value for _, value in prometheus.query(promql))

    Caller(lab, "bulk", max_new_tokens=3).finish()
    ended = lab.logs("request finished", tenant="bulk")
    requests = 'warmlane_tenant_requests_total{tenant="bulk", status="OK"}'
    wait_until(lambda: value(requests) == len(ended))
    for kind in "prompt", "generated":
        tokens = f'warmlane_tenant_tokens_total{{tenant="bulk", kind="{kind}"}}'
        assert value(tokens) == sum(line[f"{kind}_tokens"] for line in ended)
    assert value('warmlane_tenant_thread_seconds_total{tenant="bulk"}') == pytest.approx(
        sum(line["thread_seconds"] for line in ended), abs=0.001
    )
    for name in "request_duration", "time_to_first_token", "time_per_output_token":
        labels = 'tenant="bulk", gen_ai_response_model="chat", gen_ai_provider_name="warmlane"'
        assert value(f"gen_ai_server_{name}_seconds_count{{{labels}}}") == len(ended)
    labels = 'tenant="bulk", priority="interactive", model="chat"'
    assert value(f"warmlane_tenant_queue_wait_seconds_count{{{labels}}}") == len(ended)
    for name in "refusals_total", "slo_misses_total", "oldest_wait_seconds", "streams":
        assert {v for _, v in prometheus.query(f'warmlane_tenant_{name}{{tenant="idle"}}')} == {0}
    assert value('warmlane_engine_kv_cells{model="chat"}') == 2 * 256
    assert value("warmlane_engine_serving") == value("warmlane_model_serving_engines") == 2
    assert value("warmlane_router_warmer_connected") == 1
    assert not prometheus.query("warmlane_router_limits_shared")
    wait_until(lambda: value("warmlane_engine_step_seconds_total") > 0)
    assert value("warmlane_engine_step_sequences_total") >= value("warmlane_engine_steps_total") > 0
    assert "gen_ai.server.time_to_first_token" in json.dumps(jaeger.metrics())


def test_a_refusal_and_a_slow_answer_are_counted(lab, prometheus):
    for _ in range(2):
        Caller(lab, "tight", max_new_tokens=40).finish()
    refusals = 'warmlane_tenant_refusals_total{tenant="tight", reason="REQUEST_RATE_LIMIT"} > 0'
    wait_until(lambda: prometheus.query(refusals))
    assert prometheus.query('warmlane_tenant_slo_misses_total{tenant="tight"} > 0')


def test_what_callers_send_reaches_no_label_span_or_log(lab, jaeger, prometheus):
    def series():
        lines = get(prometheus.target, "/metrics")[1].splitlines()
        return {line.rpartition(" ")[0] for line in lines if "tenant=" in line}

    def misbehave(n):
        text = f"{SECRET}{n}"
        return [
            Caller(lab, text).finish(),
            Caller(lab, model=text).finish(),
            Caller(lab, messages=[{"role": text, "content": text}]).finish(),
            Caller(lab, prompt=f"{text} " * 300).finish(),
            Caller(lab, metadata=[("tracestate", text)], stop=[text], max_new_tokens=1).finish(),
        ]

    misbehave(0)
    before = series()
    callers = misbehave(1) + misbehave(2)
    assert series() == before
    assert [caller.spans(jaeger)[0].tags.get("error.type") for caller in callers[:5]] == [
        *("INVALID_KEY", "MODEL_NOT_FOUND", "INVALID_FIELD", "PROMPT_TOO_LONG", None)
    ]
    assert all(caller.request_id for caller in callers)
    traces = [jaeger.traces(f"lab-{service}") for service in ("router", "engine", "warmer")]
    for record in repr(traces), repr(jaeger.metrics()), repr(before), lab.stderr:
        assert SECRET not in record


def test_a_failover_shows_both_engines_and_the_gap(lab, jaeger):
    with Client(lab.address, f"admin-{SECRET}") as admin:
        # Engines report their load twice a second, so status may still show an earlier request.
        lab.wait_for(lambda: not any(e.running_sequences for e in admin.status().engines))
        caller = Caller(lab, prompt="Once upon a time")  # It runs until the cache is full.
        next(caller.stream)
        busy = lab.wait_for(lambda: [e for e in admin.status().engines if e.running_sequences])
    lab.children(f"--listen={busy[0].address}")[0].kill()
    spans = caller.finish().spans(jaeger, "sequence")
    first, gap, second = (span for span in spans if span.name in ("dispatch", "failover"))
    assert gap.name == "failover"
    assert first.tags["error"] and first.tags["error.type"] == "ENGINE_LOST"
    assert first.tags["warmlane.engine"] == busy[0].address != second.tags["warmlane.engine"]
    assert second.tags["warmlane.resumed_tokens"] > 0
    assert named(spans, "sequence")[0].parent_id == second.span_id
    assert "error.type" not in named(spans, STREAM)[0].tags


def test_requests_pass_a_frozen_and_a_dead_collector_and_tracing_resumes(lab, jaeger):
    for number in signal.SIGSTOP, signal.SIGKILL:
        jaeger.process.send_signal(number)
        for _ in range(3):
            assert Caller(lab, max_new_tokens=2).finish().last.finish.usage.generated_tokens == 2
    lab.wait_for(lambda: lab.logs("telemetry failing", service="router"))
    jaeger.start()
    Caller(lab, max_new_tokens=2).finish().spans(jaeger, "sequence")
    assert len(lab.logs("telemetry failing", service="router")) == 1


def test_http_export_is_flushed_at_exit(tmp_path, model_table, jaeger):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_http,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_BSP_SCHEDULE_DELAY": "3600000",
    }
    with Stack(tmp_path, config=f"[models.chat]\n{model_table}", env=env) as stack:
        caller = Caller(stack, max_new_tokens=2).finish()
        assert not jaeger.trace(caller.trace_id)
    services = {span.service for span in caller.spans(jaeger, "sequence")}
    assert services == {"warmlane-router", "warmlane-engine"}
    assert wait_until(lambda: "warmlane-router" in repr(jaeger.metrics()))


def test_without_tracing_the_log_still_has_the_callers_trace_id(tmp_path, model_path):
    with Service(tmp_path, "router", "--model", model_path, "--engine", "unix:none") as router:
        router.wait_for(lambda: router.logs("router listening"))
        caller = Caller(router).finish()
    assert router.logs("request finished", trace_id=caller.trace_id, request_id=caller.request_id)


def test_a_taken_metrics_port_is_one_line(tmp_path, model_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {
            "OTEL_METRICS_EXPORTER": "prometheus",
            "OTEL_EXPORTER_PROMETHEUS_PORT": str(taken.getsockname()[1]),
        }
        flags = ["--model", model_path, "--state-dir", tmp_path, "--listen", free_address()]
        result = warmlane("up", *flags, env=os.environ | env)
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("{")]
    assert result.returncode == 1 and "cannot serve metrics" in line and "already in use" in line
