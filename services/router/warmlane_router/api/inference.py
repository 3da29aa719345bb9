"""The public inference service.

Every request that needs an engine takes one way through it: authenticate, bound, admit, validate,
dispatch, stream, settle. `_admitted` is the first four steps, and leaving its scope is the last.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from warmlane.v1 import inference_pb2 as api
from warmlane.v1.inference_pb2_grpc import InferenceServiceServicer
from warmlane_common.errors import Reason, RequestError
from warmlane_common.requests import Request, add_system_prompt, check_request_size
from warmlane_common.telemetry import tracing
from warmlane_router.admission.accounts import Ticket
from warmlane_router.admission.estimates import Estimate, estimate
from warmlane_router.admission.shared_limits import SharedLimits
from warmlane_router.api.rpc_scope import Context, RpcScopes, bearer_key
from warmlane_router.api.validation import validate
from warmlane_router.engines.dispatch import Dispatcher
from warmlane_router.engines.pool import Pool
from warmlane_router.jobs.embedding import Embedding
from warmlane_router.jobs.generation import Generation
from warmlane_router.jobs.job import EngineLost, Job
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.jobs.spans import admission_attributes, operation_name
from warmlane_router.live_config import LiveConfig
from warmlane_router.policy.tenants import Tenant

Deliver = Callable[[api.GenerateStreamResponse], Awaitable[None]]


class InferenceService(InferenceServiceServicer):
    def __init__(
        self,
        live: LiveConfig,
        scopes: RpcScopes,
        pool: Pool,
        dispatcher: Dispatcher,
        shared_limits: SharedLimits,
    ) -> None:
        self._live = live
        self._scopes = scopes
        self._pool = pool
        self._dispatcher = dispatcher
        self._shared_limits = shared_limits

    async def Generate(
        self, request: api.GenerateRequest, context: Context
    ) -> api.GenerateResponse:
        whole = api.GenerateStreamResponse()

        async def collect(chunk: api.GenerateStreamResponse) -> None:
            whole.MergeFrom(chunk)

        async with self._admitted("Generate", request, context) as (rpc, ticket):
            await self._stream(Generation(rpc, ticket, request), collect)
        return api.GenerateResponse(
            text="".join(token.text for token in whole.tokens),
            tokens=whole.tokens,
            finish=whole.finish,
            request_id=whole.request_id,
            model=whole.model,
            tool_calls=whole.tool_calls,
        )

    async def GenerateStream(self, request: api.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with self._admitted("GenerateStream", request, context) as (rpc, ticket):
            await self._stream(Generation(rpc, ticket, request, streamed=True), context.write)

    async def Embed(self, request: api.EmbedRequest, context: Context) -> api.EmbedResponse:
        async with (
            self._admitted("Embed", request, context) as (rpc, ticket),
            self._dispatched(embedding := Embedding(rpc, ticket, request)),
        ):
            return await embedding.response()

    async def Tokenize(
        self, request: api.TokenizeRequest, context: Context
    ) -> api.TokenizeResponse:
        async with self._admitted("Tokenize", request, context) as (rpc, _):
            link = min(await self._pool.require(rpc.model), key=lambda link: link.sequences)
            engine = {"warmlane.engine": link.address}
            with tracing.scope(tracing.child(rpc.span, "tokenize", engine)):
                return await link.tokenize(request)

    async def ListModels(
        self, request: api.ListModelsRequest, context: Context
    ) -> api.ListModelsResponse:
        async with self._scopes.open("ListModels", context) as rpc:
            tenant = self._authenticate(rpc, context)
            models = self._live.policy.list_models(tenant, self._pool.models, self._pool.embeds)
            return api.ListModelsResponse(models=models)

    @contextlib.asynccontextmanager
    async def _admitted(
        self, method: str, request: Request, context: Context
    ) -> AsyncIterator[tuple[Rpc, Ticket]]:
        """The request holds its budgets within the scope, and is settled on leaving it."""
        async with self._scopes.open(method, context) as rpc, contextlib.AsyncExitStack() as held:
            tenant = self._authenticate(rpc, context)
            rpc.operation = operation_name(request)
            check_request_size(request, self._live.policy.config.request_memory_limit)
            self._route(rpc, tenant, request)
            ticket = await self._admit(rpc, tenant, request, held)
            validate(request, tenant)
            if not isinstance(request, api.EmbedRequest):
                add_system_prompt(request, tenant.system_prompt)
            try:
                yield rpc, ticket
            except RequestError as error:
                if error.reason is Reason.NO_ENGINE:  # Our fault, so it costs no request.
                    ticket.refund()
                raise

    def _authenticate(self, rpc: Rpc, context: Context) -> Tenant:
        tenant = self._live.policy.authenticate(bearer_key(context))
        rpc.log_fields["tenant"] = tenant.name
        rpc.account = self._live.admission.accounts[tenant.name]
        return tenant

    def _route(self, rpc: Rpc, tenant: Tenant, request: Request) -> None:
        """Chooses the model, from the name or alias in the request or from the tenant's default."""
        policy, embeds = self._live.policy, isinstance(request, api.EmbedRequest)
        name = request.model or policy.default_for(tenant, embeds, self._pool.embeds)
        rpc.model = policy.resolve(tenant, name, request.routing_key or rpc.request_id)
        rpc.standbys = policy.standbys(tenant, name)
        rpc.log_fields["model"] = rpc.model
        rpc.span.set_attribute("gen_ai.request.model", name)

    async def _admit(
        self, rpc: Rpc, tenant: Tenant, request: Request, held: contextlib.AsyncExitStack
    ) -> Ticket:
        admission = self._live.admission
        if isinstance(request, api.TokenizeRequest):  # It waits for no step.
            lane, cost, loads = admission.lane(tenant.name), Estimate(), []
        else:
            lane = admission.lane(tenant.name, request.batch_priority)
            model = self._pool.models.get(rpc.model, api.Model())
            cost = estimate(request, tenant, model, lane.account.usual_answer_tokens)
            loads = [link.load for link in self._pool.serving(rpc.model)]
        with tracing.scope(tracing.child(rpc.span, "admission", admission_attributes(lane))):
            ticket = held.enter_context(admission.admit(lane, rpc.model, cost, loads))
            await held.enter_async_context(self._shared_limits.hold(ticket, rpc.request_id))
        return ticket

    @contextlib.asynccontextmanager
    async def _dispatched(self, job: Job) -> AsyncIterator[None]:
        try:
            async with self._dispatcher.running(job):
                yield
        except EngineLost:
            raise job.explain_loss() from None
        finally:
            job.rpc.log_fields |= job.log_fields()
            job.rpc.span.set_attributes(job.span_attributes())

    async def _stream(self, generation: Generation, deliver: Deliver) -> None:
        async with self._dispatched(generation):
            chunk = None
            while chunk is None or not chunk.HasField("finish"):
                chunk = await generation.read()
                started = time.monotonic()
                try:
                    await deliver(chunk)
                finally:
                    generation.delivery_seconds += time.monotonic() - started
