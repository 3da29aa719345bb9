"""The real model, to show that cached and restored cells are as good as computed ones."""

import contextlib
import time

import numpy as np
import pytest

from tests.native.references import stock_kernels
from warmlane_engine.backend.context import Context, layout_of
from warmlane_engine.backend.model import Model
from warmlane_engine.cache.cache import NoRoom
from warmlane_engine.cache.radix import RadixCache
from warmlane_engine.data.plan import Result
from warmlane_engine.data.sequence import CacheKey, Sequence
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.prompt_lookup import PromptLookup
from warmlane_engine.scheduling.scheduler import Scheduler
from warmlane_engine.warming.snapshots import NotCached, Snapshots, UnfitPiece

# A cold run reads the prompt in other chunks, and so takes other kernels. With 8-bit activations
# and F16 attention that moves logits, which span about 33, by about 0.6.
TOLERANCE = 1.0
KEY = CacheKey("")
STORY = "".join(f"Locker {n} holds {n * 7 % 31} red apples. " for n in range(20))


@pytest.fixture(scope="module")
def model(model_path, best_kernels):
    with Model(model_path, load="weights") as model:
        yield model


@pytest.fixture(scope="module")
def prefix(model):
    return model.vocabulary().encode(STORY)


@pytest.fixture
def new_engine(model):
    with contextlib.ExitStack() as scope:
        yield lambda **options: Engine(model, scope, **options)


class Engine:
    def __init__(self, model, scope, cells=1024, layout="ours"):
        limits = Limits(cells - 1, cells, 512, cells, 20, 8)
        self.context = scope.enter_context(Context(model, limits, threads=1))
        self.scheduler = Scheduler(limits, self.context.calibrate(), 1, RadixCache, PromptLookup())
        self.snapshots = Snapshots(self.scheduler, self.context, layout, model.shape())

    def read(self, tokens):
        """Returns the next token's logits, and how many tokens came from the cache."""
        self.scheduler.add(sequence := Sequence(tokens), time.monotonic())
        while sequence.pending:
            plan = self.scheduler.plan(time.monotonic())
            logits, seconds = self.context.run(plan)
            self.scheduler.commit(plan, Result({}, seconds), time.monotonic())
        self.scheduler.remove(sequence, time.monotonic())
        return logits[sequence.id][0], sequence.cached_tokens

    def save(self, tokens):
        pieces = [self.snapshots.save(KEY, tokens, 0)]
        while pieces[-1].end < len(tokens):
            pieces.append(self.snapshots.save(KEY, tokens, pieces[-1].end))
        return pieces


def test_cold_cached_and_restored_runs_agree(model, prefix, new_engine):
    prompt = prefix + model.vocabulary().encode("\nHow many apples are in locker 3? There are")
    cold, _ = new_engine().read(prompt)

    warm = new_engine()
    other, _ = warm.read([*prefix[:50], *reversed(prefix[50:100]), *prompt[len(prefix) :]])
    warm.read([*prefix, 5, 6, 7])
    cached, cached_tokens = warm.read(prompt)

    seeded = new_engine()
    seeded.read(list(range(100, 130)))
    pieces = warm.save(prefix)
    for piece in pieces:
        seeded.snapshots.load(KEY, prefix, piece)
    restored, restored_tokens = seeded.read(prompt)

    assert len(pieces) > 1 and cached_tokens == restored_tokens == len(prefix)
    assert np.abs(cached - cold).max() < TOLERANCE
    assert np.abs(restored - cold).max() < TOLERANCE
    assert np.abs(other - cold).max() > 3 * TOLERANCE  # Wrong cells would not pass.


def test_snapshots_from_the_stock_kernels_load_on_ours(model_path, model, prefix, new_engine):
    """A release checks the layout's name, so changing it would discard all stored snapshots."""
    assert layout_of("f16") == "llama-cpp-python 0.3.38, unified F16 KV, flash attention, little"
    prompt = prefix + model.vocabulary().encode("\nHow many apples are in locker 3? There are")
    with stock_kernels(), Model(model_path, "weights") as stock, contextlib.ExitStack() as scope:
        earlier = Engine(stock, scope)
        expected, _ = earlier.read(prompt)
        pieces = earlier.save(prefix)
    ours = new_engine()
    for piece in pieces:
        ours.snapshots.load(KEY, prefix, piece)
    restored, restored_tokens = ours.read(prompt)
    assert restored_tokens == len(prefix)
    assert np.abs(restored - expected).max() < TOLERANCE


def test_pieces_that_do_not_fit_change_nothing(prefix, new_engine):
    warm, fresh = new_engine(), new_engine(cells=512, layout="another")
    with pytest.raises(NotCached):
        warm.save(prefix)
    warm.read(prefix)
    first, second = warm.save(prefix)
    checksums = {
        warm.snapshots.checksum(KEY, prefix, first),
        fresh.snapshots.checksum(KEY, prefix, first),
        warm.snapshots.checksum(CacheKey("another"), prefix, first),
        warm.snapshots.checksum(KEY, [1, *prefix], first),
    }
    assert len(checksums) == 4

    with pytest.raises(UnfitPiece):
        fresh.snapshots.load(KEY, prefix, second)
    fresh.read(prefix[:20])
    fresh.snapshots.load(KEY, prefix, first)
    assert fresh.scheduler.cache.cells == first.end  # What it had already took no more cells.
    with pytest.raises(NoRoom):
        for tenant in "abc":
            fresh.snapshots.load(CacheKey(tenant), prefix, first)
    assert fresh.read(prefix)[1] == first.end
