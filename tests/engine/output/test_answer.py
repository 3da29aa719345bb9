import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1.inference_pb2 import (
    FINISH_REASON_END_OF_TEXT,
    FINISH_REASON_MAX_TOKENS,
    FINISH_REASON_STOP_SEQUENCE,
    GenerateRequest,
    Sampling,
)
from warmlane_engine.output.answer import Answer, Readers


class Vocabulary:
    size = 6
    end_ids = ()
    control_texts = {}  # noqa: RUF012

    def piece(self, token_id):
        return [b"a", b"b", b"ab", b"\xc3", b"\xa9", b"c"][token_id]


def answer_to(request, **submission):
    return Answer(Submission(request=request, **submission), [0], Vocabulary(), 100)


def run(answer, steps=100):
    """Returns the tokens sent, and the last progress. Logits depend on the position alone."""
    tokens = []
    for _ in range(steps):
        logits = np.random.default_rng(len(answer.sequence.tokens)).random(6, np.float32)
        answer.sequence.tokens += answer.consume([logits], draft=[])
        progress = answer.progress()
        tokens += progress.tokens
        if progress.finished:
            break
    return tokens, progress


@given(seed=st.integers(0, 1000), steps=st.integers(1, 30))
def test_a_resumed_answer_is_the_one_that_would_have_come(seed, steps):
    sampling = Sampling(seed=seed, temperature=1, repetition_penalty=1.5, frequency_penalty=0.3)
    request = GenerateRequest(max_new_tokens=40, stop=["abc", "éé"], sampling=sampling)
    whole, end = run(answer_to(request))
    before, progress = run(answer_to(request), steps)
    after = []
    if not progress.finished:
        after, progress = run(answer_to(request, generated_ids=[token.id for token in before]))
    assert before + after == whole
    assert (progress.finished, progress.usage) == (end.finished, end.usage)


def test_the_tenants_limit_ends_an_answer_that_has_none_of_its_own():
    tokens, end = run(answer_to(GenerateRequest(), max_new_tokens=7))
    assert len(tokens) == 7 and end.finished == FINISH_REASON_MAX_TOKENS


def test_an_answer_that_is_cut_short_releases_what_it_held_back():
    answer = answer_to(GenerateRequest(stop=["ac"], sampling=Sampling(temperature=0)))
    answer.consume(np.eye(1, 6, dtype=np.float32), draft=[])
    assert not answer.progress().tokens
    assert [token.text for token in answer.cut_short().tokens] == ["a"]


@given(seed=st.integers(0, 1000), draft=st.lists(st.integers(0, 1), max_size=6))
def test_a_draft_changes_no_sampled_token(seed, draft):
    request = GenerateRequest(sampling=Sampling(seed=seed, temperature=1, frequency_penalty=0.5))
    rows = np.tile(np.array([9, 9, 0, 0, 0, 0], np.float32), (len(draft) + 1, 1))
    plain, drafted = answer_to(request), answer_to(request)
    for row in rows.copy():
        plain.sequence.tokens += plain.consume([row], draft=[])
    tokens = plain.sequence.tokens[1:]
    right = next((n for n, token in enumerate(draft) if token != tokens[n]), len(draft))
    assert drafted.consume(rows, draft) == tokens[: right + 1]


def test_a_prompt_that_is_cut_short_is_charged_as_far_as_it_was_read():
    answer = Answer(Submission(), [0] * 50, Vocabulary(), 100)
    answer.sequence.paid = 20
    assert answer.cut_short().usage.prompt_tokens == 20


def test_logprobs_are_those_before_temperature_and_bias():
    sampling = Sampling(temperature=0.1, logit_bias={0: 100})
    answer = answer_to(GenerateRequest(logprobs=2, sampling=sampling))
    answer.consume(7 + np.log([[0.1, 0.2, 0.4, 0.1, 0.1, 0.1]], dtype=np.float32), draft=[])
    (token,) = answer.progress().tokens
    found = [(each.text, round(np.exp(each.logprob), 5)) for each in (token, *token.alternatives)]
    assert found == [("a", 0.1), ("ab", 0.4), ("b", 0.2)]


def test_alternatives_shorten_an_answer_that_has_no_limit_of_its_own():
    answer = Answer(Submission(request=GenerateRequest(logprobs=20)), [0], Vocabulary(), 9999)
    assert answer.sequence.max_tokens == 1 + 1024


class Controls(Vocabulary):
    end_ids = (7,)
    control_texts = {6: "<|start|>", 7: "<|end|>"}  # noqa: RUF012

    def piece(self, token_id):
        return b"" if token_id in self.control_texts else super().piece(token_id)


def write(script, stops, markup=(), **submission):
    """Returns the tokens sent and the last progress, if the model writes `script`."""
    request = GenerateRequest(stop=stops, sampling=Sampling(temperature=0))
    readers = Readers(markup_texts={i: Controls.control_texts[i] for i in markup})
    answer = Answer(Submission(request=request, **submission), [0], Controls(), 100, readers)
    tokens = []
    for token_id in script:
        answer.sequence.tokens += answer.consume(np.eye(8, dtype=np.float32)[[token_id]], draft=[])
        progress = answer.progress()
        tokens += progress.tokens
        if progress.finished:
            break
    return tokens, progress


@pytest.mark.parametrize("markup", [(), (6,)])
@pytest.mark.parametrize(
    ("stops", "text", "stop", "reason"),
    [
        (["<|start|>"], "cab", "<|start|>", FINISH_REASON_STOP_SEQUENCE),
        (["b<|start|>c"], "ca", "b<|start|>c", FINISH_REASON_STOP_SEQUENCE),
        (["<|start|>a", "bc"], "ca", "bc", FINISH_REASON_STOP_SEQUENCE),
        (
            ["<|start|>a", "start", "<", "b<", "|>c", "<|start"],
            "cabca",
            "",
            FINISH_REASON_END_OF_TEXT,
        ),
        (["<|end|>"], "cabca", "<|end|>", FINISH_REASON_END_OF_TEXT),
    ],
)
def test_a_stop_string_sees_only_whole_control_tokens(stops, text, stop, reason, markup):
    script = [5, 2, 6, 5, 0, 7]
    whole, end = write(script, stops, markup)
    assert ("".join(t.text for t in whole), end.stop, end.finished) == (text, stop, reason)
    for steps in range(1, len(whole)):
        ids = [token.id for token in write(script[:steps], stops, markup)[0]]
        rest, resumed = write(script[len(ids) :], stops, markup, generated_ids=ids)
        assert (rest, resumed.stop) == (whole[len(ids) :], stop)


def test_a_prompts_alternatives_count_toward_the_limit_and_a_resumed_one_is_not_scored():
    request = GenerateRequest(logprobs=20, prompt_logprobs=True)
    for ids, unscored in ([], 999), ([1], 0):
        submission = Submission(request=request, generated_ids=ids)
        answer = Answer(submission, [0] * 1000, Vocabulary(), 9999)
        assert (answer.sequence.max_tokens, len(answer.sequence.unscored)) == (1024, unscored)
        assert not answer.progress().prompt_tokens
