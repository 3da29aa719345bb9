"""Cases that a real model cannot be made to show."""

import json
import math

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.openai.chat import ChatChoices
from warmlane_common.dialects.openai.chat_request import ChatRequest
from warmlane_common.dialects.openai.choices import usage
from warmlane_common.dialects.tgi.requests import Generation
from warmlane_common.dialects.tgi.responses import Answer, token_spans


def chat(**fields):
    asked = ChatRequest.model_validate({"messages": [{"role": "user", "content": "Hi"}]} | fields)
    return ChatChoices(asked, created=0)


def test_a_prompt_counts_once_and_its_own_choices_do_not_make_it_cached():
    used = [(10, 9, 3), (10, 4, 5), (20, 0, 1), (20, 19, 1)]
    names = "prompt_tokens", "cached_prompt_tokens", "generated_tokens"
    assert usage([api.Usage(**dict(zip(names, each, strict=True))) for each in used], n=2) == {
        "prompt_tokens": 30,
        "completion_tokens": 10,
        "total_tokens": 40,
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }


def test_tgi_gets_an_event_for_each_token_and_a_last_one_after_a_time_limit():
    answer = Answer(Generation(inputs="a", parameters={"details": True}), full_text=False)
    tokens = [api.Token(id=1, text="b"), api.Token(id=2, text="c")]
    events = answer.events(0, api.GenerateStreamResponse(text="bc", tokens=tokens))
    finish = api.Finish(reason=api.FINISH_REASON_TIME_LIMIT)
    events += answer.events(0, api.GenerateStreamResponse(finish=finish))
    seen = [(event["index"], event["token"]["text"], event["generated_text"]) for event in events]
    assert seen == [(1, "b", None), (2, "c", None), (3, "", "bc")]
    assert events[-1]["details"]["finish_reason"] == "length"


def test_offsets_pass_over_what_the_tokenizer_added():
    tokenized = api.TokenizeResponse(
        token_ids=range(5), token_texts=["<s>", " Hi", " ", "", "\N{SNOWMAN}"]
    )
    spans = [(span["start"], span["stop"]) for span in token_spans("Hi \N{SNOWMAN}", tokenized)]
    assert spans == [(0, 0), (0, 2), (2, 3), (3, 3), (3, 4)]


def test_offsets_go_on_after_a_dropped_character_or_a_change_of_case():
    tokenized = api.TokenizeResponse(
        token_ids=range(5), token_texts=["a", "b", " ze", "##bra", "."]
    )
    spans = token_spans("a\4b ZEBRA.", tokenized)
    assert [span["text"] for span in spans] == ["a", "b", "ZE", "BRA", "."]


def test_streamed_choices_open_in_order_whichever_answers_first():
    events = chat(n=3).events(2, api.GenerateStreamResponse(text="a"))
    assert [event["choices"][0]["index"] for event in events] == [0, 1, 2, 2]


def test_an_impossible_token_is_still_valid_json():
    token = api.Token(text="a", logprob=0, alternatives=[api.Alternative(logprob=-math.inf)])
    events = chat(logprobs=True).events(0, api.GenerateStreamResponse(text="a", tokens=[token]))
    assert "-9999.0" in json.dumps(events, allow_nan=False)


def test_a_caller_that_takes_no_parallel_calls_gets_the_first():
    answer = api.GenerateResponse(tool_calls=[api.ToolCall(id="1"), api.ToolCall(id="2")])
    for parallel, ids in (True, ["1", "2"]), (False, ["1"]):
        (choice,) = chat(parallel_tool_calls=parallel).whole([answer], "id")["choices"]
        assert [call["id"] for call in choice["message"]["tool_calls"]] == ids
