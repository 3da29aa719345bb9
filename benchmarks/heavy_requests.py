"""Seeded requests that are legal, but as dear as the limits allow, for every RPC and route."""

import gzip
import json
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import aiohttp
import grpc

from warmlane.client import WarmlaneError
from warmlane.v1 import inference_pb2 as api
from warmlane_common import requests as limits
from warmlane_router.api import validation

Json = dict[str, Any]
Shape = Callable[[random.Random], Json]

_BYTES = limits.MAX_REQUEST_BYTES - 2**15  # The rest is for names and framing.
_ALPHABETS = {
    "words": ["the ", "quick ", "brown ", "fox ", "jumps, ", "over\n"],
    "digits": list("0123456789"),
    "one word": list("abcdefgh"),
    "spaces": [" "],
    "emoji": ["🦊", "日", "é"],
    "markers": ["<", "<|", "<|im_", "<|im_end|>"],
    "quotes": ['"', "\\", ",", "{"],
}
AMBIGUOUS_GRAMMAR = 'start: /[0-9]/ "-" e0 "!"\n' + "".join(
    f"e{i}: {' | '.join(f'e{j} e{(i + j) % 12}' for j in range(12))} | /[a-z ]/\n"
    for i in range(12)
)


class Heavy(NamedTuple):
    name: str
    target: str  # A gRPC method's name, or an HTTP path.
    body: bytes
    gzipped: bool = False

    async def send(
        self, key: str, channel: grpc.aio.Channel, http: aiohttp.ClientSession | None = None
    ) -> str:
        """Reads the whole response without parsing it, and returns "OK" or why it was refused."""
        authorization = {"authorization": f"Bearer {key}"}
        if not self.target.startswith("/"):
            method: Any = channel.unary_stream(f"/warmlane.v1.InferenceService/{self.target}")
            try:
                async for _ in method(self.body, metadata=tuple(authorization.items())):
                    pass
            except grpc.RpcError as error:
                return WarmlaneError.from_rpc_error(error).reason or error.code().name
            return "OK"
        assert http
        headers = authorization | ({"content-encoding": "gzip"} if self.gzipped else {})
        verb = "POST" if self.body else "GET"
        async with http.request(verb, self.target, data=self.body, headers=headers) as response:
            async for _ in response.content.iter_any():
                pass
            return "OK" if response.ok else str(response.status)


