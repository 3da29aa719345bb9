"""The public inference service.

Every request that needs an engine takes one way through it: authenticate, bound, admit, validate,
dispatch, stream, settle. `Entrance.admitted` is the first four steps, and leaving its scope is the
last. Responses are written within that scope, so a request holds its memory until they are read.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Callable

from warmlane.v1 import inference_pb2 as api
from warmlane_router.admission.accounts import Ticket
from warmlane_router.api.entrance import Entrance, Kind
from warmlane_router.api.reading import Context
from warmlane_router.api.usage import UsageService
from warmlane_router.engines.dispatch import Dispatcher
from warmlane_router.engines.pool import Pool
from warmlane_router.jobs.embedding import Embedding
from warmlane_router.jobs.generation import Generation
from warmlane_router.jobs.job import EngineLost, Job
from warmlane_router.jobs.reranking import Reranking
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.jobs.tokenization import Tokenization
from warmlane_router.live_config import LiveConfig


class InferenceService:
    def __init__(
        self,
        live: LiveConfig,
        entrance: Entrance,
        pool: Pool,
        dispatcher: Dispatcher,
        usage: UsageService,
    ) -> None:
        self._live = live
        self._entrance = entrance
        self._pool = pool
        self._dispatcher = dispatcher
        self._usage = usage

    async def Generate(self, rpc: Rpc, context: Context) -> None:
        # A GenerateResponse has the fields of a chunk, so on the wire it is all chunks in a row.
        whole, texts, thoughts = bytearray(), [], []
        async with self._entrance.admitted(api.GenerateRequest, rpc, context) as (request, ticket):
            async with self._dispatched(generation := Generation(rpc, ticket, request)):
                async for chunk in generation.chunks():
                    texts.append(chunk.text)
                    thoughts.append(chunk.reasoning)
                    chunk.text = chunk.reasoning = ""
                    if chunk.HasField("finish"):
                        chunk.text, chunk.reasoning = "".join(texts), "".join(thoughts)
                    whole += chunk.SerializeToString()
            await context.write(bytes(whole))

    async def GenerateStream(self, rpc: Rpc, context: Context) -> None:
        async with (
            self._entrance.admitted(api.GenerateRequest, rpc, context) as (request, ticket),
            self._dispatched(generation := Generation(rpc, ticket, request, streamed=True)),
        ):
            async for chunk in generation.chunks():
                started = time.monotonic()
                try:
                    await context.write(chunk.SerializeToString())
                finally:
                    generation.delivery_seconds += time.monotonic() - started

    async def Embed(self, rpc: Rpc, context: Context) -> None:
        async with self._entrance.admitted(api.EmbedRequest, rpc, context) as (request, ticket):
            dimensions = self._pool.models.get(rpc.model, api.Model()).embedding_dimensions
            async with self._dispatched(embedding := Embedding(rpc, ticket, request, dimensions)):
                await context.write(await embedding.response())

    async def Rerank(self, rpc: Rpc, context: Context) -> None:
        await self._respond(api.RerankRequest, Reranking, rpc, context)

    async def Tokenize(self, rpc: Rpc, context: Context) -> None:
        await self._respond(api.TokenizeRequest, Tokenization, rpc, context)

    async def Detokenize(self, rpc: Rpc, context: Context) -> None:
        await self._respond(api.DetokenizeRequest, Tokenization, rpc, context)

    async def ListModels(self, rpc: Rpc, context: Context) -> None:
        async with self._entrance.unmetered(api.ListModelsRequest, rpc, context) as (_, tenant):
            models = self._live.policy.list_models(tenant, self._pool.models, self._pool.tasks)
            await context.write(api.ListModelsResponse(models=models).SerializeToString())

    async def Feedback(self, rpc: Rpc, context: Context) -> None:
        async with self._entrance.unmetered(api.FeedbackRequest, rpc, context) as (request, tenant):
            await self._usage.score(request, tenant)
            await context.write(api.FeedbackResponse().SerializeToString())

    async def _respond(
        self,
        kind: type[Kind],
        new_job: Callable[[Rpc, Ticket, Kind], Reranking | Tokenization],
        rpc: Rpc,
        context: Context,
    ) -> None:
        async with (
            self._entrance.admitted(kind, rpc, context) as (request, ticket),
            self._dispatched(job := new_job(rpc, ticket, request)),
        ):
            await context.write(await job.response())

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
