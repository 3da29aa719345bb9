"""llama.cpp on tiny models: whatever the cache does, the logits are those of a cold run."""

import contextlib
import ctypes
import dataclasses
import random
import time

import llama_cpp
import numpy as np
import pytest

from tests import tiny_chat_models
from tests.native.tiny_models import HEAD, KV_HEADS, LAYERS, WIDTH
from warmlane_common.config.schema import LimitSettings
from warmlane_engine.backend.context import Context
from warmlane_engine.backend.model import Model
from warmlane_engine.cache.checkpoints import new_cache
from warmlane_engine.data.plan import Chunk, Copy, Drop, Plan, Result
from warmlane_engine.data.sequence import CacheKey, Sequence
from warmlane_engine.limits import resolve_limits
from warmlane_engine.scheduling.costs import CostModel, Terms
from warmlane_engine.scheduling.profile import Profile
from warmlane_engine.scheduling.scheduler import Scheduler
from warmlane_engine.scheduling.speculation import Drafter
from warmlane_engine.warming import snapshots
from warmlane_engine.warming.snapshots import Snapshots, UnfitPiece

TOLERANCE = 0.05  # Other chunks round differently, by up to 0.007. The logits span about 15.
KEY = CacheKey("")


@pytest.fixture(scope="module", params=tiny_chat_models.ARCHITECTURES)
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / f"{request.param}.gguf"
    with Model(tiny_chat_models.write(path, request.param), load="weights") as model:
        yield model


@pytest.fixture
def new_engine(model):
    with contextlib.ExitStack() as scope:
        yield lambda **options: Engine(model, scope, **options)


def text(seed, length):
    return list(random.Random(seed).randbytes(length))


class Engine(Drafter):
    """Each sequence is answered with given tokens, so that a near tie cannot change its course."""

    def __init__(self, model, scope, cells=1024, sequences=8):
        shape = model.shape()
        limits = resolve_limits(LimitSettings(max_batch_total_tokens=cells), shape, 10**10)
        limits = dataclasses.replace(limits, max_sequences=sequences)
        self.context = scope.enter_context(Context(model, limits, threads=1))
        costs = CostModel(Terms(1e-2, *[1e-5] * 3, *[1e-9] * 3), Profile())
        self.scheduler = Scheduler(limits, costs, 1, new_cache, drafter=self)
        self.snapshots = Snapshots(self.scheduler, self.context, "ours", shape)
        self.texts, self.logits = {}, {}
        self.preemptions = self.accepted = self.rejected = 0
        self._costs = costs

    def propose(self, sequences):
        """Drafts in which every third position is wrong."""
        rests = (list(enumerate(self.texts[s]))[len(s.tokens) :] for s in sequences)
        return [iter([(t ^ (n % 3 == 0), 0.9) for n, t in rest]) for rest in rests]

    def learn(self, sequence, drafted, accepted):
        self.accepted += accepted
        self.rejected += drafted - accepted

    def release(self, sequence):
        pass

    def add(self, prompt, answer, points=()):
        sequence = Sequence(list(prompt), max_tokens=len(prompt + answer) + 4)
        sequence.branch_points = list(points)
        self.texts[sequence], self.logits[sequence] = prompt + answer, []
        self.scheduler.add(sequence, time.monotonic())
        return sequence

    def answer(self, *request):
        sequence = self.add(*request)
        self.finish()
        return sequence

    def step(self, plan=None):
        plan = plan or self.scheduler.plan(time.monotonic())
        self.preemptions += len(plan.preempted_ids)
        rows = self.context.run(plan).rows
        for chunk in (chunk for chunk in plan.chunks if chunk.scored):
            key = chunk.sequence_id
            self.logits[self.scheduler.sequences[key]] += list(rows[key][: chunk.scored])
            rows[key] = rows[key][chunk.scored :]
        tokens = {c.sequence_id: self._sample(c, rows) for c in plan.chunks if c.logits}
        seconds = list(map(self._costs.pass_seconds, plan.passes))
        self.scheduler.commit(plan, Result(tokens, seconds), time.monotonic())
        for sequence in list(self.scheduler.sequences.values()):
            if sequence.tokens == self.texts[sequence]:
                self.scheduler.remove(sequence, time.monotonic())

    def finish(self):
        while self.scheduler.sequences:
            self.step()

    def save(self, tokens):
        pieces = [self.snapshots.save(KEY, tokens, 0)]
        while pieces[-1].end < len(tokens):
            pieces.append(self.snapshots.save(KEY, tokens, pieces[-1].end))
        return pieces

    def error(self, sequence, cold):
        """How far its logits were from those of one slot that reads all of it from the start."""
        ours, tokens = np.array(self.logits[sequence]), sequence.tokens[:-1]
        theirs = []
        for start in range(0, len(tokens), 32):
            part = tokens[start : start + 32]
            theirs += [*cold.context.run(Plan([], [[Chunk(0, 0, start, part, len(part))]])).rows[0]]
        cold.context.run(Plan([Drop(0, 0)]))
        return np.abs(ours - theirs[-len(ours) :]).max()

    def _sample(self, chunk, rows):
        sequence, sampled = self.scheduler.sequences[chunk.sequence_id], []
        rest = self.texts[sequence][len(sequence.tokens) :]
        for row, token, drafted in zip(rows[sequence.id], rest, [*chunk.draft, None], strict=False):
            self.logits[sequence].append(row)
            sampled.append(token)
            if token != drafted:
                break
        return sampled


