"""The endpoints that several other servers have in common."""

from aiohttp import web

from warmlane_common.dialects.detokenize import DetokenizeRequest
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
