import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native import references as plain
from warmlane_engine.backend.kernels.library import WEIGHT_TYPES

pytestmark = pytest.mark.parametrize("kind", WEIGHT_TYPES)


def product(driver, kind, blocks, activations):
    """Returns the results, and the weights as they are read back from their panels."""
    (tokens, columns), rows = activations.shape, len(blocks)
    output = driver.run("product", [int(Type[kind]), rows, columns, tokens], [blocks, activations])
    return output[: tokens * rows].reshape(tokens, rows), output[tokens * rows :].reshape(rows, -1)


def test_any_shape_gives_the_product(driver, kind):
    rng = np.random.default_rng(0)
    for tokens in *range(1, 15), 25, 96:  # Every size of tile.
        rows = rng.choice([1, 7, 16, 33, 70])
        columns = plain.block_columns(kind) * rng.choice([1, 2, 3] if "K" in kind else [1, 8, 19])
        blocks = plain.random_blocks(rng, kind, rows, columns)
        activations = plain.whole_activations(rng, tokens, columns)
        results, weights = product(driver, kind, blocks, activations)
        plain.assert_is_product(results, activations, plain.multiplied(kind, blocks, driver.name))
        np.testing.assert_allclose(weights, plain.dequantized(kind, blocks), 1e-6, 1e-6)


def test_extreme_values_overflow_no_sum(driver, kind):
    rng = np.random.default_rng(0)
    extremes = 0x00, 0xFF, 0x7F, 0x80, 0x77
    blocks = np.concatenate([plain.random_blocks(rng, kind, 2, 512, byte) for byte in extremes])
    patterns = [1], [-1], [1, -1], [1, 1, -1, -1], [1, 1, 0, 0], [1] * 16 + [-1] * 16, [0]
    activations = np.array([np.resize(pattern, 512) for pattern in patterns], np.float32)
    weights = plain.multiplied(kind, blocks, driver.name)
    for some in activations, activations[:3], activations[3:]:  # Unpacked weights, and packed.
        error = product(driver, kind, blocks, some)[0] - some @ weights.T
        assert (abs(error) <= 0.01 * (abs(some) @ abs(weights).T)).all()


def test_activations_lose_only_what_eight_bits_must(driver, kind):
    rng = np.random.default_rng(0)
    blocks = plain.random_blocks(rng, kind, 64, 1024)
    weights = plain.dequantized(kind, blocks)
    sizes = np.logspace(-20, 20, 90)[:, None]
    activations = (rng.normal(size=(90, 1024)) * sizes).astype(np.float32)
    error = product(driver, kind, blocks, activations)[0] - activations @ weights.T
    # A block's peak is about 3, so a step is 3 / 127, and rounding to it errs by about 0.007.
    assert (error / sizes / np.linalg.norm(weights, axis=1)).std() < 0.009


def test_a_tokens_results_do_not_depend_on_its_batch(driver, kind):
    rng = np.random.default_rng(0)
    blocks = plain.random_blocks(rng, kind, 40, 768)
    activations = rng.normal(size=(50, 768)).astype(np.float32)
    activations[1, 7], activations[2, 9] = np.inf, np.nan
    alone, _ = product(driver, kind, blocks, activations[:1])
    for tokens in 3, 5, 13, 50:
        results, _ = product(driver, kind, blocks, np.roll(activations[:tokens], 2, axis=0))
        assert np.array_equal(results[2], alone[0])
