"""TGI's endpoints."""

import importlib.metadata

from aiohttp import web

from warmlane.v1 import inference_pb2 as api
from warmlane_gateway.exchange import Exchange
from warmlane_gateway.tgi import responses
from warmlane_gateway.tgi.requests import Embedding, Generation

_VERSION = importlib.metadata.version("warmlane")


async def generate(
    exchange: Exchange, *, streamed: bool = False, hosted: bool = False
) -> web.StreamResponse:
    """`hosted` mimics Hugging Face's hosted API, which repeats the prompt and answers in a list."""
    asked = await exchange.read(Generation)
    answer = responses.Answer(asked, full_text=hosted)
    if streamed or (hosted and asked.stream):
        return await exchange.stream([asked.request(streamed=True)], answer.events)
    (whole,) = await exchange.rpcs.generate([asked.request(streamed=False)])
    body = answer.whole(whole)
    return exchange.reply([body] if hosted else body, responses.headers(asked.inputs, whole.finish))


async def tokenize(exchange: Exchange) -> web.StreamResponse:
    asked = await exchange.read(Generation)
    tokenized = await exchange.rpcs.tokenize(api.TokenizeRequest(prompt=asked.inputs))
    tokens = list(responses.token_spans(asked.inputs, tokenized))
    return exchange.reply(tokens[-(asked.parameters.truncate or 0) :])


async def embed(exchange: Exchange) -> web.StreamResponse:
    embedded = await exchange.rpcs.embed((await exchange.read(Embedding)).request())
    return exchange.reply([responses.unit_vector(each.values[:]) for each in embedded.embeddings])


async def info(exchange: Exchange) -> web.StreamResponse:
    return exchange.reply(responses.info(await exchange.rpcs.models(), _VERSION))