def test_memory_is_sized_by_the_layers_that_have_cells_or_state(model):
    layer_bytes = 2 * 2 * KV_HEADS * HEAD
    shape = model.shape()
    cell_bytes, state_bytes, kind = {
        "gemma3": (LAYERS * layer_bytes, 0, "checkpoints of its sliding window"),
        "lfm2": (3 * layer_bytes, 3 * 4 * 2 * WIDTH, "checkpoints of its recurrent state"),
        "mamba": (0, LAYERS * 4 * (3 + 16) * 2 * WIDTH, "checkpoints of its recurrent state"),
        "qwen3moe": (LAYERS * layer_bytes, 0, "every prefix"),
    }[model.path.stem]
    assert (shape.cell_bytes, shape.state_bytes, shape.cache_kind) == (
        cell_bytes,
        state_bytes,
        kind,
    )


def test_users_and_turns_go_on_from_the_right_state_after_drafts_were_taken_back(model, new_engine):
    engine, cold, system = new_engine(), new_engine(), text(0, 100)
    first = engine.answer(system + text(1, 20), text(2, 21), [100])
    second = engine.answer(system + text(3, 20), text(4, 20), [100])
    turns = [engine.answer(first.tokens + text(n, 20), text(5, 5)) for n in (6, 7)]
    assert [s.cached_tokens for s in (first, second, turns[0])] == [0, 100, 140]
    assert turns[1].cached_tokens >= 100
    assert max(engine.error(s, cold) for s in (first, second, *turns)) < TOLERANCE
    assert bool(engine.accepted) == bool(engine.rejected) == (model.path.stem != "mamba")


def test_the_state_of_another_position_or_prompt_would_be_noticed(model, new_engine):
    """Only the window or the recurrent state is wrong, unless the model has neither."""
    engine, cold, system = new_engine(), new_engine(), text(0, 100)
    engine.answer(system + text(1, 20), [1], [100])
    engine.answer(text(2, 100) + text(1, 20), [1], [100])
    cache = engine.scheduler.cache
    other = cache.holder(KEY, text(2, 100))
    second = engine.add(system + text(3, 20), text(4, 8))
    plan, context = engine.scheduler.plan(time.monotonic()), engine.context
    if model.shape().partial_hits:
        context.run(Plan([*plan.edits, Drop(second.slot, 0), Copy(other, second.slot, 100)]))
    else:
        context.run(Plan(plan.edits))
        handle, ids, buffer = context._handle, context._ids, (ctypes.c_uint8 * 2**20)()
        size = llama_cpp.llama_state_seq_get_data_ext(handle, buffer, len(buffer), ids[other], 1)
        assert llama_cpp.llama_state_seq_set_data_ext(handle, buffer, size, ids[second.slot], 1)
    engine.step(Plan([], plan.passes))
    engine.finish()
    assert second.cached_tokens == 100 and engine.error(second, cold) > 15 * TOLERANCE