def _text(draws: random.Random, size_bytes: int) -> str:
    pieces = draws.choice(list(_ALPHABETS.values()))
    block = "".join(draws.choices(pieces, k=min(size_bytes, 5000))).encode()
    return (block * (size_bytes // len(block) + 1))[:size_bytes].decode(errors="ignore") or "a"


def _turns(draws: random.Random, count: int, size_bytes: int) -> list[Json]:
    text, roles = _text(draws, max(1, size_bytes // count - 24)), ("user", "assistant")
    return [{"role": roles[(count - 1 - n) % 2], "content": f"{n} {text}"} for n in range(count)]


def _values(draws: random.Random, count: int) -> str:
    item, values = draws.choice([("0", 1), ('"a"', 1), ("[[]]", 3), ('{"a":1e15}', 2)])
    return f'{{"a":[{",".join([item] * ((count - 4) // values))}]}}'


def _long_prompt(draws: random.Random) -> Json:
    return {"prompt": _text(draws, _BYTES), "truncate": draws.random() < 0.7}


def _many_turns(draws: random.Random) -> Json:
    size_bytes = draws.choice([1, _BYTES])
    return {"messages": _turns(draws, limits.MAX_MESSAGES, size_bytes), "truncate": True}


def _long_system_message(draws: random.Random) -> Json:
    system = {"role": "system", "content": _text(draws, _BYTES - 2**15)}
    return {"messages": [system, *_turns(draws, limits.MAX_MESSAGES - 1, 1)], "truncate": True}


def _many_calls(draws: random.Random) -> Json:
    calls = draws.choice([1, limits.MAX_TOOL_CALLS])
    arguments = _values(draws, limits.MAX_JSON_VALUES // calls)
    in_turn = min(calls, limits.MAX_TOOLS)
    turn = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}] * in_turn}
    return {"messages": [*[turn] * (calls // in_turn), *_turns(draws, 1, 99)], "truncate": True}


def _many_tools(draws: random.Random) -> Json:
    parameters = _values(draws, limits.MAX_JSON_VALUES // limits.MAX_TOOLS)
    tools = [
        {"name": f"f{n}", "description": _text(draws, 2000), "parameters": parameters}
        for n in range(limits.MAX_TOOLS)
    ]
    return {"messages": _turns(draws, 1, 99), "tools": tools}


def _dear_sampling(draws: random.Random) -> Json:
    biases = dict.fromkeys(draws.sample(range(30_000), validation.MAX_BIASES), 1)
    sampling = {"temperature": 100, "top_p": 0.999, "typical_p": 0.999, "logit_bias": biases}
    stops = [f"{n:02}" + "a" * (validation.MAX_STOP_BYTES - 2) for n in range(validation.MAX_STOPS)]
    answer = {"max_new_tokens": 64, "logprobs": limits.MAX_LOGPROBS, "ignore_eos": True}
    return {"prompt": "Count:", "sampling": sampling, "stop": stops, **answer}


def _dear_grammar(draws: random.Random) -> Json:
    properties = {f"p{draws.random()}": {"type": "string", "maxLength": 9} for _ in range(900)}
    constraint = draws.choice(
        [
            {"json_schema": json.dumps({"properties": properties})},
            {"regex": "a?" * draws.randint(20_000, 30_000)},
            {"regex": f"(.*[a-m].{{{draws.randint(150, 200)}}})+!"},
            {"grammar": AMBIGUOUS_GRAMMAR},
        ]
    )
    return {"prompt": "Count:", "max_new_tokens": 64, "sampling": {"temperature": 100}} | constraint


_PROMPTS: list[Shape] = [_long_prompt, _dear_sampling, _dear_grammar]
_CHATS: list[Shape] = [_many_turns, _long_system_message, _many_calls, _many_tools]


def _inputs(draws: random.Random) -> list[str]:
    count = draws.choice([1, validation.MAX_INPUTS])
    return [_text(draws, _BYTES if count == 1 else 40)] * count


def _as_openai(fields: Json) -> Json:
    def function(given: Json) -> Json:
        return {"function": given}

    body: Json = (
        fields.pop("sampling", {}) | {"max_tokens": fields.pop("max_new_tokens", 1)} | fields
    )
    if "messages" in body:
        body["messages"] = [
            message | {"tool_calls": list(map(function, message.get("tool_calls", [])))}
            for message in body["messages"]
        ]
        body["tools"] = list(map(function, body.get("tools", [])))
    if regex := body.pop("regex", None):
        body["response_format"] = {"type": "regex", "value": regex}
    return body


def _many_parts(draws: random.Random) -> Json:
    parts = [{"text": "a"}] * 2000
    turns = [{"role": "user", "content": parts}] * (limits.MAX_JSON_VALUES // 4010)
    return {"messages": turns, "truncate": True}


def over_grpc(draws: random.Random) -> Iterator[Heavy]:
    """One request of each shape for each RPC that takes it."""
    for shape in *_PROMPTS, *_CHATS:
        name = shape.__name__.strip("_").replace("_", " ")
        for method in "Generate", "GenerateStream":
            fields: Json = {"max_new_tokens": 1, **shape(draws)}
            yield Heavy(name, method, api.GenerateRequest(**fields).SerializeToString())
        fields = {k: v for k, v in shape(draws).items() if k in ("prompt", "messages", "tools")}
        if shape not in _PROMPTS[1:]:
            yield Heavy(name, "Tokenize", api.TokenizeRequest(**fields).SerializeToString())
    embed = api.EmbedRequest(inputs=_inputs(draws), truncate=True)
    yield Heavy("inputs", "Embed", embed.SerializeToString())
    rerank = api.RerankRequest(query="Why?", documents=_inputs(draws), truncate=True)
    yield Heavy("documents", "Rerank", rerank.SerializeToString())
    ids = draws.choices(range(30_000), k=validation.MAX_TOKEN_IDS)
    yield Heavy("ids", "Detokenize", api.DetokenizeRequest(token_ids=ids).SerializeToString())
    yield Heavy("unknown fields", "ListModels", b"\x08\x00" * (_BYTES // 2))
    yield Heavy("empty messages, refused", "Generate", b"\x1a\x00" * (_BYTES // 2))


def over_http(draws: random.Random) -> Iterator[Heavy]:
    def post(name: str, path: str, body: Json) -> Heavy:
        data, gzipped = json.dumps(body).encode(), draws.random() < 0.5
        return Heavy(name, path, gzip.compress(data, 1) if gzipped else data, gzipped)

    for shape in *_PROMPTS, *_CHATS, _many_parts:
        path = "/v1/completions" if shape in _PROMPTS else "/v1/chat/completions"
        options = {"n": draws.choice([1, 32]), "stream": draws.random() < 0.5}
        name = f"{shape.__name__.strip('_').replace('_', ' ')}, n = {options['n']}"
        yield post(name, path, _as_openai(shape(draws)) | options)
    parameters = {"truncate": 2000, "max_new_tokens": 16, "details": True, "top_n_tokens": 20}
    for path in "/", "/generate", "/generate_stream":
        yield post("long prompt", path, {"inputs": _text(draws, _BYTES), "parameters": parameters})
    yield post("long prompt", "/tokenize", {"inputs": _text(draws, _BYTES)})
    yield post("inputs", "/embed", {"inputs": _inputs(draws), "truncate": True})
    yield post("inputs", "/v1/embeddings", {"input": _inputs(draws), "truncate": True})
    for path in "/info", "/health", "/v1/models", "/v1/models/chat":
        yield Heavy("no body", path, b"")
