"""Embed, on a stack whose first model embeds and whose second generates."""

import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.chats import ask
from tests.embeddings import MODEL, reference_ids, reference_vector, rows
from tests.observability import Jaeger
from tests.processes import Stack, wait_until, warmlane
from warmlane.client import Client, WarmlaneError
from warmlane.v1 import inference_pb2 as api
from warmlane.v1.inference_pb2_grpc import InferenceServiceStub
from warmlane_bench.prose import Prose

TEXTS = [
    "Hello world",
    "x",
    " \t\n",
    "THE QUICK BROWN FOX jumps over the LaZy dog's back... twice!",
    "Größe naïve café cafe\u0301 señor Ærø İstanbul “quoted” — dash… ½ ﬁ x²",
    "你好，世界。日本語のテキストです。がぎぐ",  # noqa: RUF001
    "한국어 문장을 임베딩합니다",
    "नमस्ते दुनिया, สวัสดี, Привет, мир! Καλημέρα. مرحبا",
    "🙂 emoji🚀🚀 👩‍💻 \u00a0no-break \0 nul",
    "A question [SEP] its answer, [MASK] and [sep]",
    "a" * 150 + " is one word",
    'def f(x):\n    return {"a": [x**2, -x]}  # why?!',
    Prose().take(180),
]
CORPUS = [f"Document number {n} is about the weather." for n in range(2048)]


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with Jaeger(tmp_path_factory.mktemp("jaeger")) as jaeger:
        yield jaeger


@pytest.fixture(scope="module")
def lab(tmp_path_factory, model_path, jaeger):
    config = f"""
    admin_keys = ["admin-key"]
    [models.vectors]
    source = "{MODEL}"
    [models.chat]
    source = "{model_path}"
    max_batch_total_tokens = 256
    [tenants.web]
    api_keys = ["web-key"]
    [tenants.bulk]
    api_keys = ["bulk-key"]
    [tenants.tight]
    api_keys = ["tight-key"]
    models = ["chat", "vectors"]
    max_input_length = 8
    tokens_per_minute = 20
    """
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_grpc, "OTEL_BSP_SCHEDULE_DELAY": "100"}
    with Stack(tmp_path_factory.mktemp("lab"), config=config, env=env) as stack:
        yield stack
    assert stack.process.returncode == 0
    assert "Traceback" not in stack.stderr
    assert not stack.logs("learning failed") and not stack.logs("engine opens cold")


@pytest.fixture
def web(lab):
    with Client(lab.address, "web-key") as client:
        yield client


@pytest.fixture
def stub(lab):
    with grpc.insecure_channel(lab.address) as channel:
        yield InferenceServiceStub(channel)


def tokens_of(lab, tenant):
    with Client(lab.address, "admin-key") as admin:
        return next(t.prompt_tokens for t in admin.status().tenants if t.name == tenant)


def refusal(call, *arguments, **options):
    with pytest.raises(WarmlaneError) as caught:
        call(*arguments, **options)
    return str(caught.value)


def test_vectors_match_the_reference_alone_and_in_any_company(web):
    ids = [reference_ids(text) for text in TEXTS]
    expected = np.array([reference_vector(own) for own in ids])
    assert [web.tokenize(model="vectors", prompt=text) for text in TEXTS] == ids
    together = web.embed(TEXTS)
    with ThreadPoolExecutor(len(TEXTS)) as callers:
        crowded = list(callers.map(web.embed, TEXTS))
    for responses in [together], crowded, [web.embed(text) for text in TEXTS]:
        vectors = np.concatenate([rows(response) for response in responses])
        assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
        assert (vectors * expected).sum(axis=1).min() >= 0.999
    assert (together.model, together.usage.prompt_tokens) == ("vectors", sum(map(len, ids)))
    assert together.usage.thread_seconds > 0


def test_a_long_input_is_refused_by_its_index_or_cut_before_its_closing_token(web):
    long = Prose().take(300)
    ids = reference_ids(long)
    assert refusal(web.embed, ["short", long]).startswith(
        f'INVALID_ARGUMENT: inputs[1] has {len(ids)} tokens; model "vectors" accepts 256 '
    )
    cut = web.embed(long, truncate=True)
    assert cut.usage.prompt_tokens == 256
    assert rows(cut)[0] @ reference_vector(ids[:255] + ids[-1:]) > 0.9999


