"""Calls of attention as llama.cpp could make them."""

import numpy as np
from hypothesis import strategies as st

from tests.native.references import HIDDEN

TOLERANCE = 5e-5  # On results of about 1.


def tensors(rng, tokens, cells, group=3, kv_heads=2, sizes=(64, 64), slices=1, streams=1):
    q = rng.normal(size=(slices, group * kv_heads, tokens, sizes[0])).astype(np.float32)
    k, v = (rng.normal(size=(streams, kv_heads, cells, size)).astype(np.float16) for size in sizes)
    return q, k, v


def visible(where):
    return np.where(where, 0, HIDDEN).astype(np.float16)


def any_call(sizes):
    """The arguments of `references.attention`. `sizes` are those of a key and a value."""
    return st.builds(_call, st.integers(0, 10**6), st.sampled_from(sizes))


def _call(seed, sizes):
    rng = np.random.default_rng(seed)
    tokens, cells = rng.integers(1, rng.choice([3, 10, 70])), rng.integers(1, 300)
    group, kv_heads = [(1, 5), (2, 2), (3, 3), (4, 1), (7, 2), (32, 1)][rng.integers(6)]
    slices, listed = rng.integers(1, 4), rng.integers(2)
    q, k, v = tensors(rng, tokens, cells, group, kv_heads, sizes, slices, 1 if listed else slices)
    lists = rng.integers(-1, cells, (slices, 1 + cells // 2), np.int32) if listed else None
    seen = _seen(rng, slices, tokens, lists.shape[1] if listed else cells)
    if listed:
        seen &= lists[:, None, None] >= 0
    mask = visible(seen) + (rng.choice([0, 0, 1]) * rng.normal(size=seen.shape)).astype(np.float16)
    sinks = rng.normal(size=q.shape[1], scale=3).astype(np.float32) if rng.integers(2) else None
    return q, k, v, mask, lists, sinks, sizes[0] ** -0.5, float(rng.choice([0, 0, 2]))


def _seen(rng, slices, tokens, columns):
    if rng.integers(2):  # One prompt, perhaps in a sliding window.
        last, window = columns - tokens, rng.choice([columns, 40])
        seen = np.tri(tokens, columns, last, bool) & ~np.tri(tokens, columns, last - window, bool)
        return np.tile(seen, (slices, 1, 1, 1))
    # A column is one sequence's, or everybody's, or nobody's. Tokens lie together by sequence.
    sequences = rng.choice([1, 2, 16])
    owners = rng.integers(-2, sequences, (slices, 1, 1, columns))
    seen = (owners == np.sort(rng.integers(0, sequences, tokens))[:, None]) | (owners == -1)
    return seen & (rng.random(seen.shape) < rng.choice([0.9, 1]))
