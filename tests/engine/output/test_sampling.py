from collections import Counter

import numpy as np
import pytest

from warmlane.v1.inference_pb2 import Sampling
from warmlane_engine.output.sampling import Sampler

PROBABILITIES = np.array([0.05, 0.5, 0.15, 0.3])


def draws(count, logits=None, prompt=(), banned=(), **settings):
    sampler = Sampler(Sampling(**{"temperature": 1} | settings), list(prompt))
    logits = np.log(PROBABILITIES) if logits is None else logits
    chosen = []
    for _ in range(count):
        chosen.append(sampler.choose(np.array(logits, np.float32), banned))
        sampler.accept(chosen[-1])
    return chosen


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.05, 0.5, 0.15, 0.3]),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 0.5, 0.15, 0.3]),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.3]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.25}, [0, 0.5, 0.15, 0.3]),
        ({"typical_p": 0.2}, [0, 0, 0, 1]),
        ({"banned": [1]}, [0.05, 0, 0.15, 0.3]),
        ({"logit_bias": {0: np.log(10), 3: -100}}, [0.5, 0.5, 0.15, 0]),
        ({"logit_bias": dict.fromkeys(range(4), -100)}, PROBABILITIES),
    ],
)
def test_draws_follow_the_filtered_distribution(settings, weights):
    counts = Counter(draws(3000, **settings))
    assert set(counts) == set(np.flatnonzero(weights))
    expected = np.array(weights) / sum(weights)
    assert [counts[i] / 3000 for i in range(4)] == pytest.approx(expected, abs=0.03)


def test_top_p_reaches_into_a_long_flat_tail():
    logits = np.log([0.5, *[0.5 / 20_000] * 20_000])
    assert 0.35 < np.mean(np.array(draws(300, logits, top_p=0.9)) > 0) < 0.55


def test_the_repetition_penalty_counts_the_prompt_and_lowers_either_sign():
    assert draws(1, [2, 1.5], prompt=[0], temperature=0, repetition_penalty=2) == [1]
    assert draws(1, [-1, -1.5], prompt=[0], temperature=0, repetition_penalty=2) == [1]


def test_frequency_grows_with_each_use_and_readiness_does_not():
    greedy = {"logits": [2.5, 0], "prompt": [0] * 9, "temperature": 0}
    assert draws(4, **greedy, frequency_penalty=1) == [0, 0, 0, 1]
    assert draws(4, **greedy, presence_penalty=2) == [0, 0, 0, 0]
    assert draws(3, [1, 0], temperature=0, presence_penalty=2) == [0, 1, 0]


def test_a_draw_depends_only_on_seed_and_position():
    whole = draws(40, seed=7)
    rebuilt = Sampler(Sampling(temperature=1, seed=7), [])
    for position in range(40):
        assert rebuilt.choose(np.log(PROBABILITIES).astype(np.float32)) == whole[position]
        rebuilt.accept(0)
    assert draws(40, seed=8) != whole
