"""The public gRPC service."""

import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from warmlane.v1 import inference_pb2 as api
from warmlane.v1.inference_pb2_grpc import InferenceServiceServicer
from warmlane_common.errors import Reason, RequestError
from warmlane_common.telemetry import tracing
from warmlane_router.admission.estimates import estimate, estimate_inputs
from warmlane_router.admission.shared_limits import SharedLimits
from warmlane_router.api.gate import Gate
from warmlane_router.api.rpc_scope import Context, RpcScopes
from warmlane_router.api.validation import validate_embed, validate_generate, validate_input
from warmlane_router.engines.dispatch import Dispatcher
from warmlane_router.engines.pool import Pool
from warmlane_router.jobs.embedding import Embedding
from warmlane_router.jobs.generation import Generation, request_attributes
from warmlane_router.jobs.job import EngineLost, Job
from warmlane_router.jobs.rpc import Rpc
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
        self._gate = Gate(live, pool, shared_limits)

    async def Generate(
        self, request: api.GenerateRequest, context: Context
    ) -> api.GenerateResponse:
        whole = api.GenerateStreamResponse()

        async def collect(chunk: api.GenerateStreamResponse) -> None:
            whole.MergeFrom(chunk)

        async with self._scopes.open("Generate", context) as rpc:
            tenant = self._gate.authenticate(rpc, context)
            await self._generate(rpc, tenant, request, collect, streamed=False)
        return api.GenerateResponse(
            text="".join(token.text for token in whole.tokens),
            tokens=whole.tokens,
            finish=whole.finish,
            request_id=whole.request_id,
            model=whole.model,
            tool_calls=whole.tool_calls,
        )

    async def GenerateStream(self, request: api.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with self._scopes.open("GenerateStream", context) as rpc:
            tenant = self._gate.authenticate(rpc, context)
            await self._generate(rpc, tenant, request, context.write, streamed=True)

    async def Tokenize(
        self, request: api.TokenizeRequest, context: Context
    ) -> api.TokenizeResponse:
        async with self._scopes.open("Tokenize", context) as rpc:
            tenant = self._gate.authenticate(rpc, context)
            self._prepare(rpc, tenant, request)
            async with self._gate.admit(rpc, tenant, cost=None):
                link = min(await self._pool.require(rpc.model), key=lambda link: link.sequences)
                engine = {"warmlane.engine": link.address}
                with tracing.scope(tracing.child(rpc.span, "tokenize", engine)):
                    return await link.tokenize(request)

    async def Embed(self, request: api.EmbedRequest, context: Context) -> api.EmbedResponse:
        async with self._scopes.open("Embed", context) as rpc:
            tenant = self._gate.authenticate(rpc, context)
            rpc.operation = "embeddings"
            validate_embed(request, self._live.policy.config.request_memory_limit)
            self._gate.route(rpc, tenant, request)
            cost = estimate_inputs(request, self._gate.limits(tenant, rpc.model))
            async with (
                self._gate.admit(rpc, tenant, cost, request.batch_priority) as ticket,
                self._running(embedding := Embedding(rpc, ticket, request)),
            ):
                return await embedding.response()

    async def ListModels(
        self, request: api.ListModelsRequest, context: Context
    ) -> api.ListModelsResponse:
        async with self._scopes.open("ListModels", context) as rpc:
            tenant = self._gate.authenticate(rpc, context)
            policy, pool = self._live.policy, self._pool
            models = [policy.describe(tenant, name, pool.models) for name in sorted(tenant.names)]
            for model in models:
                embeds = model.embedding_dimensions > 0
                model.is_default = model.name == policy.default_for(tenant, embeds, pool.embeds)
            return api.ListModelsResponse(models=models)

    async def _generate(
        self,
        rpc: Rpc,
        tenant: Tenant,
        request: api.GenerateRequest,
        deliver: Deliver,
        streamed: bool,
    ) -> None:
        rpc.operation = "chat" if request.messages else "text_completion"
        standbys = self._live.policy.standbys(tenant, self._prepare(rpc, tenant, request))
        validate_generate(request)
        tenant.check_answer_length(request)
        rpc.span.set_attributes(request_attributes(request, streamed))
        if not request.sampling.HasField("seed"):
            request.sampling.seed = secrets.randbits(48)  # Small enough to survive JavaScript.
        usual_tokens = self._live.admission.accounts[tenant.name].usual_answer_tokens
        cost = estimate(request, usual_tokens, self._gate.limits(tenant, rpc.model))
        async with self._gate.admit(rpc, tenant, cost, request.batch_priority) as ticket:
            generation, chunk = Generation(rpc, ticket, request, standbys), None
            delivery_seconds = 0.0
            try:
                async with self._running(generation):
                    while chunk is None or not chunk.HasField("finish"):
                        chunk = await generation.read()
                        delivery_seconds -= time.monotonic()
                        try:
                            await deliver(chunk)
                        finally:
                            delivery_seconds += time.monotonic()
            except RequestError as error:
                if error.reason is Reason.NO_ENGINE and streamed and chunk is not None:
                    message = "the answer broke off, and no engine could resume it."
                    raise RequestError(Reason.ENGINE_LOST, message) from None
                raise
            finally:
                rpc.span.set_attribute("warmlane.seconds.delivering", round(delivery_seconds, 4))

    def _prepare(
        self, rpc: Rpc, tenant: Tenant, request: api.GenerateRequest | api.TokenizeRequest
    ) -> str:
        """Checks, completes and routes the input. Returns the name that led to its model."""
        validate_input(request, self._live.policy.config.request_memory_limit)
        tenant.add_system_prompt(request)
        return self._gate.route(rpc, tenant, request)

    @contextlib.asynccontextmanager
    async def _running(self, job: Job) -> AsyncIterator[None]:
        try:
            async with self._dispatcher.running(job):
                yield
        except EngineLost:
            raise RequestError(Reason.NO_ENGINE, "the engine went away. Retry.") from None
        finally:
            job.rpc.log_fields |= job.log_fields()
            job.rpc.span.set_attributes(job.span_attributes())
