"""The routes. However a request ends, it gets exactly one status and one span."""

import asyncio
import functools
from http import HTTPStatus
from typing import cast

import grpc
import structlog
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler as WebHandler
from opentelemetry.trace import Span, SpanKind

from warmlane.client import WarmlaneError
from warmlane_common.config import keys
from warmlane_common.dialects import errors
from warmlane_common.dialects.errors import HttpError
from warmlane_common.errors import Reason, drop_frames, internal_error, quote
from warmlane_common.requests import caller_request_id
from warmlane_common.telemetry import tracing
from warmlane_gateway import cors
from warmlane_gateway.access import Access
from warmlane_gateway.allowances import Allowances
from warmlane_gateway.connections import Connection
from warmlane_gateway.exchange import Exchange, Handler
from warmlane_gateway.router import Router, Rpcs
from warmlane_gateway.routes import anthropic, openai, others, tgi

log = structlog.get_logger()

_ROUTES: dict[str, tuple[str, Handler]] = {
    "/": ("POST", functools.partial(tgi.generate, hosted=True)),
    "/generate": ("POST", tgi.generate),
    "/generate_stream": ("POST", functools.partial(tgi.generate, streamed=True)),
    "/tokenize": ("POST", tgi.tokenize),
    "/detokenize": ("POST", others.detokenize),
    "/rerank": ("POST", others.rerank),
    "/v1/rerank": ("POST", others.rerank),
    "/v2/rerank": ("POST", others.rerank),
    "/embed": ("POST", tgi.embed),
    "/info": ("GET", tgi.info),
    "/v1/chat/completions": ("POST", openai.chat),
    "/v1/completions": ("POST", openai.complete),
    "/v1/responses": ("POST", openai.respond),
    "/v1/responses/input_tokens": ("POST", openai.count_tokens),
    "/v1/messages": ("POST", anthropic.create_message),
    "/v1/messages/count_tokens": ("POST", anthropic.count_tokens),
    "/v1/embeddings": ("POST", openai.embed),
    "/v1/feedback": ("POST", others.feedback),
    "/v1/models": ("GET", openai.list_models),
    "/v1/models/{name:.+}": ("GET", openai.describe_model),  # A name may have slashes.
}
_LONGEST_METADATA = 1024  # gRPC drops RPCs at random once their metadata passes 8 KB.


def create_app(router: Router, access: Access) -> web.Application:
    gateway = _Gateway(router, access)
    app = web.Application(middlewares=[_tell_connection])
    cors.allow_origins(app, access)
    app.router.add_route(hdrs.METH_ANY, "/health", gateway.health)
    for path, (method, handler) in _ROUTES.items():
        app.router.add_route(hdrs.METH_ANY, path, functools.partial(gateway.serve, method, handler))
    app.router.add_route(hdrs.METH_ANY, "/{path:.*}", functools.partial(gateway.serve, "", _absent))
    return app


@web.middleware
async def _tell_connection(request: web.Request, handler: WebHandler) -> web.StreamResponse:
    (connection := cast(Connection, request.protocol)).begin(request)
    try:
        return await handler(request)
    finally:
        connection.end()


