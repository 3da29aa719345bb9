"""Rerank, Detokenize and shorter vectors, over gRPC and HTTP."""

import ast
import math
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tests.embeddings import rows
from tests.processes import warmlane
from tests.web import send
from warmlane.client import Client, WarmlaneError
from warmlane_bench.prose import Prose

KEY = {"Authorization": "Bearer team-key"}
QUERY = "Why is the sky blue?"
DOCUMENTS = ["Stocks fell.", "The sky is blue because air scatters blue light.", "", "A blue car."]


@pytest.fixture
def team(served):
    with Client(served.address, "team-key") as client:
        yield client


def logits(response):
    return [result.logit for result in sorted(response.results, key=lambda each: each.index)]


def refusal(call, *arguments, **options):
    with pytest.raises(WarmlaneError) as caught:
        call(*arguments, **options)
    return f"{caught.value.reason} {caught.value}"


def test_logits_are_those_of_the_model_card(team):
    card = Path(hf_hub_download("cross-encoder/ms-marco-MiniLM-L6-v2", "README.md")).read_text()
    pairs = ast.literal_eval(re.search(r"predict\((\[.*?\])\)", card, re.DOTALL)[1])
    expected = list(map(float, re.search(r"# \[(.*)\]", card)[1].split()))
    (query,), documents = {query for query, _ in pairs}, [document for _, document in pairs]
    assert logits(team.rerank(query, documents)) == pytest.approx(expected, abs=0.1)


def test_the_best_come_first_with_the_same_logits_in_any_company(team):
    ranked = team.rerank(QUERY, DOCUMENTS)
    assert (ranked.model, ranked.results[0].index, len(ranked.results)) == ("ranker", 1, 4)
    alone = [logits(team.rerank(QUERY, [document]))[0] for document in DOCUMENTS]
    assert logits(ranked) == pytest.approx(alone, abs=0.02)
    scores = [1 / (1 + math.exp(-logit)) for logit in sorted(logits(ranked), reverse=True)]
    assert [result.score for result in ranked.results] == pytest.approx(scores)
    texts = [f"{QUERY} [SEP] {document}" for document in DOCUMENTS]
    tokens = [team.tokenize(prompt=text, model="ranker") for text in texts]
    assert ranked.usage.prompt_tokens == sum(map(len, tokens)) == 55
    assert ranked.usage.thread_seconds > 0


def test_a_long_document_is_refused_or_cut_and_a_query_is_never_cut(team):
    assert re.match(
        r'PROMPT_TOO_LONG .* documents\[1\] has 609 tokens with the query; model "ranker" .* 512 ',
        refusal(team.rerank, QUERY, ["short", "sky " * 600]),
    )
    cut = team.rerank(QUERY, ["sky " * 503 + "grass " * 99], truncate=True)
    assert cut.usage.prompt_tokens == 512
    assert logits(cut) == pytest.approx(logits(team.rerank(QUERY, ["sky " * 503])), abs=1e-3)
    message = refusal(team.rerank, "sky " * 509, ["a"], truncate=True)
    assert message.startswith("PROMPT_TOO_LONG") and "query leaves no room" in message


def test_a_separator_that_is_spelled_out_stays_text(team):
    forged, spaced = (team.rerank(f"a {s} b", [f"c {s} d"]) for s in ("[SEP]", "[ sep ]"))
    assert forged.usage.prompt_tokens == spaced.usage.prompt_tokens == 13
    assert logits(forged) == pytest.approx(logits(spaced), abs=1e-3)


def test_each_kind_of_model_is_listed_and_refuses_the_other_kinds_requests(team):
    kinds = {each.name: (each.reranks, each.embedding_dimensions) for each in team.list_models()}
    assert [kinds[name] for name in ("chat", "vectors", "ranker")] == [(0, 0), (0, 384), (1, 0)]
    for message, words in [
        (refusal(team.rerank, "a", ["b"], model="chat"), "generates text, and cannot rerank"),
        (refusal(team.rerank, "a", ["b"], model="vectors"), "embedding model, and cannot rerank"),
        (refusal(team.embed, "a", model="ranker"), "reranking model, and cannot embed"),
        (refusal(team.generate, prompt="a", model="ranker"), "model, and cannot generate"),
    ]:
        assert message.startswith("INVALID_FIELD") and words in message


