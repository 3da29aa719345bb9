"""One caller sends the dearest requests that it can, with or without a key."""

import asyncio
import contextlib
import gzip
import json
import shutil
import socket
import subprocess
from collections import Counter

import grpc
import openai
import pytest

from benchmarks.heavy_requests import Heavy
from tests.processes import Stack, free_address, health, patching, wait_until
from tests.web import send
from warmlane.client import AsyncClient, Client, WarmlaneError
from warmlane.v1 import inference_pb2 as api
from warmlane_common.rpc import keyless

MB = 10**6
TENANTS = """
[tenants.quiet]
api_keys = ["quiet"]
[tenants.heavy]
api_keys = ["heavy"]
[tenants.capped]
api_keys = ["capped"]
max_threads = 0.1
max_queue_wait = "100h"
max_runtime = "100h"
[tenants.paused]
api_keys = ["paused"]
max_threads = 0.01
[tenants.spent]
api_keys = ["spent"]
requests_per_minute = 1
[tenants.narrow]
api_keys = ["narrow"]
max_streams = 2
""" + "".join(f'[tenants.t{n}]\napi_keys = ["t{n}"]\n' for n in range(1100))
NO_COLLECTOR = "import gc, warmlane_common.allocator as a; gc.disable(); a._TRIM_SECONDS = 0.5"
INFERENCE = "/warmlane.v1.InferenceService"


@pytest.fixture(scope="module")
def crowded(tmp_path_factory, model_table):
    """Its services have no cycle collector, so they must free each request by themselves."""
    folder, http = tmp_path_factory.mktemp("heavy"), free_address()
    env = patching(
        folder / "patches", **dict.fromkeys(["router", "gateway", "engine"], NO_COLLECTOR)
    )
    config = f"[models.chat]\n{model_table}{TENANTS}"
    with Stack(folder, "--http", http, config=config, env=env) as stack:
        stack.http = http
        with Client(stack.address, "quiet") as client:
            client.generate(prompt="a " * 600, max_new_tokens=1)  # The first step takes memory.
        yield stack


def resident(stack, service):
    return stack.children(service)[0].memory_info().rss


@pytest.fixture(autouse=True)
def memory_returns(crowded):
    before = {name: resident(crowded, name) for name in ("router", "gateway", "engine")}
    yield before
    wait_until(lambda: status(crowded).used_workers == 0)
    for name, size_bytes in before.items():
        wait_until(lambda: resident(crowded, name) < size_bytes + 50 * MB)  # noqa: B023
    assert "Traceback" not in crowded.stderr and not crowded.logs("engine lost")


@pytest.fixture
async def channel(crowded):
    options = [("grpc.max_receive_message_length", -1)]
    async with grpc.aio.insecure_channel(crowded.address, options) as channel:
        yield channel


def status(stack):
    with Client(stack.address, (stack.state_dir / "admin.key").read_text()) as admin:
        return admin.status()


def billed(stack, tenant):
    return next(each.thread_seconds for each in status(stack).tenants if each.name == tenant)


def call(channel, key, method, request):
    body = request if isinstance(request, bytes) else request.SerializeToString()
    return asyncio.create_task(Heavy("", method, body).send(key, channel))


def silent_calls(channel, path, count, key=""):
    metadata = [("authorization", f"Bearer {key}")]
    return [channel.stream_stream(path)(metadata=metadata) for _ in range(count)]


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


async def abandon(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_without_a_key_nothing_is_parsed(crowded, channel, memory_returns):
    for _ in range(15):
        assert await call(channel, "", "Generate", b"\x1a\x00" * 2 * MB) == "INVALID_KEY"
        assert resident(crowded, "router") < memory_returns["router"] + 20 * MB


async def test_with_a_key_a_swollen_request_is_billed_and_freed(crowded, channel):
    before = billed(crowded, "heavy")
    for _ in range(15):
        assert await call(channel, "heavy", "Generate", b"\x1a\x00" * 500_000) == "INVALID_FIELD"
    assert billed(crowded, "heavy") > before


def test_the_gateway_answers_401_before_a_body_is_whole(crowded, memory_returns):
    chat = {"messages": [{"role": "user", "content": [{"text": ""}] * 2040}] * 170}
    body = gzip.compress(json.dumps(chat, separators=(",", ":")).encode())
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Encoding: gzip\r\n"
    host, port = crowded.http.split(":")
    with contextlib.ExitStack() as scope:
        callers = [scope.enter_context(socket.create_connection((host, port))) for _ in range(150)]
        for caller in callers:
            caller.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body[:-10])
        assert {caller.recv(12) for caller in callers} == {b"HTTP/1.1 401"}
        assert resident(crowded, "gateway") < memory_returns["gateway"] + 20 * MB
    headers = {"Authorization": "Bearer heavy", "Content-Encoding": "gzip"}
    assert "JSON values" in send(crowded.http, "/v1/chat/completions", body, headers).body.decode()


