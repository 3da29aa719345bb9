"""Measures each weight type's divergence from F16, on our kernels and on the stock ones."""

import ctypes
import os
import tempfile
from pathlib import Path
from typing import Annotated

import llama_cpp
import numpy as np
import typer
from numpy.typing import NDArray

from warmlane_bench.prose import Prose
from warmlane_common.config.schema import LimitSettings
from warmlane_common.machine import usable_cores, usable_memory_bytes
from warmlane_engine.backend import native_log
from warmlane_engine.backend.context import Context
from warmlane_engine.backend.kernels import library
from warmlane_engine.backend.kernels.library import STOCK_KERNELS, Kernels
from warmlane_engine.backend.model import Model
from warmlane_engine.data.plan import Chunk, Plan
from warmlane_engine.limits import resolve_limits
from warmlane_engine.models.pull import pull

_FILE_TYPES = {
    "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
    "Q5_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q5_0,
    "Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "MXFP4": llama_cpp.LLAMA_FTYPE_MOSTLY_MXFP4_MOE,
    "Q4_K": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_S,
    "Q5_K": llama_cpp.LLAMA_FTYPE_MOSTLY_Q5_K_S,
    "Q6_K": llama_cpp.LLAMA_FTYPE_MOSTLY_Q6_K,
}
_CHUNK_TOKENS = 128


def main(
    model: Annotated[str, typer.Argument(help="As for `warmlane pull`, at F16.")],
    types: Annotated[list[str] | None, typer.Argument(help=" ".join(_FILE_TYPES))] = None,
    tokens: Annotated[int, typer.Option(min=1)] = 1024,
) -> None:
    """K-quants need a model whose rows are multiples of 256."""
    source, threads = pull(model), usable_cores()
    text = english(source, tokens)
    exact = log_probabilities(source, text, threads)
    for kind in types or _FILE_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            _quantize_every_matrix(source, path := Path(folder, "model.gguf"), kind)
            figures = {}
            for kernels in STOCK_KERNELS, *map(Kernels, library.instruction_sets()):
                library.activate(kernels, threads)
                figures[kernels.name] = divergence(exact, log_probabilities(path, text, threads))
        stock = figures.pop(STOCK_KERNELS.name)
        ratios = ", ".join(f"{name} {value / stock:.3f}x" for name, value in figures.items())
        print(f"{kind}: KL divergence {stock:.5f} on stock kernels; {ratios}", flush=True)


def english(path: Path, count: int) -> list[int]:
    with Model(path, load="vocabulary") as model:
        return model.vocabulary().encode(Prose().take(count))[:count]


def log_probabilities(path: Path, tokens: list[int], threads: int) -> NDArray[np.float64]:
    """Returns the log-probability of every possible next token, after each of `tokens`."""
    rows = []
    with Model(path, load="weights") as model:
        settings = LimitSettings(max_batch_total_tokens=max(len(tokens), 256))
        limits = resolve_limits(settings, model.shape(), usable_memory_bytes())
        with Context(model, limits, threads) as context:
            for start in range(0, len(tokens), _CHUNK_TOKENS):
                some = tokens[start : start + _CHUNK_TOKENS]
                plan = Plan(passes=[[Chunk(0, 0, start, some, logits=len(some))]])
                rows.append(context.run(plan).rows[0])
    logits = np.concatenate(rows, dtype=np.float64)
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits


def divergence(exact: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    return float((np.exp(exact) * (exact - other)).sum(1).mean())


def _quantize_every_matrix(source: Path, target: Path, kind: str) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.pure = _FILE_TYPES[kind], True
    paths = os.fsencode(source), os.fsencode(target)
    if llama_cpp.llama_model_quantize(*paths, ctypes.byref(params)):
        raise RuntimeError(native_log.take_cause())


if __name__ == "__main__":
    typer.run(main)
