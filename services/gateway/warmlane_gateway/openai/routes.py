"""OpenAI's endpoints."""

import time
from http import HTTPStatus

from aiohttp import web

from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason, quote
from warmlane_gateway.errors import HttpError, Json
from warmlane_gateway.exchange import Exchange
from warmlane_gateway.openai.chat import ChatChoices
from warmlane_gateway.openai.chat_request import ChatRequest
from warmlane_gateway.openai.choices import Choices
from warmlane_gateway.openai.completion import CompletionChoices, CompletionRequest
from warmlane_gateway.openai.embeddings import EmbeddingRequest


async def chat(exchange: Exchange) -> web.StreamResponse:
    asked = await exchange.read(ChatRequest)
    return await _answer(exchange, ChatChoices(asked, int(time.time())), asked.stream)


async def complete(exchange: Exchange) -> web.StreamResponse:
    asked = await exchange.read(CompletionRequest)
    return await _answer(exchange, CompletionChoices(asked, int(time.time())), asked.stream)


async def embed(exchange: Exchange) -> web.StreamResponse:
    asked = await exchange.read(EmbeddingRequest)
    return exchange.reply(asked.response(await exchange.rpcs.embed(asked.request())))


async def list_models(exchange: Exchange) -> web.StreamResponse:
    models = await exchange.rpcs.models()
    return exchange.reply({"object": "list", "data": [_describe(model) for model in models]})


async def describe_model(exchange: Exchange) -> web.StreamResponse:
    name = exchange.request.match_info["name"]
    for model in await exchange.rpcs.models():
        if model.name == name:
            return exchange.reply(_describe(model))
    message = f"there is no model {quote(name)}. GET /v1/models names them."
    raise HttpError(HTTPStatus.NOT_FOUND, Reason.MODEL_NOT_FOUND, message, "model")


async def _answer(exchange: Exchange, choices: Choices, streamed: bool) -> web.StreamResponse:
    if streamed:
        return await exchange.stream(choices.requests, choices.events, b"data: [DONE]\n\n")
    answers = await exchange.rpcs.generate(choices.requests)
    return exchange.reply(choices.whole(answers, exchange.request_id))


def _describe(model: api.Model) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "warmlane",
        "max_input_length": model.max_input_length,
        "max_total_tokens": model.max_total_tokens,
        "embedding_dimensions": model.embedding_dimensions,
    }
