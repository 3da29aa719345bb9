"""Random weights, and the plain definitions that the kernels are held to."""

import contextlib

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from warmlane_engine.backend.kernels import library

HIDDEN = -np.inf
# Where a block's F16 scales lie.
_SCALES = {"Q4_0": [0], "Q5_0": [0], "Q8_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def block_columns(kind):
    return 256 if kind.endswith("_K") else 32


def random_blocks(rng, kind, rows, columns, byte=None):
    """Random bytes, or that one throughout, with ordinary numbers for scales."""
    if kind == "F16":
        return rng.normal(size=(rows, columns)).astype(np.float16).view(np.uint8)
    width, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (rows, columns // width, size), np.uint8)
    if byte is not None:
        blocks[:] = byte
    if kind == "MXFP4":
        blocks[..., 0] = rng.integers(120, 128, blocks.shape[:2])
    for at in _SCALES.get(kind, []):
        scales = rng.normal(size=(*blocks.shape[:2], 1), scale=0.01).astype(np.float16)
        blocks[..., at : at + 2] = scales.view(np.uint8)
    return blocks.reshape(rows, -1)


def dequantized(kind, blocks):
    return gguf.dequantize(blocks, Type[kind]).astype(float)


def multiplied(kind, blocks, instruction_set):
    """The weights as a product takes them. With VNNI, Q4_K's code * factor is a multiple of 4."""
    if kind != "Q4_K" or "vnni" not in instruction_set:
        return dequantized(kind, blocks)
    whole = blocks.reshape(-1, 144).copy()
    scales = whole[:, :2].copy().view(np.float16).astype(float)
    whole[:, :4] = np.array([1, 0], np.float16).view(np.uint8)
    products = dequantized(kind, whole)
    change = scales * ((products + 2) // 4 * 4 - products)
    return dequantized(kind, blocks) + change.reshape(len(blocks), -1)


def whole_activations(rng, *shape):
    """Eight bits hold these exactly, so their products have no rounding to allow for."""
    values = rng.integers(-55, 56, shape).astype(np.float32)
    values[..., 5::32] = rng.choice([-127, 127], values[..., 5::32].shape)
    return values * 2.0 ** rng.integers(-8, 8, (*shape[:-1], 1)).astype(np.float32)


def assert_is_product(results, activations, weights):
    tolerance = 2e-6 * (abs(activations) @ abs(weights).T) + 1e-30
    assert (abs(results - activations @ weights.T) <= tolerance).all()


def attention(q, k, v, mask, cell_lists=None, sinks=None, scale=1.0, cap=0.0):
    """Axes are slice, head, token or cell, and dimension. The result has token before head."""
    k, v = (np.repeat(cache.astype(float), q.shape[1] // cache.shape[1], 1) for cache in (k, v))
    if cell_lists is not None:
        k, v = (np.stack([cache[0][:, cells] for cells in cell_lists]) for cache in (k, v))
    scores = scale * q @ k.swapaxes(2, 3)
    scores = (cap * np.tanh(scores / cap) if cap else scores) + mask
    sink = HIDDEN if sinks is None else sinks[:, None, None]
    highest = np.maximum(scores.max(-1, keepdims=True, initial=-1e30), sink)
    weights = np.exp(scores - highest)
    total = weights.sum(-1, keepdims=True) + np.exp(sink - highest)
    return (weights @ v / np.maximum(total, 1e-30)).swapaxes(1, 2)


@contextlib.contextmanager
def stock_kernels():
    before = library.active()
    library.activate(library.STOCK_KERNELS)
    try:
        yield
    finally:
        library.activate(before)
