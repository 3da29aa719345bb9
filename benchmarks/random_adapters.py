"""LoRA adapters with random weights. They cost what trained ones of their rank do."""

from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

Pairs = dict[str, tuple[NDArray[np.float16], NDArray[np.float16]]]


def random_pairs(
    shapes: Mapping[str, tuple[int, int]], seed: int, rank: int = 6, strength: float = 0.1
) -> Pairs:
    """For each matrix's name, its A and B."""
    draws = np.random.default_rng(seed)

    def matrix(rows: int, columns: int, size: float) -> NDArray[np.float16]:
        return (size * draws.standard_normal((rows, columns), np.float32)).astype(np.float16)

    return {
        name: (matrix(rank, columns, columns**-0.5), matrix(rows, rank, strength))
        for name, (rows, columns) in shapes.items()
    }


def write_gguf(path: Path, architecture: str, pairs: Pairs, alpha: float = 6) -> Path:
    """In the form that llama.cpp's converter writes."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, pair in pairs.items():
        for side, matrix in zip("ab", pair, strict=True):
            writer.add_tensor(f"{name}.lora_{side}", matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
