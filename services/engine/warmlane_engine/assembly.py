"""Puts an engine's parts together, for a model that generates and for one that does not."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from typing import NamedTuple

from warmlane.internal.v1.warming_pb2_grpc import WarmingServiceServicer
from warmlane.v1 import inference_pb2 as api
from warmlane_common.config.schema import EngineSettings
from warmlane_engine.backend.context import Context, layout_of
from warmlane_engine.backend.draft import check_vocabularies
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
from warmlane_engine.limits import Limits, as_loaded
from warmlane_engine.loading import load_costs
from warmlane_engine.loop.billing import Billing
from warmlane_engine.loop.runner import GenerationRunner
from warmlane_engine.loop.step_loop import StepLoop
from warmlane_engine.rpc import link
from warmlane_engine.rpc.adapters import ServedAdapters
from warmlane_engine.rpc.detokenize import TokenDecoder
from warmlane_engine.rpc.readiness import Readiness
from warmlane_engine.scheduling.costs import CostModel
from warmlane_engine.scheduling.draft_cache import DraftCache
from warmlane_engine.scheduling.draft_model import MOST_SEQUENCES, DraftModel
from warmlane_engine.scheduling.packing import Packer
from warmlane_engine.scheduling.prompt_lookup import PromptLookup
from warmlane_engine.scheduling.scheduler import Scheduler
from warmlane_engine.scheduling.speculation import Drafter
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
    adapters: ServedAdapters


class Loaded(NamedTuple):
    model: Model
    draft: Model | None
    served: api.Model
    limits: Limits
    shards: int


@contextlib.asynccontextmanager
async def generating(
    settings: EngineSettings, loaded: Loaded, steps: Executor
) -> AsyncIterator[Parts]:
    model, draft, served, limits, shards = loaded
    conditions = settings.threads, shards, settings.kv_type

    def costs_of(model: Model, context: Context) -> asyncio.Future[CostModel]:
        job = steps.submit(load_costs, model.path, context.calibrate, *conditions)
        return asyncio.wrap_future(job)

    with contextlib.ExitStack() as scope:
        context = scope.enter_context(Context(model, limits, settings.threads, settings.kv_type))
        vocabulary = model.vocabulary()
        preparer = _preparer(settings, vocabulary, served, limits)
        scope.callback(preparer.close)
        costs = await costs_of(model, context)
        drafter: Drafter = PromptLookup()
        draft_context = None
        if draft:
            check_vocabularies(model, draft)
            own_limits = _draft_limits(limits, draft)
            draft_context = scope.enter_context(Context(draft, own_limits, settings.threads))
            own_costs = await costs_of(draft, draft_context)
            token_ids = min(model.vocabulary_size, draft.vocabulary_size)
            drafter = DraftModel(DraftCache(draft_context, own_limits, own_costs, token_ids), costs)
        scheduler = Scheduler(limits, costs, settings.threads, new_cache, drafter)
        scheduler.fewest_threads = shards
        step_loop = StepLoop(scheduler, GenerationRunner(scheduler, context, draft_context))
        readiness = Readiness(warming=settings.warming_timeout is not None)
        adapters = ServedAdapters(model, served, readiness.note_new_adapters)
        layout = f"{served.digest}, {layout_of(settings.kv_type)}"
        shape = as_loaded(model.shape(), settings)
        snapshots = Snapshots(scheduler, context, layout, shape)
        billing = scope.enter_context(contextlib.closing(Billing(step_loop)))
        warming = WarmingService(
            step_loop, preparer, readiness, scheduler, snapshots, billing, adapters
        )
        scope.callback(asyncio.create_task(_warm_grammars(preparer, readiness, step_loop)).cancel)
        yield Parts(step_loop, context, preparer, vocabulary, readiness, warming, billing, adapters)


@contextlib.asynccontextmanager
async def encoding(
    settings: EngineSettings, loaded: Loaded, steps: Executor
) -> AsyncIterator[Parts]:
    model, _, served, limits, _ = loaded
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
        adapters = ServedAdapters(model, served, readiness.note_new_adapters)  # It refuses any.
        with contextlib.closing(Billing(step_loop)) as billing:
            yield Parts(
                step_loop, encoder, preparer, tokenizer, readiness, warming, billing, adapters
            )


BY_TASK = {"generate": generating, "embed": encoding, "rerank": encoding}


async def _warm_grammars(preparer: Preparer, readiness: Readiness, step_loop: StepLoop) -> None:
    """Waits for an idle second, since the work holds the GIL. A request that needs it starts it."""
    await readiness.until(lambda: not readiness.warming)
    stepped_seconds = None
    while stepped_seconds != step_loop.step_seconds or step_loop.load.running_sequences:
        stepped_seconds = step_loop.step_seconds
        await asyncio.sleep(1)
    preparer.grammars.warm_up()


def _draft_limits(limits: Limits, draft: Model) -> Limits:
    return dataclasses.replace(
        limits,
        max_total_tokens=min(limits.max_total_tokens, draft.shape().context_tokens),
        max_batch_prefill_tokens=256,
        max_sequences=MOST_SEQUENCES,
        rollback_tokens=None,
    )


def _preparer(
    settings: EngineSettings, vocabulary: Vocabulary, served: api.Model, limits: Limits
) -> Preparer:
    options = json.loads(settings.chat_template_kwargs or "{}")
    chats = Chats(vocabulary, read_template(settings.chat_template), options)
    kind = Preparer if limits.partial_hits else BranchingPreparer
    return kind(chats, vocabulary, served)
