"""Puts an engine's parts together, for a model that generates text or for one that embeds it."""

import asyncio
import contextlib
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
from warmlane_engine.embedding.engine import EmbeddingEngine
from warmlane_engine.embedding.intake import EmbeddingIntake
from warmlane_engine.embedding.warming_service import CachelessWarmingService
from warmlane_engine.input.prepare import Intake
from warmlane_engine.input.prompts import Prompts
from warmlane_engine.input.template import ChatTemplate
from warmlane_engine.input.tokenizer import Tokenizer
from warmlane_engine.limits import Limits
from warmlane_engine.loop.step_loop import Engine
from warmlane_engine.rpc import link
from warmlane_engine.rpc.readiness import Presence
from warmlane_engine.scheduling.packing import Packer
from warmlane_engine.scheduling.scheduler import Scheduler
from warmlane_engine.warming.service import WarmingService
from warmlane_engine.warming.snapshots import Snapshots


class Parts(NamedTuple):
    engine: Engine
    backend: Context | Encoder
    intake: link.Intake
    presence: Presence
    warming: WarmingServiceServicer


@contextlib.asynccontextmanager
async def generating(
    settings: EngineSettings, model: Model, served: api.Model, limits: Limits, steps: Executor
) -> AsyncIterator[Parts]:
    with (
        Context(model, limits, settings.threads) as context,
        contextlib.closing(_intake(model, served)) as intake,
    ):
        costs = await asyncio.wrap_future(steps.submit(context.calibrate))
        scheduler = Scheduler(limits, costs, settings.threads)
        engine = Engine(scheduler, context)
        presence = Presence(warming=settings.warming_timeout is not None)
        layout = f"{served.digest}, {LAYOUT}"
        snapshots = Snapshots(scheduler, context, layout, model.shape().cell_bytes)
        warming = WarmingService(engine, intake, presence, scheduler.cache, snapshots)
        yield Parts(engine, context, intake, presence, warming)


@contextlib.asynccontextmanager
async def embedding(
    settings: EngineSettings, model: Model, served: api.Model, limits: Limits, steps: Executor
) -> AsyncIterator[Parts]:
    with (
        Encoder(model, limits, settings.threads) as encoder,
        contextlib.closing(EmbeddingIntake(input_tokenizer(model), served)) as intake,
    ):
        token_cost = await asyncio.wrap_future(steps.submit(encoder.calibrate))
        engine = EmbeddingEngine(Packer(limits, token_cost, settings.threads), encoder)
        presence = Presence(warming=False)  # Calibration was all the warm-up that it needs.
        yield Parts(engine, encoder, intake, presence, CachelessWarmingService(served, presence))


def _intake(model: Model, served: api.Model) -> Intake:
    vocabulary = model.vocabulary()
    template = ChatTemplate(vocabulary.chat_template, vocabulary.bos_text, vocabulary.eos_text)
    return Intake(Prompts(Tokenizer(vocabulary), template, served), vocabulary, served)