async def test_calls_without_a_key_end_before_they_send_anything(channel):
    calls = silent_calls(channel, f"{INFERENCE}/Generate", 5000)
    assert {await each.code() for each in calls} == {grpc.StatusCode.UNAUTHENTICATED}


async def test_silent_health_checks_give_way_to_a_real_one(crowded, channel):
    calls = silent_calls(channel, "/grpc.health.v1.Health/Check", 200)
    await until(lambda: sum(not each.done() for each in calls) == keyless.MOST_READING)
    assert await asyncio.to_thread(health, crowded.address) == "SERVING"
    assert {await each.code() for each in calls if each.done()} == {grpc.StatusCode.UNAVAILABLE}


async def test_silent_calls_with_a_key_hold_only_their_tenants_workers(crowded, channel):
    calls = silent_calls(channel, f"{INFERENCE}/Generate", 600, key="heavy")
    await until(lambda: sum(each.done() for each in calls) > 400)
    assert (await asyncio.to_thread(status, crowded)).used_workers <= 512
    assert await call(channel, "quiet", "Tokenize", api.TokenizeRequest(prompt="a")) == "OK"
    for each in calls:
        each.cancel()


async def test_a_spent_rate_refuses_a_request_before_it_is_parsed(crowded, channel):
    turn = api.Message(role="assistant", tool_calls=[api.ToolCall(name="f")] * 128)
    request = api.GenerateRequest(messages=[turn] * 1024)
    assert await call(channel, "spent", "Tokenize", api.TokenizeRequest(prompt="a")) == "OK"
    before = billed(crowded, "spent")
    assert await call(channel, "spent", "Generate", request) == "REQUEST_RATE_LIMIT"
    assert billed(crowded, "spent") == before
    async with AsyncClient(crowded.address, "heavy") as client:
        with pytest.raises(WarmlaneError, match="131,072 tool_calls in all; the limit is 4,096"):
            await client.generate(messages=request.messages)


async def test_truncation_waits_for_its_own_cap_and_is_billed(crowded, channel):
    turns = [{"role": ("user", "assistant")[n % 2], "content": "a"} for n in range(1023)]
    messages = [{"role": "system", "content": "word " * 200_000}, *turns]
    request = api.GenerateRequest(messages=messages, truncate=True)
    flood = [call(channel, "capped", "Generate", request) for _ in range(40)]
    done, _ = await asyncio.wait(flood, return_when=asyncio.FIRST_COMPLETED)
    assert done.pop().result() == "PROMPT_TOO_LONG"
    quiet = api.GenerateRequest(prompt="a " * 600 + " " * 8000, max_new_tokens=1)
    assert await call(channel, "quiet", "Generate", quiet) == "OK"
    assert not all(task.done() for task in flood)
    await abandon(flood)
    lines = crowded.logs("request finished", tenant="capped", reason="PROMPT_TOO_LONG")
    assert all(line["thread_seconds"] > 0 for line in lines)


async def test_large_requests_hold_workers_for_all_their_memory(crowded, channel, memory_returns):
    request = api.TokenizeRequest(prompt="word " * 200_000)
    flood = [call(channel, "paused", "Tokenize", request) for _ in range(150)]

    def all_arrived():
        (tenant,) = (each for each in status(crowded).tenants if each.name == "paused")
        return tenant.streams + sum(task.done() for task in flood) == 150

    await until(all_arrived)
    workers = (await asyncio.to_thread(status, crowded)).used_workers
    assert 400 < workers <= 512
    assert resident(crowded, "router") - memory_returns["router"] < workers * 2**20
    assert {task.result() for task in flood if task.done()} <= {"OK", "ROUTER_FULL"}
    await abandon(flood)