class _Gateway:
    def __init__(self, router: Router, access: Access) -> None:
        self._router = router
        self._access = access
        self._allowances = Allowances()

    async def health(self, _: web.Request) -> web.Response:
        if await self._router.is_serving():
            return web.json_response({"status": "ok"})
        body = {"error": "unhealthy", "error_type": "healthcheck"}
        return web.json_response(body, status=HTTPStatus.SERVICE_UNAVAILABLE)

    async def serve(
        self, method: str, handler: Handler, request: web.Request
    ) -> web.StreamResponse:
        key = _key_digest(request)
        with tracing.scope(_start_span(request)) as span, self._allowances.open(key) as allowance:
            rpcs = Rpcs(self._router, _metadata(request, span), allowance)
            exchange = Exchange(request, rpcs, allowance)
            try:
                response = await self._answer(method, handler, exchange)
            except asyncio.CancelledError as cancel:
                drop_frames(cancel)
                raise
            except ConnectionError as error:  # The caller has gone, so nobody reads this response.
                drop_frames(error)
                span.set_attribute("error.type", tracing.CANCELLED)
                return web.Response(status=HTTPStatus.BAD_REQUEST)
            except Exception as error:
                response = await self._fail(exchange, span, error, method)
                drop_frames(error)
            finally:
                span.set_attribute("warmlane.request_id", exchange.request_id)
            span.set_attribute("http.response.status_code", response.status)
            return response

    async def _answer(
        self, method: str, handler: Handler, exchange: Exchange
    ) -> web.StreamResponse:
        objection = self._access.objection(exchange.request.headers)
        if objection and not await self._router.demands_keys():
            raise HttpError(HTTPStatus.FORBIDDEN, "ANONYMOUS_REFUSED", objection)
        if method and method != exchange.request.method:
            message = f"this path takes only {method}."
            raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, "WRONG_METHOD", message)
        connection = cast(Connection, exchange.request.protocol)
        if method == "POST":  # The key comes before the body. A GET's own RPC checks it.
            await self._router.check_key(_key_digest(exchange.request), exchange.rpcs.metadata)
            connection.trust()
        response = await handler(exchange)
        connection.trust()
        return response

    async def _fail(
        self, exchange: Exchange, span: Span, cause: Exception, method: str
    ) -> web.StreamResponse:
        fields = {"route": _route(exchange.request)}
        if isinstance(cause, HttpError):
            error = cause
        elif isinstance(cause, grpc.RpcError):
            failure = WarmlaneError.from_rpc_error(cause)
            error = errors.from_router(failure, exchange.rpcs.most_at_once, exchange.asked.name_of)
            if not failure.reason:
                fields["cause"] = str(self._router.address.explain(failure))
        else:
            log.exception("request failed", request_id=exchange.request_id)
            bug = internal_error()
            error = HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, bug.reason, str(bug))
        if error.reason == Reason.INVALID_KEY or not error.request_id:  # It may have been revoked.
            self._router.forget_key(_key_digest(exchange.request))
        status, body = _written(error, exchange)
        if error.request_id:
            exchange.rpcs.request_id = error.request_id
        else:
            fields |= {"reason": error.reason, "request_id": exchange.request_id}
            if own_id := caller_request_id(exchange.request.headers):
                fields["caller_request_id"] = own_id
            log.info("request refused", status=int(status), **fields)
        tracing.fail(span, str(error.reason), our_fault=status >= 500)
        allow = {"Allow": method} if status == HTTPStatus.METHOD_NOT_ALLOWED else {}
        return await exchange.fail(status, body, error.headers | allow)


def _written(error: HttpError, exchange: Exchange) -> tuple[int, errors.Json]:
    if exchange.is_anthropic:
        return errors.as_anthropic(error)
    is_openai = exchange.request.path.startswith(("/v1/", "/v2/"))
    return errors.as_openai(error) if is_openai else errors.as_tgi(error)


async def _absent(exchange: Exchange) -> web.StreamResponse:
    paths = ", ".join(path for path in _ROUTES if "{" not in path)
    message = f"there is no path {quote(exchange.request.path)}. There are: {paths}, /health."
    raise HttpError(HTTPStatus.NOT_FOUND, "PATH_NOT_FOUND", message)


def _route(request: web.Request) -> str:
    """The route's pattern, for logs and spans. The path itself is the caller's text."""
    resource = request.match_info.route.resource
    return resource.canonical if resource else ""


def _start_span(request: web.Request) -> Span:
    method = request.method if request.method in hdrs.METH_ALL else "_OTHER"
    sent = {name: request.headers.get(name, "") for name in ("traceparent", "tracestate")}
    route = _route(request)
    attributes = {"http.request.method": method, "http.route": route, "url.scheme": request.scheme}
    parent = tracing.extract(sent)
    return tracing.tracer.start_span(f"{method} {route}", parent, SpanKind.SERVER, attributes)


def _metadata(request: web.Request, span: Span) -> list[tuple[str, str]]:
    metadata = [pair for pair in tracing.carrier(span).items() if _is_sendable(pair[1])]
    if own_id := caller_request_id(request.headers):
        metadata.append(("x-request-id", own_id))
    if key := _authorization(request):
        # A header that gRPC cannot carry is no valid key, so send another invalid one instead.
        metadata.append(("authorization", key if _is_sendable(key) else "Bearer not a key"))
    return metadata


def _authorization(request: web.Request) -> str:
    """Anthropic's clients send their key in a header of its own."""
    if authorization := request.headers.get("Authorization"):
        return authorization
    return f"Bearer {key}" if (key := request.headers.get("x-api-key")) else ""


def _key_digest(request: web.Request) -> str:
    """The same for every spelling of a key's header that the router takes."""
    scheme, _, key = _authorization(request).strip().partition(" ")
    return keys.digest(f"{scheme.lower()} {key.strip()}")


def _is_sendable(value: str) -> bool:
    return len(value) <= _LONGEST_METADATA and value.isascii() and value.isprintable()
