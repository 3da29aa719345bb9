"""Well and badly behaved callers, which each check what they are told."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass, field

import grpc
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status

from warmlane.v1 import inference_pb2 as api
from warmlane.v1.inference_pb2_grpc import InferenceServiceStub
from warmlane_bench.prose import Prose

SECRET = "zebracanary"  # In every key and prompt.
TENANTS = f"""
[tenants.chat]
api_keys = ["{SECRET}-chat"]
max_streams = 50
system_prompt = "{SECRET} {Prose().take(100)}"
[tenants.bulk]
api_keys = ["{SECRET}-bulk"]
priority = "batch"
max_runtime = "30s"
[tenants.narrow]
api_keys = ["{SECRET}-narrow"]
max_streams = 2
requests_per_minute = 30
tokens_per_minute = 3000
"""
USERS = ["chat"] * 4 + ["bulk"] * 2 + ["narrow"] * 3
KINDS = {"stream": 4, "unary": 2, "regex": 1, "cancel": 2, "deadline": 1, "slow": 1, "bad": 2}
BAD = [
    ("INVALID_FIELD", {"messages": []}),
    ("INVALID_FIELD", {"sampling": {"temperature": math.nan}}),
    ("INVALID_FIELD", {"messages": [{"role": SECRET, "content": SECRET}]}),
    ("PROMPT_TOO_LONG", {"messages": [{"role": "user", "content": f"{SECRET} " * 5000}]}),
    ("INVALID_FIELD", {"regex": f"({SECRET}", "ignore_eos": False}),
    ("MODEL_NOT_FOUND", {"model": SECRET}),
    ("INVALID_KEY", {}),
]
# What a good request may meet, while at least one engine lives.
REFUSALS = {
    "chat": set(),
    "bulk": {"QUEUE_WAIT_LIMIT", "RUNTIME_LIMIT"},
    "narrow": {"STREAM_LIMIT", "REQUEST_RATE_LIMIT", "TOKEN_RATE_LIMIT"},
}
NO_ROUTER = "UNAVAILABLE"  # With no reason. The soak checks that its router had been killed.
PATIENCE_SECONDS = 180
# With gRPC's own window, a whole answer would fit in a slow reader's buffer.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
QUICK_RECONNECT = [("grpc.max_reconnect_backoff_ms", 1000)]


@dataclass
class Request:
    kind: str
    trace_id: str
    tenant: str
    router: str
    outcome: str = ""
    ended: float = 0  # In Unix seconds.
    request_id: str = ""
    usage: api.Usage | None = None  # Of an answer that was read to its end.
    problems: list[str] = field(default_factory=list)


class Callers:
    def __init__(self, addresses, draws):
        self.requests = []
        self._addresses, self._draws, self._prose = addresses, draws, Prose()

    async def run_until(self, end):
        async with contextlib.AsyncExitStack() as scope:
            stubs = {}
            for router, address in self._addresses.items():
                channel = grpc.aio.insecure_channel(address, SMALL_WINDOW + QUICK_RECONNECT)
                stubs[router] = InferenceServiceStub(await scope.enter_async_context(channel))
            await asyncio.gather(*(self._keep_calling(tenant, stubs, end) for tenant in USERS))

    async def _keep_calling(self, tenant, stubs, end):
        draws = self._draws
        while time.monotonic() < end:
            (kind,) = draws.choices(list(KINDS), list(KINDS.values()))
            request = Request(
                kind, f"{draws.getrandbits(128):032x}", tenant, draws.choice(list(stubs))
            )
            self.requests.append(request)
            await self._call(request, tenant, stubs[request.router])
            request.ended = time.time()
            await asyncio.sleep(draws.uniform(0, 2))

    async def _call(self, request, tenant, stub):
        draws, kind, key = self._draws, request.kind, f"{SECRET}-{tenant}"
        words = draws.randint(100, 400) if tenant == "bulk" else draws.randint(5, 30)
        fields = {"messages": [{"role": "user", "content": f"{self._prose.take(words)} {SECRET}"}]}
        fields |= {"max_new_tokens": draws.randint(8, 48), "ignore_eos": True}
        expected, timeout = {"answered", "cancelled"}, PATIENCE_SECONDS
        if kind == "bad":
            reason, damage = draws.choice(BAD)
            expected, fields = {reason}, fields | damage
            key += "-wrong" * (reason == "INVALID_KEY")
        elif kind == "slow":
            fields["logprobs"] = 20  # About 400 bytes a token.
        elif kind == "regex":
            fields |= {"regex": f"[a-z ]{{2000}}{SECRET}", "ignore_eos": False}
        elif kind == "deadline":
            expected |= {"DEADLINE_EXCEEDED", "DEADLINE_PASSED"}
            timeout = draws.uniform(0.01, 1)
        parent = f"00-{request.trace_id}-{draws.getrandbits(64):016x}-01"
        metadata = ("authorization", f"Bearer {key}"), ("traceparent", parent)
        method = stub.Generate if kind == "unary" else stub.GenerateStream
        call = method(api.GenerateRequest(**fields), timeout=timeout, metadata=metadata)
        try:
            chunks = [await call] if kind == "unary" else await self._read(call, kind)
            request.outcome = "cancelled" if chunks is None else "answered"
            if chunks is not None and not _is_whole(chunks, fields["max_new_tokens"]):
                request.problems.append("an answer lost or repeated tokens, or its finish")
            elif chunks:
                request.request_id, request.usage = chunks[0].request_id, chunks[-1].finish.usage
        except grpc.aio.AioRpcError as error:
            request.outcome = await _reason(call) or error.code().name
        if request.outcome not in {*expected, *REFUSALS[tenant], NO_ROUTER}:
            request.problems.append(f"a {kind} request of {tenant} got {request.outcome}")

    async def _read(self, call, kind):
        chunks = []
        async for chunk in call:
            chunks.append(chunk)
            if kind == "cancel" and self._draws.random() < 0.2:
                call.cancel()
                return None
            if kind == "slow" and self._draws.random() < 0.1:
                await asyncio.sleep(self._draws.uniform(0, 5))
        return chunks


def _is_whole(chunks, wanted_tokens):
    if not chunks or [c for c in chunks if c.HasField("finish")] != chunks[-1:]:
        return False
    finish, tokens = chunks[-1].finish, sum(len(chunk.tokens) for chunk in chunks)
    complete = tokens == wanted_tokens or finish.reason == api.FINISH_REASON_TIME_LIMIT
    return complete and tokens == finish.usage.generated_tokens


async def _reason(call):
    info = ErrorInfo()
    if status := await rpc_status.aio.from_call(call):
        for detail in status.details:
            detail.Unpack(info)
    return info.reason
