"""The endpoints that belong to no one vendor's API."""

from aiohttp import web

from warmlane_common.dialects.detokenize import DetokenizeRequest
from warmlane_common.dialects.feedback import FeedbackRequest
from warmlane_common.dialects.rerank import RerankRequest
from warmlane_gateway.exchange import Exchange


async def rerank(exchange: Exchange) -> web.StreamResponse:
    asked, request = await exchange.read(RerankRequest, RerankRequest.request)
    ranked = await exchange.rpcs.rerank(request)
    return await exchange.reply(lambda: asked.response(ranked))


async def detokenize(exchange: Exchange) -> web.StreamResponse:
    asked, request = await exchange.read(DetokenizeRequest, DetokenizeRequest.request)
    detokenized = await exchange.rpcs.detokenize(request)
    return await exchange.reply(lambda: asked.response(detokenized))


async def feedback(exchange: Exchange) -> web.StreamResponse:
    _, request = await exchange.read(FeedbackRequest, FeedbackRequest.request)
    await exchange.rpcs.feedback(request)
    return await exchange.reply(dict)
