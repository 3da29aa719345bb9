"""Lets the web pages of listed origins read our responses."""

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from warmlane_gateway.access import Access

_READABLE = "x-request-id, request-id, retry-after, x-should-retry"
_PREFLIGHT_SECONDS = "600"


def allow_origins(app: web.Application, access: Access) -> None:
    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        """A browser sends no key with it."""
        is_listed = request.headers.get("Origin") in access.origins
        if not (is_listed and request.method == hdrs.METH_OPTIONS):
            return await handler(request)
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": "*, Authorization",  # "*" does not cover that one.
            "Access-Control-Max-Age": _PREFLIGHT_SECONDS,
        }
        return web.Response(status=204, headers=headers)

    async def mark(request: web.Request, response: web.StreamResponse) -> None:
        if access.origins:
            response.headers["Vary"] = "Origin"
        if (origin := request.headers.get("Origin", "")) in access.origins:
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = _READABLE

    app.middlewares.append(answer_preflight)
    app.on_response_prepare.append(mark)