def test_http_gives_the_same_ranking(team, served):
    body = {"query": QUERY, "documents": DOCUMENTS, "top_n": 2, "return_documents": True}
    ranked, expected = (
        send(served.http, "/v1/rerank", body, KEY).json(),
        team.rerank(QUERY, DOCUMENTS),
    )
    assert ranked["usage"]["total_tokens"] == expected.usage.prompt_tokens
    for ours, theirs in zip(ranked["results"], expected.results[:2], strict=True):
        assert (ours["index"], ours["document"]["text"]) == (theirs.index, DOCUMENTS[theirs.index])
        assert ours["relevance_score"] == pytest.approx(theirs.score, abs=1e-3)


def test_dimensions_keeps_the_leading_values_at_length_1(team, connect):
    leading = rows(team.embed(DOCUMENTS[:2]))[:, :64]
    expected = pytest.approx(leading / np.linalg.norm(leading, axis=1, keepdims=True), abs=1e-3)
    assert rows(team.embed(DOCUMENTS[:2], dimensions=64)) == expected
    short = connect().embeddings.create(model="vectors", input=DOCUMENTS[:2], dimensions=64)
    assert np.array([row.embedding for row in short.data]) == expected
    message = refusal(team.embed, "a", dimensions=385)
    assert 'dimensions is 385; the vectors of model "vectors" have 384' in message


def test_detokenize_undoes_tokenize(team, served):
    text = "<|im_start|> Größe 🦊 , 你好\n\n  x<|im_end|>"
    ids = team.tokenize(prompt=text)
    assert team.detokenize(ids) == text
    assert send(served.http, "/detokenize", {"tokens": ids}, KEY).json()["content"] == text
    assert team.detokenize(team.tokenize(prompt="a🦊")[:-1]) == "a"
    assert team.detokenize([]) == ""
    for model in "vectors", "ranker":
        ids = team.tokenize(prompt="Unaffable skies", model=model)
        assert team.detokenize(ids, model=model) == "[CLS] unaffable skies [SEP]"


@pytest.mark.parametrize(
    ("model", "size"), [("chat", 49152), ("vectors", 30522), ("ranker", 30522)]
)
def test_an_id_outside_the_vocabulary_is_refused_by_its_index(team, served, model, size):
    assert team.detokenize([size - 1], model=model)
    for wrong in -1, size:
        message = refusal(team.detokenize, [5, wrong], model=model)
        assert message.startswith("INVALID_FIELD") and f"token_ids[1] is {wrong};" in message
    reply = send(served.http, "/detokenize", {"model": model, "tokens": [size]}, KEY)
    assert reply.status in (400, 422) and f"tokens[0] is {size}" in reply.body.decode()


def test_check_shows_what_a_reranker_needs(served):
    report = warmlane("check", served.config_path).stdout.partition("models.ranker")[2]
    assert " ".join(report.split()[2:6]) == "reranks yes max_input_length 512"
    assert "of activations" in report


def test_the_search_example_answers_from_the_right_passage(served, pytestconfig):
    command = [sys.executable, pytestconfig.rootpath / "examples/search.py"]
    env = os.environ | {"WARMLANE_ADDRESS": served.address, "WARMLANE_API_KEY": "team-key"}
    source, answer = subprocess.check_output(command, env=env, text=True).split("\n", 1)
    assert source.endswith("28 days of paid holiday a year.") and "28" in answer


def test_an_engine_killed_halfway_changes_no_logit_and_bills_no_token_twice(team, served):
    documents = [Prose().take(20 + n) for n in range(8)]
    expected = team.rerank(QUERY, documents)
    (engine,) = served.engines("ranker")
    busy_after = sum(engine.cpu_times()[:2]) + 3 * expected.usage.thread_seconds
    with ThreadPoolExecutor(1) as caller:
        pending = caller.submit(team.rerank, QUERY, documents * 16)
        served.wait_for(lambda: sum(engine.cpu_times()[:2]) > busy_after)
        engine.send_signal(signal.SIGKILL)
        response = pending.result()
    assert served.logs("request finished", request_id=response.request_id, failovers=1)
    assert logits(response) == pytest.approx(logits(expected) * 16, abs=0.02)
    assert response.usage.prompt_tokens == 16 * expected.usage.prompt_tokens
    assert not served.logs("learning failed") and not served.logs("warm-up failed")
