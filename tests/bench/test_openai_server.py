"""The HTTP side, against a small server whose behaviour each test scripts."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer
from rich.progress import Progress

from tests.processes import free_address
from warmlane_bench.connection import Endpoint, connect
from warmlane_bench.report import Headline, headlines
from warmlane_bench.runner import Options, Runner
from warmlane_bench.targets import RequestFailed
from warmlane_bench.workloads import chat, stall
from warmlane_common.errors import UserError
from warmlane_common.rpc.router_address import RouterAddress

TOKEN = {"choices": [{"delta": {"content": "ab"}, "finish_reason": None}]}
END = {"choices": [{"delta": {}, "finish_reason": "length"}]}
COUNTS = {"completion_tokens": 3, "prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}
ANSWER = [TOKEN, TOKEN, END, {"choices": [], "usage": COUNTS}]


@pytest.fixture
async def server():
    state = SimpleNamespace(events=ANSWER, bodies=[], open=0, slots=100, delay_seconds=0)

    async def complete(request):
        if request.headers.get("Authorization") != "Bearer right":
            return web.Response(status=401)
        if state.open == state.slots:
            return web.json_response({"error": {"message": "full"}}, status=429)
        state.open += 1
        state.bodies.append(await request.json())
        await asyncio.sleep(state.delay_seconds)
        state.open -= 1
        lines = [*map(json.dumps, state.events), "[DONE]"]
        return web.Response(text=": hello\r\n" + "".join(f"data: {each}\r\n\r\n" for each in lines))

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with HttpServer(app) as http:
        state.url = str(http.make_url(""))
        yield state


def reach(url, key="right"):
    return connect(Endpoint(RouterAddress(""), url, "", {"WARMLANE_API_KEY": key}))


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/chat/completions"])
async def test_an_answer_has_the_servers_own_counts(server, path):
    async with reach(server.url + path) as target:
        reply = await target.ask([{"role": "user", "content": "Hi"}], 3)
    assert (reply.text, len(reply.arrivals)) == ("abab", 2)
    assert (reply.generated_tokens, reply.prompt_tokens, reply.cached_tokens) == (3, 9, 4)


@pytest.mark.parametrize("events", [[TOKEN], [TOKEN, {"error": "out of memory"}], [[1]]])
async def test_a_stream_that_breaks_off_is_a_failure(server, events):
    async with reach(server.url) as target:
        server.events = events
        with pytest.raises(RequestFailed):
            await target.ask([{"role": "user", "content": "Hi"}], 3)


async def test_what_stops_a_run_is_said_before_it_starts(server):
    for url, key, message in [
        (server.url, "wrong", "set WARMLANE_API_KEY"),
        (f"http://{free_address()}", "right", "cannot reach"),
        (f"{server.url}/elsewhere", "right", "HTTP 404"),
        (server.url.removeprefix("http://"), "right", "--url should be like"),
    ]:
        with pytest.raises(UserError, match=message):
            async with reach(url, key):
                pass


async def test_the_search_stops_where_the_server_begins_to_refuse(server):
    server.slots, server.delay_seconds = 3, 0.05
    options = Options(["sweep"], [], [], None, [], prompt_words=5, tokens=3, slo=0.01)
    runner = Runner(options, Progress(disable=True))
    async with reach(server.url) as target:
        await runner.run(target)
    assert [result.load.users for result in runner.results] == [1, 2, 4, 3]
    assert runner.results[2].summary.refused > 0
    assert list(headlines(runner.results)) == [Headline("sweep", 3, None, is_limit=True)]


async def test_each_turn_of_a_chat_carries_the_earlier_answers(server):
    async with reach(server.url) as target:
        assert await chat(target, users=1, slo=0.01)
    last = server.bodies[-1]["messages"]
    assert [turn["role"] for turn in last] == ["system", *["user", "assistant"] * 2, "user"]
    assert last[2]["content"] == last[4]["content"] == "abab"


async def test_a_hopeless_chat_is_given_up_without_waiting_for_its_answers(server):
    async with reach(server.url) as target:
        server.delay_seconds = 3600
        assert not await chat(target, users=2, slo=1000, give_up=True)


async def test_stall_gives_no_figure_if_its_streams_end_early(server):
    async with reach(server.url) as target:
        with pytest.raises(UserError, match="outlast"):
            await stall(target)
