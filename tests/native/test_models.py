"""Whole models through llama.cpp, on our kernels and on the stock ones."""

import numpy as np
import pytest

from benchmarks.accuracy import divergence, english, log_probabilities
from tests.conftest import MODEL
from tests.native import tiny_models
from tests.native.references import stock_kernels
from warmlane_common.config.schema import LimitSettings
from warmlane_engine.backend.context import Context
from warmlane_engine.backend.model import Model
from warmlane_engine.data.plan import Chunk, Plan
from warmlane_engine.limits import resolve_limits
from warmlane_engine.models.pull import pull


def logits_of_three_sequences(path, kv_type="f16", between_steps=lambda context: None):
    """Prompts of different lengths, and then steps of decodes with the same graph."""
    rng = np.random.default_rng(0)
    starts = [0, 0, 0]
    rows = []
    with Model(path, load="weights") as model:
        limits = resolve_limits(LimitSettings(max_batch_total_tokens=1024), model.shape(), 10**10)
        with Context(model, limits, threads=3, kv_type=kv_type) as context:
            for lengths in (70, 5, 21), (1, 1, 1), (1, 1, 1), (1, 9, 1), (4, 4, 4):
                chunks = []
                for slot, length in enumerate(lengths):
                    tokens = rng.integers(0, tiny_models.VOCABULARY, length).tolist()
                    chunks.append(Chunk(slot, slot, starts[slot], tokens, 1))
                    starts[slot] += length
                rows += context.run(Plan(passes=[chunks])).rows.values()
                between_steps(context)
    return np.concatenate(rows)


@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
def test_an_architecture_gives_the_logits_that_it_does_on_stock_kernels(
    kernels, architecture, tmp_path
):
    path = tiny_models.write(tmp_path / "tiny.gguf", architecture)
    with stock_kernels():
        expected = logits_of_three_sequences(path)
    error = abs(logits_of_three_sequences(path) - expected).max()
    assert 0 < error < 0.02 * expected.std()


@pytest.fixture(scope="module")
def baselines(model_path):
    tokens = english(model_path, 256)
    with stock_kernels():
        exact, stock = (log_probabilities(p, tokens, 2) for p in (pull(f"{MODEL}:F16"), model_path))
    return tokens, exact, divergence(exact, stock)


def test_a_real_model_strays_from_f16_no_further_than_on_stock_kernels(
    kernels, model_path, baselines
):
    tokens, exact, stock_divergence = baselines
    assert divergence(exact, log_probabilities(model_path, tokens, 2)) < 1.05 * stock_divergence


def test_token_embeddings_that_are_the_output_layer_too_are_held_once(kernels, model_path):
    with Model(model_path, load="weights") as model:
        assert model.shape().weights_bytes < model_path.stat().st_size
