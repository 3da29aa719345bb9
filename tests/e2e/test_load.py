"""Callers who hang up or stop reading, and a KV cache that fills."""

import asyncio

import grpc
import pytest

from tests.chats import CAPITAL, COUNTING, ENDLESS, count_to, counted
from tests.processes import Stack, health, wait_until
from warmlane.client import AsyncClient, Client, WarmlaneError
from warmlane.v1 import inference_pb2 as api
from warmlane.v1.inference_pb2_grpc import InferenceServiceStub


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, model_path):
    config = f"""
    [models.default]
    source = "{model_path}"
    max_batch_total_tokens = 256
    max_batch_prefill_tokens = 8
    """
    with Stack(tmp_path_factory.mktemp("cramped"), config=config) as stack:
        yield stack


def test_hanging_up_mid_answer_stops_the_work_and_still_logs_its_usage(stack, client):
    chunks = client.stream(**ENDLESS, max_new_tokens=2000)
    request_id = next(chunks).request_id
    chunks.close()
    (line,) = wait_until(lambda: stack.logs("request finished", request_id=request_id))
    assert line["status"] == "CANCELLED"
    assert 1 <= line["generated_tokens"] < 500


def test_a_deadline_stops_the_work(stack, client):
    with pytest.raises(WarmlaneError, match="DEADLINE_EXCEEDED"):
        client.generate(**ENDLESS, max_new_tokens=2000, timeout=0.3)
    (line,) = wait_until(lambda: stack.logs("request finished", status="DEADLINE_EXCEEDED"))
    assert line["generated_tokens"] < 2000


async def test_answers_that_outgrow_the_cache_all_finish_unharmed(cramped):
    async with AsyncClient(cramped.address) as client:
        calls = [client.generate(**count_to(30)) for _ in range(5)]
        answers = await asyncio.gather(*calls)
    assert sum(len(answer.tokens) for answer in answers) > 256
    assert [answer.text for answer in answers] == [counted(30)] * 5


def test_hanging_up_while_queued_or_in_prefill_gives_the_cells_back(cramped):
    with grpc.insecure_channel(cramped.address) as channel, Client(cramped.address) as client:
        stub = InferenceServiceStub(channel)
        calls = [stub.GenerateStream(api.GenerateRequest(prompt=f" {c}" * 240)) for c in "ab"]
        for _ in range(3):  # After these trips to the engine, it has both.
            stub.Tokenize(api.TokenizeRequest(prompt="a"))
        for call in calls:
            call.cancel()
        wait_until(lambda: len(cramped.logs("request finished", status="CANCELLED")) == 2)
        lines = cramped.logs("request finished", status="CANCELLED")
        assert [line["generated_tokens"] for line in lines] == [0, 0]
        whole_cache = client.generate(prompt=" c" * 250, ignore_eos=True)
        assert len(whole_cache.tokens) == 6
        assert client.generate(**CAPITAL).text == "The capital of France is Paris."


def test_a_caller_who_stops_reading_holds_nobody_up_and_loses_nothing(stack, client):
    tiny_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64)]
    request = api.GenerateRequest(
        prompt=COUNTING["prompt"], max_new_tokens=93, sampling={"temperature": 0}
    )
    with grpc.insecure_channel(stack.address, tiny_window) as channel:
        stalled = InferenceServiceStub(channel).GenerateStream(request)
        first = next(stalled)
        assert client.generate(**count_to(40)).text == counted(40)
        assert health(stack.address) == "SERVING"
        rest = list(stalled)
    assert first.text + "".join(chunk.text for chunk in rest) == counted(30)
    assert max(len(chunk.tokens) for chunk in rest) > 20, "the backlog travels as one message"


def test_a_stream_survives_keepalive_pings_during_a_silent_prefill(stack):
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    request = api.GenerateRequest(prompt=" ping" * 1000, max_new_tokens=1, ignore_eos=True)
    with grpc.insecure_channel(stack.address, pings) as channel:
        (chunk,) = InferenceServiceStub(channel).GenerateStream(request)
    assert chunk.finish.usage.prompt_tokens == 1000
