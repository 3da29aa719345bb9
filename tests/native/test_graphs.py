"""The installed library inside the installed ggml: what it takes over, and how threads share it."""

import ctypes

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.native import references as plain
from tests.native.attention_cases import TOLERANCE, any_call, tensors, visible
from warmlane_engine.backend.kernels import ggml
from warmlane_engine.backend.kernels.library import WEIGHT_TYPES

kinds, seeds = st.sampled_from(WEIGHT_TYPES), st.integers(0, 10**6)
thread_counts = st.sampled_from([1, 2, 5])


def computed(build, threads=2):
    """`build` takes a graph and returns its outputs."""
    with ggml.Graph(threads) as graph:
        for output in (outputs := build(graph)):
            graph.add_output(output)
        graph.run()
        return [graph.read(output) for output in outputs]


@settings(max_examples=30)
@given(st.lists(kinds, min_size=1, max_size=3), st.integers(1, 250), thread_counts, seeds)
def test_products_of_one_input_are_each_right(kernels, kinds, tokens, threads, seed):
    rng = np.random.default_rng(seed)
    matrices = [(kind, plain.random_blocks(rng, kind, rng.integers(1, 150), 512)) for kind in kinds]
    activations = plain.whole_activations(rng, tokens, 512)

    def build(graph):
        inputs = graph.tensor(activations)
        weights = (graph.weights(Type[kind], (len(b), 512), b) for kind, b in matrices)
        return [graph.op("scale", graph.op("mul_mat", matrix, inputs), 1.0) for matrix in weights]

    for results, (kind, blocks) in zip(computed(build, threads), matrices, strict=True):
        weights = plain.multiplied(kind, blocks, kernels.name)
        plain.assert_is_product(results.reshape(tokens, -1), activations, weights)


@settings(max_examples=30)
@given(kinds, st.sampled_from([1, 3, 200]), st.sampled_from([1, 3]), thread_counts, seeds)
def test_each_token_meets_its_own_experts(kernels, kind, tokens, inputs_each, threads, seed):
    rng = np.random.default_rng(seed)
    experts, rows = 5, int(rng.choice([32, 45]))
    blocks = plain.random_blocks(rng, kind, experts * rows, 256)
    activations = plain.whole_activations(rng, tokens, inputs_each, 256)
    ids = rng.integers(-1, experts, (tokens, 3), np.int32)  # -1 is no expert.

    def build(graph):
        weights = graph.weights(Type[kind], (experts, rows, 256), blocks)
        return [graph.op("mul_mat_id", weights, graph.tensor(activations), graph.tensor(ids))]

    results = computed(build, threads)[0].reshape(tokens, 3, rows)
    matrices = plain.multiplied(kind, blocks, kernels.name).reshape(experts, rows, 256)
    inputs = np.broadcast_to(activations, (tokens, 3, 256))
    for expert, matrix in enumerate(matrices):
        plain.assert_is_product(results[ids == expert], inputs[ids == expert], matrix)
    assert not results[ids == -1].any()


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_rows_are_looked_up_in_packed_weights(kernels, kind):
    blocks = plain.random_blocks(np.random.default_rng(0), kind, 1000, 1024)
    ids = np.array([999, 0, 31, 32, 500, 0], np.int32)

    def build(graph):
        weights = graph.weights(Type[kind], (1000, 1024), blocks)
        return [graph.op("get_rows", weights, graph.tensor(ids))]

    expected = plain.dequantized(kind, blocks)[ids].ravel()
    np.testing.assert_allclose(computed(build)[0], expected, 1e-6, 1e-6)


