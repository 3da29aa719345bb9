"""The real vocabulary and llguidance, with made-up logits."""

import asyncio
import contextlib
import json
import re
import socket
import threading

import jsonschema
import numpy as np
import pytest

from benchmarks.heavy_requests import AMBIGUOUS_GRAMMAR
from tests.engine.preparers import END_ID, QUIET, bill_for, prepare, preparer_of, run
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import RequestError
from warmlane_common.side_work import SideWork
from warmlane_engine.backend.model import Model
from warmlane_engine.bills import Bill
from warmlane_engine.constraints import grammars, trial
from warmlane_engine.constraints.translation import Source

pytestmark = QUIET

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "tags": {"type": "array", "items": {"enum": ["é", "🦊"]}, "maxItems": 3},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def vocabulary(model_path):
    with Model(model_path, load="vocabulary") as model:
        yield model.vocabulary()


@pytest.fixture(scope="module")
def preparer(vocabulary):
    with contextlib.closing(preparer_of(vocabulary)) as preparer:
        yield preparer


@pytest.fixture
def tried(monkeypatch):
    """The texts that are compiled from now on. They are harmless, so none needs a process."""
    texts = []

    def try_grammar(source, size):
        texts.append(source.text)
        return trial.Verdict(*trial.translate(source))

    monkeypatch.setattr(grammars, "try_grammar", try_grammar)
    return texts


@pytest.mark.parametrize("seed", range(6))
async def test_noise_becomes_valid_json_and_the_same_when_resumed(preparer, seed):
    request = {"json_schema": json.dumps(SCHEMA), "sampling": {"seed": seed}, "stop": ['"x']}
    whole, end = run(await prepare(preparer, request))
    jsonschema.validate(json.loads(text := "".join(token.text for token in whole)), SCHEMA)
    assert end.finished == api.FINISH_REASON_END_OF_TEXT
    assert whole[-1].text.endswith("}") and "\n" not in text, "no step for an end token"
    before, _ = run(await prepare(preparer, request), steps=1 + 2 * seed)
    after, _ = run(await prepare(preparer, request, generated_ids=[t.id for t in before]))
    assert before + after == whole


async def test_a_draft_is_kept_only_as_far_as_the_grammar_allows(preparer, vocabulary, monkeypatch):
    monkeypatch.setattr("warmlane_engine.output.answer._MASK_PATIENCE_SECONDS", 60)
    answer = await prepare(preparer, {"regex": "[0-9]{2}[a-z]+"})
    digit = vocabulary.encode("7")
    rows = np.zeros((5, vocabulary.size), np.float32)
    rows[:, digit] = 50
    answer.consume(rows, digit * 4)
    assert re.fullmatch("77[a-z]+", "".join(token.text for token in answer.progress().tokens))


async def test_the_grammar_outranks_bans_but_they_hold_where_it_leaves_a_choice(
    preparer, vocabulary
):
    one, two = vocabulary.encode("12")
    for field in ({"ignore_eos": True}, {"min_new_tokens": 50}):
        biases = {one: -100, two: -100, END_ID: 100}
        request = {"regex": "1[23]{1,3}", "sampling": {"logit_bias": biases}} | field
        tokens, end = run(await prepare(preparer, request))
        assert "".join(token.text for token in tokens) == "1333"
        assert end.finished == api.FINISH_REASON_END_OF_TEXT


async def test_gbnf_may_end_where_a_recursive_rule_could_go_on(preparer, vocabulary):
    grammar = 'root ::= start "0"\nstart ::= [0-9]+ | "(" start ")"'
    answer = await prepare(preparer, {"grammar": grammar})
    tokens, end = run(answer, script=[*vocabulary.encode("10"), END_ID])
    assert "".join(token.text for token in tokens) == "10"
    assert end.finished == api.FINISH_REASON_END_OF_TEXT


async def test_a_stop_string_that_cuts_a_constrained_answer_says_so(preparer):
    tokens, end = run(await prepare(preparer, {"grammar": 'root ::= "a" "b"', "stop": ["b"]}))
    assert "".join(token.text for token in tokens) == "a"
    assert end.finished == api.FINISH_REASON_STOP_SEQUENCE


