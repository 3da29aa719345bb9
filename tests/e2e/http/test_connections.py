"""Callers that hang up or send nonsense, and what the logs then hold."""

import gzip

import pytest

from tests.web import begin, send
from warmlane.client import Client
from warmlane_gateway.codec import MAX_BODY_BYTES

KEY = {"Authorization": "Bearer team-key"}
ENDLESS = {"prompt": "1, 2,", "max_tokens": 3000, "ignore_eos": True}


def cancelled(served):
    return len(served.logs("request finished", status="CANCELLED"))


def open_streams(served):
    with Client(served.address, (served.state_dir / "admin.key").read_text()) as admin:
        return sum(tenant.streams for tenant in admin.status().tenants)


@pytest.mark.parametrize(("stream", "n"), [(False, 2), (True, 1), (True, 2)])
def test_a_dropped_connection_cancels_the_work(served, stream, n):
    before = cancelled(served)
    connection = begin(served.http, "/v1/completions", ENDLESS | {"stream": stream, "n": n}, KEY)
    served.wait_for(lambda: open_streams(served) == n)
    connection.close()
    served.wait_for(lambda: cancelled(served) == before + n)


@pytest.mark.parametrize("stream", [False, True])
def test_a_choice_that_is_refused_takes_its_siblings_with_it(served, stream):
    before, body = cancelled(served), ENDLESS | {"stream": stream, "n": 3}
    reply = send(served.http, "/v1/completions", body, {"Authorization": "Bearer narrow-key"})
    assert (reply.status, reply.json()["error"]["code"]) == (429, "stream_limit")
    served.wait_for(lambda: cancelled(served) == before + 2)


def test_nonsense_gets_one_clear_line_and_stays_out_of_the_logs(served):
    padded = b" " * MAX_BODY_BYTES + b"{}"
    # The schema grows when it is written again, past the size at which gRPC drops a message.
    swelling = b'{"inputs":"%b","parameters":{"grammar":{"type":"json","value":{"enum":[%b1]}}}}'
    swelling %= b"a" * 3_000_000, b"1e15," * 90_000
    zipped = {"Content-Encoding": "gzip"}
    for path, body, headers, status, words in [
        ("/generate", b'{"inputs": "private', {}, 400, "not valid JSON"),
        ("/generate", b'["private"]', {}, 422, "the body should be an object"),
        ("/generate", {"inputs": "a", "private": 1}, {}, 422, "private is not supported"),
        ("/generate", padded, {}, 413, "the body is over"),
        ("/generate", iter([padded]), {}, 413, "the body is over"),
        ("/generate", gzip.compress(padded), zipped, 413, "the body is over"),
        ("/generate", b"private", zipped, 400, "Content-Encoding"),
        ("/generate", {"inputs": "private" * 200_000}, {}, 413, "Shorten it"),
        ("/generate", swelling, {}, 413, "Shorten it"),
        ("/generate", b"[%b]" % (b"0," * 100_001), {}, 413, "over 100,000 JSON values"),
        ("/generate", None, {}, 405, "only POST"),
        ("/private", None, {}, 404, "there is no path"),
        ("/info", None, {"Authorization": "Bearer privat\xe9"}, 401, "not valid"),
        ("/info", None, {"Authorization": "Bearer " + "private" * 1000}, 401, "not valid"),
    ]:
        reply = send(served.http, path, body, KEY | headers)
        assert (reply.status, words in reply.json()["error"]) == (status, True), reply
        assert reply.headers["x-request-id"] in served.stderr
    assert not any(word in served.stderr for word in ("privat", "team-key", "Traceback"))


def test_a_trace_context_reaches_the_router_even_with_no_exporter(served):
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    parent = {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}
    request_id = send(served.http, "/v1/models", None, KEY | parent).headers["x-request-id"]
    assert served.logs("request finished", trace_id=trace_id, request_id=request_id)


def test_a_web_page_with_a_key_is_served(served):
    reply = send(served.http, "/v1/models", None, KEY | {"Origin": "https://example.com"})
    assert reply.json()["data"]
