import dataclasses
import random

import numpy as np
import pytest

from tests.engine.scheduling.machines import OURS
from tests.engine.scheduling.simulation import Simulation
from warmlane_engine.data.plan import Output
from warmlane_engine.scheduling import draft_model
from warmlane_engine.scheduling.costs import CostModel, Terms
from warmlane_engine.scheduling.draft_cache import DraftCache
from warmlane_engine.scheduling.profile import Profile

IDS = 5000


def next_token(tokens):
    return random.Random(hash((len(tokens), *tokens[-3:]))).randrange(IDS)


class Drafted(Simulation):
    """Its draft model takes a tenth of the model's time, and is right as often as it is told."""

    def __init__(self, monkeypatch, hit_rate, **options):
        super().__init__(OURS, **options)
        self.next_token, self.hit_rate = next_token, hit_rate
        self.slots, self.read_tokens = {}, 0
        monkeypatch.setattr(draft_model.time, "monotonic", lambda: self.now)
        self._limits = dataclasses.replace(self.limits, max_sequences=draft_model.MOST_SEQUENCES)
        self._costs = CostModel(Terms(*(term / 10 for term in self.costs.seconds)), Profile())
        cache = DraftCache(Backend(self), self._limits, self._costs, IDS)
        self.scheduler._drafter = draft_model.DraftModel(cache, self.costs)

    def text(self, length):
        return [token % IDS for token in super().text(length)]

    def seconds_for(self, requests, answer_tokens=200):
        start = self.now
        for _ in range(requests):
            tokens = self.answer(30, answer_tokens).tokens
            assert all(tokens[n] == next_token(tokens[:n]) for n in range(30, len(tokens)))
        return self.now - start


class Backend:
    def __init__(self, engine):
        self._engine, self._draws = engine, random.Random(1)

    def run(self, plan):
        engine, rows = self._engine, {}
        for slot, start in plan.edits:
            del engine.slots[slot][start:]
        for chunk in plan.chunks:
            tokens = engine.slots.setdefault(chunk.slot, [])
            assert len(tokens) == chunk.start
            tokens += chunk.tokens
            engine.read_tokens += len(chunk.tokens)
            rows[chunk.sequence_id] = logits = np.zeros((1, IDS), np.float32)
            logits[0, next_token(tokens) ^ (self._draws.random() > engine.hit_rate)] = 9
        assert sum(map(len, engine.slots.values())) <= engine.limits.max_batch_total_tokens
        seconds = [engine._costs.pass_seconds(chunks) for chunks in plan.passes]
        engine.now += sum(seconds)
        return Output(rows, seconds)


@pytest.mark.parametrize(
    ("hit_rate", "least_speed"), [(0.9, 2), (0.6, 1.3), (0.2, 0.97), (0, 0.97)]
)
def test_a_draft_model_is_used_as_far_as_it_pays(monkeypatch, hit_rate, least_speed):
    plain = Simulation(OURS)
    for _ in range(5):
        plain.answer(30, 200)
    assert plain.now / Drafted(monkeypatch, hit_rate).seconds_for(5) > least_speed


def test_drafting_is_billed_to_the_sequence_that_it_is_for(monkeypatch):
    engine = Drafted(monkeypatch, 0.8)
    assert engine.answer(30, 200).thread_seconds == pytest.approx(OURS.threads * engine.now)


def test_a_prompt_is_read_once_for_a_tenant_and_is_gone_once_that_is_forgotten(monkeypatch):
    engine = Drafted(monkeypatch, 0.9)
    manual, reads = engine.text(300), []
    for tenant in "web", "web", "other":
        engine.read_tokens = 0
        engine.answer(manual + engine.text(5), 60, tenant=tenant)
        reads.append(engine.read_tokens > 300)
    assert reads == [True, False, True]
    for tenant in "web", "other":
        engine.scheduler.forget(tenant)
    engine.answer(manual, 60, uncached=True)
    assert not any(engine.slots.values())


@pytest.mark.parametrize("seed", range(4))
def test_its_cells_hold_whatever_comes_and_goes(monkeypatch, seed):
    engine, draws = Drafted(monkeypatch, 0.9, cells=700), random.Random(seed)
    opening = engine.text(100)
    for _ in range(600):
        if len(engine.ends) < draws.choice([1, 1, 1, 2, 4, 12]) and draws.random() < 0.3:
            prompt = opening * draws.randint(0, 2) + engine.text(draws.randint(1, 40))
            engine.add(prompt, draws.randint(1, 150), tenant=draws.choice("ab"))
        engine.step()
    assert engine.read_tokens