async def test_idle_tenants_reserves_keep_nobody_out(channel):
    request = api.GenerateRequest(prompt="a", max_new_tokens=1)
    outcomes = await asyncio.gather(*(call(channel, "t7", "Generate", request) for _ in range(60)))
    assert outcomes == ["OK"] * 60


async def test_thousands_of_streams_at_once_each_get_a_documented_ending(channel):
    request = api.GenerateRequest(prompt="a", max_new_tokens=1)
    calls = [call(channel, f"t{n % 3}", "GenerateStream", request) for n in range(3000)]
    outcomes = Counter(await asyncio.gather(*calls))
    assert outcomes["OK"] >= 512 and outcomes.keys() <= {"OK", "STREAM_LIMIT", "ROUTER_FULL"}


async def test_many_small_chats_leave_the_engine_linked(channel):
    request = api.TokenizeRequest(messages=[api.Message(role="user")] * 1000)
    calls = [call(channel, "heavy", "Tokenize", request) for _ in range(100)]
    assert await asyncio.gather(*calls) == ["OK"] * 100


@pytest.mark.parametrize(
    "method", ["Generate", "GenerateStream", "Tokenize", "Embed", "ListModels"]
)
async def test_corrupt_protobuf_is_an_invalid_argument(channel, method):
    assert await call(channel, "heavy", method, b"\xff\xff\xff") == "MALFORMED_REQUEST"


async def test_corrupt_protobuf_is_an_invalid_argument_without_a_tenant_too(crowded, channel):
    admin = [("authorization", f"Bearer {(crowded.state_dir / 'admin.key').read_text().strip()}")]
    for path in (
        "/warmlane.v1.AdminService/GetStatus",
        "/warmlane.v1.AdminService/ForgetTenant",
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ):
        code = await channel.unary_stream(path)(b"\xff\xff\xff", metadata=admin).code()
        assert code is grpc.StatusCode.INVALID_ARGUMENT


async def test_a_caller_may_hang_up_on_a_large_response(crowded, channel):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    before = billed(crowded, "t9")
    async with grpc.aio.insecure_channel(crowded.address, small_window) as slow:
        request = api.TokenizeRequest(prompt="7" * 500_000).SerializeToString()
        tokenize = slow.unary_stream(f"{INFERENCE}/Tokenize")
        unread = tokenize(request, metadata=[("authorization", "Bearer t9")])
        await unread.initial_metadata()
        assert (await asyncio.to_thread(status, crowded)).used_workers > 5
    await until(lambda: crowded.logs("request finished", tenant="t9", status="CANCELLED"))
    assert billed(crowded, "t9") > before


def test_a_response_of_many_pieces_is_whole(crowded):
    reply = send(
        crowded.http, "/tokenize", {"inputs": "7" * 200_000}, {"Authorization": "Bearer t8"}
    )
    assert [token["start"] for token in reply.json()] == list(range(200_000))


def test_an_sdk_does_not_repeat_a_request_that_can_never_succeed(crowded):
    sent = []
    client = openai.OpenAI(base_url=f"http://{crowded.http}/v1", api_key="narrow")
    client._client.event_hooks["request"].append(sent.append)
    with pytest.raises(openai.RateLimitError):
        client.completions.create(model="chat", prompt="1, 2,", n=3, max_tokens=500, seed=1)
    assert len(sent) == 1


def test_a_revoked_key_gets_one_more_body_parsed(crowded):
    def status_of(body):
        return send(crowded.http, "/tokenize", body, {"Authorization": "Bearer t5"}).status

    assert status_of({"inputs": "a"}) == 200
    reloads = len(crowded.logs("config reloaded"))
    crowded.rewrite(crowded.config_path.read_text().replace('["t5"]', "[]"))
    wait_until(lambda: len(crowded.logs("config reloaded")) > reloads)
    assert [status_of({"wrong": 1}) for _ in range(3)] == [422, 401, 401]


def test_a_stack_serves_and_stops_while_nobody_reads_its_logs(tmp_path, model_table):
    config = f"[models.chat]\n{model_table}"
    with Stack(tmp_path, config=config, log_to=subprocess.PIPE) as stack, stack.process.stderr:
        with Client(stack.address) as client:
            for _ in range(1000):
                client.list_models(timeout=30)
            assert client.generate(prompt="a", max_new_tokens=1, timeout=30).tokens
        shutil.rmtree(stack.state_dir)  # Its error line must not hold it either.
        assert stack.process.wait(60) == 1
