"""Times single products and attention, on whichever kernels are active."""

import ctypes
import time

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from warmlane_engine.backend.kernels.ggml import Graph

WIDTH = 2048
_HEADS, _KV_HEADS, _HEAD_SIZE = 32, 8, 128
_FIRST = ctypes.c_int64(1), ctypes.c_size_t(0)  # Keeping one result lets the rest share memory.


def matrix_bytes(type_name: str, rows: int) -> int:
    columns, size = GGML_QUANT_SIZES[Type[type_name]]
    return rows * WIDTH // columns * size


def product_seconds(
    type_name: str,
    batches: tuple[int, ...],
    threads: int,
    rows: int,
    matrices: int = 1,
    repack: bool = True,
) -> list[float]:
    """For each number of tokens, the time to multiply them by all the matrices in turn."""
    blocks = _random_blocks(type_name, rows)
    seconds = []
    with Graph(threads) as owner:
        shape = rows, WIDTH
        weights = [owner.weights(Type[type_name], shape, blocks, repack) for _ in range(matrices)]
        for tokens in batches:
            with Graph(threads) as graph:
                # Each product gets its own view of the inputs, so each has to quantize them.
                inputs = graph.tensor(_normal(tokens, WIDTH))
                for matrix in weights:
                    product = graph.op("mul_mat", matrix, graph.op("view_tensor", inputs))
                    graph.add_output(graph.op("cont", graph.op("view_1d", product, *_FIRST)))
                seconds.append(_best_seconds(graph))
    return seconds


def attention_seconds(tokens: int, cells: int, threads: int) -> float:
    with Graph(threads) as graph:

        def by_head(count: int, heads: int, dtype: type[np.floating]) -> object:
            stored = graph.tensor(_normal(count, heads, _HEAD_SIZE).astype(dtype))
            return graph.op("permute", stored, 0, 2, 1, 3)

        queries = by_head(tokens, _HEADS, np.float32)
        keys, values = (by_head(cells, _KV_HEADS, np.float16) for _ in range(2))
        causal = np.where(np.tri(tokens, cells, cells - tokens), 0, -np.inf).astype(np.float16)
        inputs = queries, keys, values, graph.tensor(causal)
        graph.add_output(graph.op("flash_attn_ext", *inputs, _HEAD_SIZE**-0.5, 0.0, 0.0))
        return _best_seconds(graph)


def _best_seconds(graph: Graph) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        graph.run()
        times.append(time.perf_counter() - start)
    return min(times)


def _normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _random_blocks(type_name: str, rows: int) -> NDArray[np.uint8]:
    """Bytes in this range decode to ordinary, finite numbers wherever a block stores a scale."""
    return np.random.default_rng(0).integers(0x30, 0x40, matrix_bytes(type_name, rows), np.uint8)
