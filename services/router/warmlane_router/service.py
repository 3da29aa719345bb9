"""The public gRPC service."""

import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from warmlane.internal.v1.engine_pb2 import Load
from warmlane.v1 import inference_pb2 as api
from warmlane.v1.inference_pb2_grpc import InferenceServiceServicer
from warmlane_common import tracing
from warmlane_common.errors import Reason, RequestError
from warmlane_router.accounts import Account, Ticket
from warmlane_router.calls import Call, Calls, Context, bearer_key
from warmlane_router.dispatch import Dispatcher
from warmlane_router.forecast import Estimate, estimate
from warmlane_router.generation import EngineLost, Generation
from warmlane_router.live_config import LiveConfig
from warmlane_router.policy import Tenant
from warmlane_router.pool import Pool
from warmlane_router.quotas import Quotas
from warmlane_router.validation import validate_generate, validate_input

Deliver = Callable[[api.GenerateStreamResponse], Awaitable[None]]

_CONVENTIONAL_SAMPLING = {"temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty"}


class InferenceService(InferenceServiceServicer):
    def __init__(
        self, live: LiveConfig, calls: Calls, pool: Pool, dispatcher: Dispatcher, quotas: Quotas
    ) -> None:
        self._live = live
        self._calls = calls
        self._pool = pool
        self._dispatcher = dispatcher
        self._quotas = quotas

    async def Generate(
        self, request: api.GenerateRequest, context: Context
    ) -> api.GenerateResponse:
        whole = api.GenerateStreamResponse()

        async def collect(chunk: api.GenerateStreamResponse) -> None:
            whole.MergeFrom(chunk)

        async with self._calls.open("Generate", context) as call:
            tenant = self._authenticate(call, context)
            await self._generate(call, tenant, request, collect, streamed=False)
        return api.GenerateResponse(
            text="".join(token.text for token in whole.tokens),
            tokens=whole.tokens,
            finish=whole.finish,
            request_id=whole.request_id,
            model=whole.model,
            tool_calls=whole.tool_calls,
        )

    async def GenerateStream(self, request: api.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with self._calls.open("GenerateStream", context) as call:
            tenant = self._authenticate(call, context)
            await self._generate(call, tenant, request, context.write, streamed=True)

    async def Tokenize(
        self, request: api.TokenizeRequest, context: Context
    ) -> api.TokenizeResponse:
        async with self._calls.open("Tokenize", context) as call:
            tenant = self._authenticate(call, context)
            model = self._prepare(call, tenant, request)
            async with self._admit(call, tenant, model, Estimate(), engines=[]):
                link = min(await self._pool.require(model), key=lambda link: link.sequences)
                engine = {"warmlane.engine": link.address}
                with tracing.scope(tracing.child(call.span, "tokenize", engine)):
                    return await link.tokenize(request)

    async def ListModels(
        self, request: api.ListModelsRequest, context: Context
    ) -> api.ListModelsResponse:
        async with self._calls.open("ListModels", context) as call:
            tenant = self._authenticate(call, context)
            describe, served = self._live.policy.describe, self._pool.models
            return api.ListModelsResponse(
                models=[describe(tenant, name, served) for name in sorted(tenant.names)]
            )

    async def _generate(
        self,
        call: Call,
        tenant: Tenant,
        request: api.GenerateRequest,
        deliver: Deliver,
        streamed: bool,
    ) -> None:
        call.operation = "chat" if request.messages else "text_completion"
        model = self._prepare(call, tenant, request)
        validate_generate(request)
        tenant.check_answer_length(request)
        call.span.set_attributes(_describe(request, streamed))
        if not request.sampling.HasField("seed"):
            request.sampling.seed = secrets.randbits(48)  # Small enough to survive JavaScript.
        standbys = self._live.policy.standbys(tenant, request.model)
        loads = [link.load for link in self._pool.serving(model)]
        cost = self._estimate(tenant, model, request)
        async with self._admit(call, tenant, model, cost, loads, request.batch_priority) as ticket:
            generation, chunk = Generation(call, ticket, request, standbys), None
            delivery_seconds = 0.0
            try:
                async with self._dispatcher.running(generation):
                    while chunk is None or not chunk.HasField("finish"):
                        chunk = await generation.read()
                        delivery_seconds -= time.monotonic()
                        try:
                            await deliver(chunk)
                        finally:
                            delivery_seconds += time.monotonic()
            except EngineLost:
                if streamed and chunk is not None:
                    message = "the answer broke off, and no engine could resume it."
                    raise RequestError(Reason.ENGINE_LOST, message) from None
                raise RequestError(Reason.NO_ENGINE, "the engine went away. Retry.") from None
            finally:
                call.log_fields |= generation.log_fields()
                call.span.set_attributes(generation.span_attributes())
                call.span.set_attribute("warmlane.seconds.delivering", round(delivery_seconds, 4))

    def _authenticate(self, call: Call, context: Context) -> Tenant:
        tenant = self._live.policy.authenticate(bearer_key(context))
        call.log_fields["tenant"] = tenant.name
        call.account = self._live.admission.accounts[tenant.name]
        return tenant

    def _prepare(
        self, call: Call, tenant: Tenant, request: api.GenerateRequest | api.TokenizeRequest
    ) -> str:
        """Checks and completes the input, and returns the model that will read it."""
        policy = self._live.policy
        validate_input(request, policy.config.request_memory_limit)
        tenant.add_system_prompt(request)
        model = policy.resolve(tenant, request.model, request.routing_key or call.request_id)
        call.log_fields["model"] = call.model = model
        call.span.set_attribute("gen_ai.request.model", request.model or tenant.default_name)
        return model

    @contextlib.asynccontextmanager
    async def _admit(
        self,
        call: Call,
        tenant: Tenant,
        model: str,
        cost: Estimate,
        engines: Sequence[Load],
        batch_priority: bool = False,
    ) -> AsyncIterator[Ticket]:
        async with contextlib.AsyncExitStack() as held:
            admission = self._live.admission
            standing = _standing(admission.accounts[tenant.name], batch_priority)
            with tracing.scope(tracing.child(call.span, "admission", standing)):
                local = admission.admit(tenant.name, model, cost, engines, batch_priority)
                ticket = held.enter_context(local)
                await held.enter_async_context(self._quotas.hold(ticket, call.request_id))
            yield ticket

    def _estimate(self, tenant: Tenant, model: str, request: api.GenerateRequest) -> Estimate:
        described = self._pool.models.get(model, api.Model())
        limits = Estimate(
            prompt_tokens=tenant.settings.max_input_length or described.max_input_length,
            answer_tokens=tenant.settings.max_new_tokens or described.max_total_tokens,
        )
        usual_tokens = self._live.admission.accounts[tenant.name].usual_answer_tokens
        return estimate(request, usual_tokens, limits)


def _describe(request: api.GenerateRequest, streamed: bool) -> tracing.Attributes:
    attributes: dict[str, float] = {"gen_ai.request.stream": streamed}
    if request.HasField("max_new_tokens"):
        attributes["gen_ai.request.max_tokens"] = request.max_new_tokens
    for field, value in request.sampling.ListFields():
        if field.name in _CONVENTIONAL_SAMPLING:
            attributes[f"gen_ai.request.{field.name}"] = value
    return attributes


def _standing(account: Account, batch_priority: bool) -> tracing.Attributes:
    """A tenant's budget, and what a newcomer finds ahead of it."""
    settings = account.settings
    return {
        "warmlane.priority": "batch" if batch_priority else settings.priority,
        "warmlane.threads": settings.threads,
        "warmlane.streams": account.streams,
        "warmlane.queued_streams": account.queued_streams,
        **({"warmlane.max_threads": settings.max_threads} if settings.max_threads else {}),
    }
