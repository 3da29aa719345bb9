"""TGI's endpoints."""

import importlib.metadata
import itertools

from aiohttp import web

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.tgi import responses
from warmlane_common.dialects.tgi.requests import Embedding, Generation
from warmlane_gateway.exchange import Exchange

_VERSION = importlib.metadata.version("warmlane")


async def generate(
    exchange: Exchange, *, streamed: bool = False, hosted: bool = False
) -> web.StreamResponse:
    """`hosted` mimics Hugging Face's hosted API, which repeats the prompt and answers in a list."""

    def build(asked: Generation) -> api.GenerateRequest:
        return asked.request(streamed or (hosted and asked.stream))

    asked, request = await exchange.read(Generation, build)
    answer = responses.Answer(asked, full_text=hosted)
    if streamed or (hosted and asked.stream):
        return await exchange.stream([request], answer.events)
    (whole,) = await exchange.rpcs.generate([request])
    headers = responses.headers(asked.inputs, whole.finish)
    return await exchange.reply(
        lambda: [answer.whole(whole)] if hosted else answer.whole(whole), headers
    )


async def tokenize(exchange: Exchange) -> web.StreamResponse:
    asked, request = await exchange.read(Generation, lambda g: api.TokenizeRequest(prompt=g.inputs))
    tokenized = await exchange.rpcs.tokenize(request)
    count, spans = len(tokenized.token_ids), responses.token_spans(asked.inputs, tokenized)
    dropped = max(0, count - (asked.parameters.truncate or count))
    return await exchange.reply(lambda: itertools.islice(spans, dropped, None))


async def embed(exchange: Exchange) -> web.StreamResponse:
    _, request = await exchange.read(Embedding, Embedding.request)
    vectors = (await exchange.rpcs.embed(request)).embeddings
    return await exchange.reply(lambda: (responses.unit_vector(each.values[:]) for each in vectors))


async def info(exchange: Exchange) -> web.StreamResponse:
    models = await exchange.rpcs.models()
    return await exchange.reply(lambda: responses.info(models, _VERSION))