def test_a_crowd_in_a_small_cache_is_preempted_and_gets_the_cold_logits(new_engine):
    engine, cold, rng = new_engine(cells=256, sequences=4), new_engine(), random.Random(1)
    systems, sequences = [text(0, 50), text(1, 40)], []
    for n in range(2, 18):
        ended = [s.tokens for s in sequences if s.tokens == engine.texts[s] and len(s.tokens) < 130]
        start = rng.choice(systems + ended[-1:])
        answer = text(-n, rng.choice([4, 70, 90]))
        sequences.append(engine.add(start + text(n, rng.randrange(1, 20)), answer, [len(start)]))
        for _ in range(rng.choice([0, 2, 60])):
            engine.step()
    engine.finish()
    assert engine.preemptions and sum(s.cached_tokens > 0 for s in sequences) > 5
    assert max(engine.error(sequence, cold) for sequence in sequences) < TOLERANCE


@pytest.mark.parametrize("uncached", [False, True])
def test_a_prompt_is_scored_once_and_whole_despite_a_hit_and_a_preemption(new_engine, uncached):
    engine, cold, prompt = new_engine(cells=256, sequences=4), new_engine(), text(0, 130)
    engine.answer(prompt, [1], [50, 100])
    older = engine.add(text(1, 100), text(2, 60))
    engine.step()
    scored = engine.add(prompt, text(3, 5), [50, 100])
    scored.unscored, scored.uncached = range(129), uncached
    for _ in range(2):
        engine.step()
    assert 0 < len(scored.unscored) < 129
    engine.scheduler._admission._preempt(engine.scheduler.lanes[""])
    engine.finish()
    assert engine.preemptions and scored.cached_tokens == 0
    assert len(engine.logits[scored]) == 129 + 5
    assert max(engine.error(sequence, cold) for sequence in (older, scored)) < TOLERANCE


@pytest.mark.parametrize("piece_tokens", [7, 40])  # Shorter and longer than the window.
def test_a_snapshot_restores_its_prefix(model, new_engine, monkeypatch, piece_tokens):
    shape, system = model.shape(), text(0, 100)
    monkeypatch.setattr(snapshots, "_PIECE_BYTES", piece_tokens * max(1, shape.cell_bytes))
    warm, fresh, cold = new_engine(cells=256), new_engine(cells=256), new_engine()
    warm.answer(system + text(1, 20), text(2, 130), [100])  # This overwrites old window cells.
    pieces = warm.save(system)
    with pytest.raises(UnfitPiece):
        fresh.snapshots.load(KEY, system, pieces[1])
    for piece in pieces[:-1]:
        fresh.snapshots.load(KEY, system, piece)
        fresh.answer(text(piece.start, 5), [1, 2])
    if not shape.partial_hits:
        size = sum(piece.ByteSize() - 200 for piece in pieces)  # These tiny pieces' own headers.
        assert size < warm.snapshots.most_bytes(100)
        assert fresh.answer([*system[: pieces[-1].start], 1], [1]).cached_tokens == 0
    fresh.snapshots.load(KEY, system, pieces[-1])
    users = [fresh.answer(system + text(n, 3), text(n, 8)) for n in (3, 4)]
    assert [user.cached_tokens for user in users] == [100, 100]
    assert max(fresh.error(user, cold) for user in users) < TOLERANCE
