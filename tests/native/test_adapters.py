import contextlib

import numpy as np
import pytest

from benchmarks import random_adapters
from tests.native import tiny_models
from warmlane_common.config.schema import LimitSettings
from warmlane_engine.backend.context import Context
from warmlane_engine.backend.kernels.adapters import NativeAdapter, pack
from warmlane_engine.backend.model import Model
from warmlane_engine.data.plan import Chunk, Plan
from warmlane_engine.limits import resolve_limits
from warmlane_engine.models import adapter_files

ADAPTED = "attn_q", "attn_v", "attn_output", "ffn_up", "ffn_down", "in_proj", "ssm_out"
# Lengths of chunks. The last step has more tokens than llama.cpp puts into one graph.
STEPS = (70, 5, 21), (1, 1, 1), (1, 9, 1), (4, 4, 4), (300, 1, 290)


@pytest.mark.parametrize(("rank", "tokens"), [(1, 1), (6, 3), (64, 4)])
def test_the_kernel_adds_the_product_of_both_matrices(driver, rank, tokens):
    ((a, b),) = random_adapters.random_pairs({"m": (48, 80)}, 0, rank).values()
    inputs, outputs = (
        np.random.default_rng(n).normal(size=(tokens, n)).astype("f") for n in (80, 48)
    )
    packed = pack(a, b)
    results = driver.run(
        "low_rank", [48, 80, len(packed[0]), 0.5, tokens], [*packed, inputs, outputs]
    )
    assert abs(results - (outputs + 0.5 * inputs @ (b.astype(float) @ a).T).ravel()).max() < 1e-5


@contextlib.contextmanager
def loaded(path):
    with Model(path, load="weights") as model:
        limits = resolve_limits(LimitSettings(max_batch_total_tokens=1024), model.shape(), 10**10)
        with Context(model, limits, threads=3) as context:
            yield model, context


def logits(context, adapter_of):
    """For each slot in `adapter_of`, the logits of all its steps."""
    rows, starts = {slot: [] for slot in adapter_of}, dict.fromkeys(adapter_of, 0)
    for step, lengths in enumerate(STEPS):
        chunks = []
        for slot, adapter in adapter_of.items():
            tokens = np.random.default_rng([step, slot]).integers(0, 300, lengths[slot]).tolist()
            chunks.append(
                Chunk(slot, slot, starts[slot], tokens, min(2, len(tokens)), adapter=adapter)
            )
            starts[slot] += len(tokens)
        for slot, own in context.run(Plan(passes=[chunks])).rows.items():
            rows[slot].append(own)
    return {slot: np.concatenate(own) for slot, own in rows.items()}


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3", "gpt-oss", "lfm2", "mamba"])
def test_each_sequence_of_a_mixed_pass_gets_the_logits_of_its_own_merged_model(
    best_kernels, architecture, tmp_path
):
    shapes = {
        n: s
        for n, s in tiny_models.tensors(architecture)
        if n.split(".")[-2] in ADAPTED and len(s) == 2
    }
    pairs = [
        random_adapters.random_pairs(shapes, 0),
        {},
        random_adapters.random_pairs(dict([*shapes.items()][1:]), 1),
    ]
    with loaded(tiny_models.write(tmp_path / "base.gguf", architecture)) as (model, context):
        files = [
            random_adapters.write_gguf(tmp_path / f"{n}.gguf", architecture, p)
            for n, p in enumerate(pairs)
        ]
        first, last = (NativeAdapter(f.name, adapter_files.read(f, model)) for f in files[::2])
        mixed = logits(context, {0: first, 1: None, 2: last})
    for slot, own in enumerate(pairs):
        changes = {name: b.astype("f") @ a for name, (a, b) in own.items()}
        with loaded(tiny_models.write(tmp_path / "merged.gguf", architecture, changes)) as (
            _,
            merged,
        ):
            expected = logits(merged, dict.fromkeys(range(3)))
        assert abs(mixed[slot] - expected[slot]).max() < 0.03 * expected[slot].std()
        assert abs(mixed[slot - 1 if slot else 1] - expected[slot - 1 if slot else 1]).max() > 0.3
