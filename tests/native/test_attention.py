import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.native.ops import GGML, attention
from warmlane_engine.backend.kernels import has_own_kernels

HIDDEN = -np.inf
TOLERANCE = 5e-5  # On results of about 1.


def by_definition(q, k, v, mask, cell_lists=None, scale=1.0, softcap=0.0):
    k, v = (np.repeat(cache.astype(float), q.shape[1] // cache.shape[1], 1) for cache in (k, v))
    if cell_lists is not None:
        k, v = (np.stack([cache[0][:, cells] for cells in cell_lists]) for cache in (k, v))
    scores = scale * q @ k.swapaxes(2, 3)
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e30))
    return (weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-30)).swapaxes(1, 2)


def tensors(rng, tokens, cells, group=3, kv_heads=2, sizes=(64, 64), slices=1, streams=1):
    q = rng.normal(size=(slices, group * kv_heads, tokens, sizes[0])).astype(np.float32)
    k, v = (rng.normal(size=(streams, kv_heads, cells, size)).astype(np.float16) for size in sizes)
    return q, k, v


def visible(where):
    return np.where(where, 0, HIDDEN).astype(np.float16)


def test_a_question_on_a_long_prefix_takes_our_kernel_where_there_is_avx2():
    mask = visible(np.tri(26, 800, 774))[None, None]
    case = *tensors(np.random.default_rng(0), tokens=26, cells=800), mask
    ours, stock = attention(*case), attention(*case, stock=True)
    assert abs(ours - stock).max() < TOLERANCE
    rounds_differently = not np.array_equal(ours, stock)
    assert rounds_differently == has_own_kernels() == bool(GGML.ggml_cpu_has_avx2())


@settings(max_examples=200)
@given(
    tokens=st.integers(1, 70),
    cells=st.integers(1, 300),
    group=st.sampled_from([1, 2, 3, 4, 7, 32]),
    sizes=st.sampled_from([(16, 16), (64, 64), (80, 48), (256, 256), (72, 72), (320, 64)]),
    slices=st.integers(1, 3),
    listed=st.booleans(),
    sequences=st.sampled_from([1, 2, 16]),
    biased=st.booleans(),
    softcap=st.sampled_from([0.0, 0.0, 0.0, 2.0]),
    threads=st.sampled_from([1, 2, 5]),
    seed=st.integers(0, 99),
)
def test_any_call_gives_attention_as_it_is_defined(
    tokens, cells, group, sizes, slices, listed, sequences, biased, softcap, threads, seed
):
    rng = np.random.default_rng(seed)
    q, k, v = tensors(rng, tokens, cells, group, 2, sizes, slices, 1 if listed else slices)
    lists = rng.integers(-1, cells, (slices, 1 + cells // 2), np.int32) if listed else None
    columns = lists.shape[1] if listed else cells
    # A column is one sequence's, or everybody's, or nobody's. Tokens lie together by sequence.
    owners = rng.integers(-2, sequences, (slices, 1, 1, columns))
    seen = (owners == np.sort(rng.integers(0, sequences, tokens))[:, None]) | (owners == -1)
    seen &= rng.random(seen.shape) < 0.9
    if listed:
        seen &= lists[:, None, None] >= 0
    mask = visible(seen) + (biased * rng.normal(size=seen.shape)).astype(np.float16)
    case = q, k, v, mask, lists, sizes[0] ** -0.5, softcap
    assert abs(attention(*case, threads=threads) - by_definition(*case)).max() < TOLERANCE


@pytest.mark.parametrize("feature", [{"alibi": 8.0}, {"sinks": np.ones(6, np.float32)}])
def test_what_it_does_not_cover_is_left_to_ggml(feature):
    rng = np.random.default_rng(0)
    case = *tensors(rng, tokens=8, cells=50), rng.normal(size=(1, 1, 8, 50)).astype(np.float16)
    assert np.array_equal(attention(*case, **feature), attention(*case, **feature, stock=True))


@pytest.mark.parametrize("value", [60_000, np.inf])
@pytest.mark.parametrize(("tokens", "group"), [(1, 3), (4, 1), (5, 3), (30, 3)])
def test_a_hidden_cell_counts_for_nothing_whatever_it_holds(tokens, group, value):
    q, k, v = tensors(np.random.default_rng(0), tokens, cells=100, group=group)
    seen = np.tri(tokens, 100, 60, bool)
    seen[0, 7] = False
    before = attention(q, k, v, visible(seen)[None, None])
    k[:, :, 7], v[:, :, 7] = value * np.sign(q[:, ::group, 0]), value
    after = attention(q, k, v, visible(seen)[None, None])
    assert abs(after[:, 0] - before[:, 0]).max() < TOLERANCE
