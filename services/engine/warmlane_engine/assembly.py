"""Puts an engine's parts together, for a model that generates and for one that does not."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from typing import NamedTuple

from warmlane.internal.v1.warming_pb2_grpc import WarmingServiceServicer
from warmlane.v1 import inference_pb2 as api
from warmlane_common.config.schema import EngineSettings
from warmlane_engine.backend.context import LAYOUT, Context
from warmlane_engine.backend.encoder import Encoder
from warmlane_engine.backend.input_tokenizers import input_tokenizer
from warmlane_engine.backend.model import Model
from warmlane_engine.backend.vocabulary import Vocabulary
from warmlane_engine.cache.checkpoints import new_cache
from warmlane_engine.embedding.pairs import pairs_for
from warmlane_engine.embedding.prepare import EmbeddingPreparer, RerankingPreparer
from warmlane_engine.embedding.runner import EmbeddingRunner
from warmlane_engine.embedding.warming_service import CachelessWarmingService
from warmlane_engine.input.chats import Chats, read_template
from warmlane_engine.input.prepare import Preparer
from warmlane_engine.limits import Limits
from warmlane_engine.loop.billing import Billing
from warmlane_engine.loop.runner import GenerationRunner
from warmlane_engine.loop.step_loop import StepLoop
from warmlane_engine.rpc import link
from warmlane_engine.rpc.detokenize import TokenDecoder
from warmlane_engine.rpc.readiness import Readiness
from warmlane_engine.scheduling.packing import Packer
from warmlane_engine.scheduling.prompt_lookup import PromptLookup
from warmlane_engine.scheduling.scheduler import Scheduler
from warmlane_engine.warming.branch_points import BranchingPreparer
from warmlane_engine.warming.service import WarmingService
from warmlane_engine.warming.snapshots import Snapshots


class Parts(NamedTuple):
    step_loop: StepLoop
    backend: Context | Encoder
    preparer: link.Preparer
    decoder: TokenDecoder
    readiness: Readiness
    warming: WarmingServiceServicer
    billing: Billing


@contextlib.asynccontextmanager
async def generating(
    settings: EngineSettings, model: Model, served: api.Model, limits: Limits, steps: Executor
) -> AsyncIterator[Parts]:
    vocabulary = model.vocabulary()
    with (
        Context(model, limits, settings.threads) as context,
        contextlib.closing(_preparer(settings, vocabulary, served, limits)) as preparer,
    ):
        costs = await asyncio.wrap_future(steps.submit(context.calibrate))
        scheduler = Scheduler(limits, costs, settings.threads, new_cache, PromptLookup())
        step_loop = StepLoop(scheduler, GenerationRunner(scheduler, context))
        readiness = Readiness(warming=settings.warming_timeout is not None)
        layout = f"{served.digest}, {LAYOUT}"
        snapshots = Snapshots(scheduler, context, layout, model.shape())
        with contextlib.closing(Billing(step_loop)) as billing:
            warming = WarmingService(step_loop, preparer, readiness, scheduler, snapshots, billing)
            yield Parts(step_loop, context, preparer, vocabulary, readiness, warming, billing)


@contextlib.asynccontextmanager
async def encoding(
    settings: EngineSettings, model: Model, served: api.Model, limits: Limits, steps: Executor
) -> AsyncIterator[Parts]:
    with Encoder(model, limits, settings.threads) as encoder:
        tokenizer = input_tokenizer(model)
        preparer = (
            RerankingPreparer(tokenizer, served, pairs_for(model, tokenizer))
            if served.reranks
            else EmbeddingPreparer(tokenizer, served, model.normalizes)
        )
        token_cost = await asyncio.wrap_future(steps.submit(encoder.calibrate))
        packer = Packer(limits, token_cost, settings.threads)
        step_loop = StepLoop(packer, EmbeddingRunner(packer, encoder))
        readiness = Readiness(warming=False)  # Calibration was all the warm-up that it needs.
        warming = CachelessWarmingService(served, readiness)
        with contextlib.closing(Billing(step_loop)) as billing:
            yield Parts(step_loop, encoder, preparer, tokenizer, readiness, warming, billing)


BY_TASK = {"generate": generating, "embed": encoding, "rerank": encoding}


def _preparer(
    settings: EngineSettings, vocabulary: Vocabulary, served: api.Model, limits: Limits
) -> Preparer:
    options = json.loads(settings.chat_template_kwargs or "{}")
    chats = Chats(vocabulary, read_template(settings.chat_template), options)
    kind = Preparer if limits.partial_hits else BranchingPreparer
    return kind(chats, vocabulary, served)
