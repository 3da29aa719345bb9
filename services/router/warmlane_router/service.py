"""The public gRPC service."""

import secrets
from collections.abc import Awaitable, Callable

from warmlane.v1 import inference_pb2 as api
from warmlane.v1.inference_pb2_grpc import InferenceServiceServicer
from warmlane_common.config import Config
from warmlane_common.errors import Reason, RequestError, quote
from warmlane_router.calls import Call, Calls, Context
from warmlane_router.generation import EngineLost, Generation
from warmlane_router.pool import Pool
from warmlane_router.validation import validate_generate, validate_input

Deliver = Callable[[api.GenerateStreamResponse], Awaitable[None]]


class InferenceService(InferenceServiceServicer):
    def __init__(self, config: Config, calls: Calls, pool: Pool) -> None:
        self._config = config
        self._calls = calls
        self._pool = pool

    async def Generate(
        self, request: api.GenerateRequest, context: Context
    ) -> api.GenerateResponse:
        whole = api.GenerateStreamResponse()

        async def collect(chunk: api.GenerateStreamResponse) -> None:
            whole.MergeFrom(chunk)

        async with self._calls.open("Generate", context) as call:
            await self._generate(call, request, collect, streamed=False)
        return api.GenerateResponse(
            text="".join(token.text for token in whole.tokens),
            tokens=whole.tokens,
            finish=whole.finish,
            request_id=whole.request_id,
            model=whole.model,
        )

    async def GenerateStream(self, request: api.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with self._calls.open("GenerateStream", context) as call:
            await self._generate(call, request, context.write, streamed=True)

    async def Tokenize(
        self, request: api.TokenizeRequest, context: Context
    ) -> api.TokenizeResponse:
        async with self._calls.open("Tokenize", context) as call:
            validate_input(request)
            link = self._pool.choose(self._resolve_model(call, request.model))
            return api.TokenizeResponse(token_ids=await link.tokenize(request))

    async def ListModels(
        self, request: api.ListModelsRequest, context: Context
    ) -> api.ListModelsResponse:
        async with self._calls.open("ListModels", context):
            served = self._pool.models()
            return api.ListModelsResponse(
                models=[
                    served.get(name, api.Model(name=name)) for name in sorted(self._config.models)
                ]
            )

    async def _generate(
        self, call: Call, request: api.GenerateRequest, deliver: Deliver, streamed: bool
    ) -> None:
        validate_generate(request)
        if not request.sampling.HasField("seed"):
            request.sampling.seed = secrets.randbits(48)  # Small enough to survive JavaScript.
        generation = Generation(call, self._resolve_model(call, request.model), request)
        chunk = None
        try:
            async with self._pool.choose(generation.model).generating(generation):
                while chunk is None or not chunk.HasField("finish"):
                    await deliver(chunk := await generation.read())
        except EngineLost:
            if streamed and chunk is not None:
                raise RequestError(Reason.ENGINE_LOST, "the engine went away mid-answer.") from None
            raise RequestError(Reason.NO_ENGINE, "the engine went away. Retry.") from None
        finally:
            call.log_fields |= generation.log_fields()

    def _resolve_model(self, call: Call, name: str) -> str:
        models = self._config.models
        name = name or ("default" if "default" in models else next(iter(models)))
        if name not in models:
            raise RequestError(
                Reason.MODEL_NOT_FOUND, f"there is no model {quote(name)}. ListModels names them."
            )
        call.log_fields["model"] = name
        return name
