"""Anthropic's endpoints."""

from aiohttp import web

from warmlane_common.dialects.anthropic.message import Message
from warmlane_common.dialects.anthropic.request import CountRequest, MessagesRequest
from warmlane_gateway.exchange import Exchange


async def create_message(exchange: Exchange) -> web.StreamResponse:
    asked, message = await exchange.read(MessagesRequest, Message)
    return await exchange.answer(message, asked.stream)


async def count_tokens(exchange: Exchange) -> web.StreamResponse:
    _, request = await exchange.read(CountRequest, CountRequest.tokenize_request)
    tokenized = await exchange.rpcs.tokenize(request)
    return await exchange.reply(lambda: {"input_tokens": len(tokenized.token_ids)})