def attention(q, k, v, mask, cell_lists=None, sinks=None, scale=1.0, cap=0.0, alibi=0.0, threads=2):
    def build(graph):
        # As in llama.cpp, the heads of one token lie together in memory.
        stored = (graph.tensor(array.swapaxes(1, 2)) for array in (q, k, v))
        inputs = [graph.op("permute", tensor, 0, 2, 1, 3) for tensor in stored]
        inputs += [graph.tensor(array) for array in (mask, cell_lists) if array is not None]
        name = "flash_attn_ext" if cell_lists is None else "flash_attn_ext_rows"
        node = graph.op(name, *inputs, scale, alibi, cap)
        if sinks is not None:
            ggml.call("flash_attn_ext_add_sinks", node, graph.tensor(sinks))
        return [node]

    return computed(build, threads)[0].reshape(len(q), q.shape[2], q.shape[1], -1)


@settings(max_examples=60)
@given(any_call([(16, 16), (64, 64), (80, 48), (256, 256), (72, 72), (320, 64)]), thread_counts)
def test_any_call_gives_attention_as_it_is_defined(kernels, call, threads):
    assert abs(attention(*call, threads=threads) - plain.attention(*call)).max() < TOLERANCE


@pytest.mark.parametrize(
    ("feature", "is_ours"),
    [
        ({}, True),
        ({"sinks": np.ones(6, "f")}, True),
        ({"cap": 30.0}, True),
        ({"alibi": 8.0}, False),
    ],
)
def test_attention_is_ours_unless_it_has_alibi(kernels, feature, is_ours):
    mask = visible(np.tri(26, 800, 774))[None, None]
    call = *tensors(np.random.default_rng(0), tokens=26, cells=800), mask
    with plain.stock_kernels():
        stock = attention(*call, **feature)
    rounds_differently = not np.array_equal(attention(*call, **feature), stock)
    assert rounds_differently == is_ours


@settings(max_examples=60)
@given(st.sampled_from([1, 2, 7, 64]), thread_counts, seeds)
def test_any_chain_of_row_operations_gives_what_ggml_does(kernels, tokens, threads, seed):
    """ggml reuses memory as it goes, and a stage must not let its threads trip over that."""

    def build(graph):
        rng = np.random.default_rng(seed)
        positions = graph.tensor(rng.integers(0, 500, tokens, np.int32))

        def fresh(*shape):
            return graph.tensor(rng.normal(size=shape).astype(np.float32))

        def rope(x):
            width, mode = int(rng.choice([32, 48, 64])), int(rng.choice([0, 2]))
            factors = graph.tensor(rng.uniform(1, 8, 32).astype("f")) if rng.integers(2) else None
            yarn = (0.25, 1.0) if rng.integers(2) else (1.0, 0.0)
            return graph.op(
                "rope_ext", x, positions, factors, width, mode, 128, 1e4, *yarn, 1.0, 32.0, 1.0
            )

        def as_one_row(x, heads):
            sizes = [ctypes.c_int64(size) for size in (64 * heads, 64, heads, tokens)]
            flat = graph.op("rms_norm", graph.op("reshape_2d", x, sizes[0], sizes[3]), 1e-5)
            return graph.op("reshape_3d", flat, *sizes[1:])

        def branch(heads):
            steps = [
                lambda x: graph.op("add", x, earlier[rng.integers(len(earlier))]),
                lambda x: graph.op("mul", x, fresh(64)),
                lambda x: graph.op("add", x, fresh(tokens, 1, 64)),
                lambda x: graph.op("swiglu_split", x, fresh(tokens, heads, 64)),
                lambda x: graph.op("norm", x, 1e-5),
                lambda x: as_one_row(x, heads),
                rope,
            ]
            earlier = [fresh(tokens, heads, 64)]
            for step in rng.integers(len(steps), size=8):
                earlier.append(steps[step](earlier[-1]))
            return earlier[-1]

        return [branch(heads) for heads in (6, 2, 9)]

    with plain.stock_kernels():
        expected = computed(build, threads=1)
    for result, wanted in zip(computed(build, threads), expected, strict=True):
        assert abs(result - wanted).max() < 1e-4 * abs(wanted).max()
