"""OpenAI's endpoints."""

import functools
import time
from http import HTTPStatus

from aiohttp import web

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.anthropic import message as anthropic
from warmlane_common.dialects.errors import HttpError, Json
from warmlane_common.dialects.openai.chat import ChatChoices
from warmlane_common.dialects.openai.chat_request import ChatRequest
from warmlane_common.dialects.openai.choices import Choices
from warmlane_common.dialects.openai.completion import CompletionChoices, CompletionRequest
from warmlane_common.dialects.openai.embeddings import EmbeddingRequest
from warmlane_common.dialects.openai.options import Options
from warmlane_common.dialects.openai.response import Response
from warmlane_common.dialects.openai.response_request import ResponseRequest
from warmlane_common.errors import Reason, quote
from warmlane_gateway.exchange import Exchange


async def chat(exchange: Exchange) -> web.StreamResponse:
    build = functools.partial(ChatChoices, created=int(time.time()))
    return await _answer(exchange, *await exchange.read(ChatRequest, build))


async def complete(exchange: Exchange) -> web.StreamResponse:
    build = functools.partial(CompletionChoices, created=int(time.time()))
    return await _answer(exchange, *await exchange.read(CompletionRequest, build))


async def respond(exchange: Exchange) -> web.StreamResponse:
    build = functools.partial(Response, created=int(time.time()))
    asked, response = await exchange.read(ResponseRequest, build)
    return await exchange.answer(response, asked.stream)


async def count_tokens(exchange: Exchange) -> web.StreamResponse:
    _, request = await exchange.read(ResponseRequest, ResponseRequest.tokenize_request)
    count = len((await exchange.rpcs.tokenize(request)).token_ids)
    return await exchange.reply(lambda: {"object": "response.input_tokens", "input_tokens": count})


async def embed(exchange: Exchange) -> web.StreamResponse:
    asked, request = await exchange.read(EmbeddingRequest, EmbeddingRequest.request)
    embedded = await exchange.rpcs.embed(request)
    return await exchange.reply(lambda: asked.response(embedded))


async def list_models(exchange: Exchange) -> web.StreamResponse:
    models = await exchange.rpcs.models()
    if exchange.is_anthropic:
        return await exchange.reply(lambda: anthropic.listing(models))
    return await exchange.reply(lambda: {"object": "list", "data": map(_describe, models)})


async def describe_model(exchange: Exchange) -> web.StreamResponse:
    name = exchange.request.match_info["name"]
    describe = anthropic.describe if exchange.is_anthropic else _describe
    for model in await exchange.rpcs.models():
        if model.name == name:
            return await exchange.reply(functools.partial(describe, model))
    message = f"there is no model {quote(name)}. GET /v1/models names them."
    raise HttpError(HTTPStatus.NOT_FOUND, Reason.MODEL_NOT_FOUND, message, "model")


async def _answer(exchange: Exchange, asked: Options, choices: Choices) -> web.StreamResponse:
    if asked.stream:
        return await exchange.stream(choices.requests, choices.events, b"data: [DONE]\n\n")
    answers = await exchange.rpcs.generate(choices.requests)
    return await exchange.reply(lambda: choices.whole(answers, exchange.request_id))


def _describe(model: api.Model) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "warmlane",
        "max_input_length": model.max_input_length,
        "max_total_tokens": model.max_total_tokens,
        "embedding_dimensions": model.embedding_dimensions,
        "reranks": model.reranks,
    }