def test_each_call_finds_a_model_of_its_own_kind_and_refuses_the_other(web):
    dimensions = {model.name: model.embedding_dimensions for model in web.list_models()}
    assert dimensions == {"chat": 0, "vectors": 384}
    assert all(model.is_default for model in web.list_models())
    assert web.generate(prompt="Hi", max_new_tokens=1).model == "chat"
    for message, words in [
        (refusal(web.generate, model="vectors", prompt="Hi"), "cannot generate text"),
        (refusal(web.embed, "Hi", model="chat"), "cannot embed"),
        (refusal(web.tokenize, model="vectors", messages=ask("Hi")), "no chat template"),
        (refusal(web.embed, []), "inputs has 0 texts"),
        (refusal(web.embed, ["a"] * 2049), "inputs has 2,049 texts"),
        (refusal(web.embed, ["a", ""]), "inputs[1] is empty"),
        (refusal(web.embed, ["a" * 2**19] * 2), "the limit is 1,048,576"),
    ]:
        assert message.startswith("INVALID_ARGUMENT") and words in message


def test_a_tenants_limits_hold_for_embeddings_too(lab):
    with Client(lab.address, "tight-key") as tight:
        assert "your tenant accepts 8" in refusal(tight.embed, TEXTS[3])
        assert tight.embed([TEXTS[3]] * 2, truncate=True).usage.prompt_tokens == 16
        assert "tokens_per_minute" in refusal(tight.embed, [TEXTS[3]] * 2, truncate=True)
    assert tokens_of(lab, "tight") == 16


def test_queries_overtake_a_corpus_and_hanging_up_stops_its_work(lab, web, stub):
    before, key = tokens_of(lab, "bulk"), [("authorization", "Bearer bulk-key")]
    corpus = stub.Embed.future(api.EmbedRequest(inputs=CORPUS), metadata=key)
    wait_until(lambda: tokens_of(lab, "bulk") > before)
    web.embed("another tenant's query")
    stub.Embed(api.EmbedRequest(inputs=["its own query"]), metadata=key)
    assert corpus.cancel()
    (ended,) = wait_until(lambda: lab.logs("request finished", status="CANCELLED"))
    assert 0 < ended["prompt_tokens"] < sum(len(reference_ids(text)) for text in CORPUS) / 2
    assert ended["thread_seconds"] > 0


def test_a_trace_tells_of_the_operation_and_its_phases(stub, jaeger):
    trace_id = secrets.token_hex(16)
    parent = ("traceparent", f"00-{trace_id}-00f067aa0ba902b7-01")
    request = api.EmbedRequest(inputs=["one", "two"])
    stub.Embed(request, metadata=[("authorization", "Bearer web-key"), parent])
    rpc = "warmlane.v1.InferenceService/Embed"
    names = {rpc, "admission", "dispatch", "sequence", "tokenize", "queue", "prefill"}
    wait_until(lambda: {span.name for span in jaeger.trace(trace_id)} == names)
    tags = next(span.tags for span in jaeger.trace(trace_id) if span.name == rpc)
    assert tags["gen_ai.operation.name"] == "embeddings"
    assert (tags["gen_ai.usage.input_tokens"], tags["warmlane.inputs"]) == (6, 2)


def test_check_shows_what_an_embedding_engine_needs(lab):
    lines = [
        " ".join(line.split()) for line in warmlane("check", lab.config_path).stdout.split("\n")
    ]
    assert {"embedding_dimensions 384", "max_input_length 256"} <= set(lines)


def test_an_engine_killed_halfway_costs_no_failure_and_no_token_twice(lab, web):
    texts, before = CORPUS[:300], tokens_of(lab, "web")
    with ThreadPoolExecutor(1) as caller:
        pending = caller.submit(web.embed, texts)
        wait_until(lambda: tokens_of(lab, "web") > before)
        (engine,) = lab.engines("vectors")
        engine.send_signal(signal.SIGKILL)
        response = pending.result()
    ids = [reference_ids(text) for text in texts]
    assert lab.logs("request finished", request_id=response.request_id, failovers=1)
    assert response.usage.prompt_tokens == tokens_of(lab, "web") - before == sum(map(len, ids))
    expected = np.array([reference_vector(own) for own in ids])
    assert (rows(response) * expected).sum(axis=1).min() >= 0.999