@pytest.mark.parametrize(
    ("field", "text", "cause"),
    [
        ("json_schema", '{"items": {"required": null}}', "#/items/required cannot be null"),
        ("json_schema", '{"$ref": "#/$defs/a"}', "leads nowhere"),
        ("json_schema", '{"not": {}}', "no value fits"),
        ("json_schema", '{"not": {}, "x-guidance": {"lenient": true}}', "x-guidance"),
        ("json_schema", '{"$ref": "#"}', "no token fits"),
        ("json_schema", '{"minimum": 9007199254740993}', "integer beyond"),
        ("regex", "(?=a)" + "b" * 999, "look-around"),
        ("regex", "a?" * 30_000, "128 MiB"),
        ("grammar", 'start: %json {"not": {}, "x-guidance": {"lenient": true}}', '"not"'),
        ("grammar", "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(4500)), "deeply"),
        ("grammar", "root = a", "not GBNF"),
    ],
    ids=lambda value: value[:20],
)
async def test_what_cannot_be_enforced_is_refused_with_its_cause(preparer, field, text, cause):
    with pytest.raises(RequestError, match=f"^{field} .*{cause}") as error:
        await prepare(preparer, {field: text})
    assert error.value.reason == "INVALID_FIELD" and "\n" not in str(error.value)


async def test_a_remote_reference_is_not_fetched(preparer):
    with socket.create_server(("127.0.0.1", 0)) as server:
        schema = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        with pytest.raises(RequestError, match="does not fetch"):
            await prepare(preparer, {"json_schema": json.dumps(schema)})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("field", "text", "cause"),
    [
        ("regex", "(.*[a-m].{200})+!", "too many expressions"),
        ("grammar", 'start: "a" <|im_end|> "b"', "goes on after"),
        ("grammar", AMBIGUOUS_GRAMMAR, "takes too long"),
    ],
    ids=["lexer", "end", "parser"],
)
async def test_a_grammar_that_fails_on_the_way_ends_in_a_refusal(
    preparer, tried, field, text, cause
):
    answer = await prepare(preparer, {field: text}, tenant=cause)
    with pytest.raises(RequestError, match=f"^{field} cannot be enforced: .*{cause}"):
        run(answer)


async def test_a_grammar_is_compiled_once_for_each_tenant_until_it_is_forgotten(preparer, tried):
    async def compilations(tenant, **submission):
        tried.clear()
        lane = bill_for()
        await asyncio.gather(
            *(prepare(preparer, {"regex": "a"}, lane, tenant=tenant, **submission) for _ in "12")
        )
        return len(tried)

    assert [await compilations(tenant) for tenant in "aab"] == [1, 0, 1]
    preparer.grammars.forget("a")
    assert [await compilations(tenant) for tenant in "ab"] == [1, 0]
    assert [await compilations("c", uncached=True), await compilations("c")] == [2, 1]


async def test_a_flood_of_grammars_pushes_out_only_its_own(preparer, tried):
    await prepare(preparer, {"regex": "kept"}, tenant="quiet")
    for number in [*range(300), 0]:
        await preparer.grammars.constraint(
            "flood", Source("regex", "regex", str(number)), bill_for()
        )
    await prepare(preparer, {"regex": "kept"}, tenant="quiet")
    assert (tried.count("kept"), tried.count("0")) == (1, 2)


async def test_a_slow_compilation_holds_up_no_other_tenant(preparer, tried, monkeypatch):
    release, try_grammar = threading.Event(), grammars.try_grammar

    def slowly(source, size):
        assert source.text != "slow" or release.wait(60)
        return try_grammar(source, size)

    monkeypatch.setattr(grammars, "try_grammar", slowly)
    side_work = SideWork()
    slow = prepare(preparer, {"regex": "slow"}, Bill(side_work, "a"), tenant="a")
    slow = asyncio.create_task(slow)
    while ("a", "grammar") not in side_work.queues:
        await asyncio.sleep(0.01)
    await prepare(preparer, {"regex": "quick"}, Bill(side_work, "b"), tenant="b")
    assert not slow.done()
    release.set()
    await slow
