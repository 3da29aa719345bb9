"""Which pages of an engine's weights and KV cells are resident, and whose they are."""

import numpy as np
import psutil
import pytest

from tests.native import tiny_models
from tests.native.references import stock_kernels
from tests.native.test_models import logits_of_three_sequences
from warmlane_common.config.schema import LimitSettings
from warmlane_engine.backend.context import Context
from warmlane_engine.backend.kernels import memory
from warmlane_engine.backend.model import Model
from warmlane_engine.data.plan import Chunk, Drop, Plan
from warmlane_engine.limits import resolve_limits


def resident_bytes():
    return psutil.Process().memory_info().rss


def test_cells_take_memory_only_while_they_are_used(best_kernels, model_path):
    def read(slot, start, count):
        chunk = Chunk(slot, slot, start, list(range(100 + start, 100 + start + count)), 1)
        return context.run(Plan(passes=[[chunk]])).rows[slot]

    with Model(model_path, load="weights") as model:
        limits, before = (
            resolve_limits(LimitSettings(), shape := model.shape(), 10**10),
            resident_bytes(),
        )
        with Context(model, limits, threads=2) as context:
            assert resident_bytes() - before < limits.max_batch_total_tokens * shape.cell_bytes / 5
            read(0, 0, 50), read(1, 0, 500), read(2, 0, 50)
            expected = read(2, 50, 1)
            context.run(Plan([Drop(1, 0), Drop(2, 50)]))
            before = resident_bytes()
            context.release_free_cells()
            assert before - resident_bytes() > 450 * shape.cell_bytes
            for slot in 0, 2:
                assert abs(read(slot, 50, 1) - expected).max() < 0.5
            context.run(Plan([Drop(0, 0), Drop(2, 0)]))
            before = resident_bytes()
            context.release_free_cells()
            assert before - resident_bytes() > 90 * shape.cell_bytes


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3", "lfm2", "mamba"])
def test_releasing_free_cells_changes_no_logit(best_kernels, architecture, tmp_path):
    path = tiny_models.write(tmp_path / "tiny.gguf", architecture)
    released = logits_of_three_sequences(path, between_steps=Context.release_free_cells)
    assert np.array_equal(released, logits_of_three_sequences(path))


def test_a_second_model_computes_from_the_panels_that_the_first_packed(best_kernels, tmp_path):
    path, logits = tiny_models.write(tmp_path / "tiny.gguf", "qwen3moe"), []
    for _ in range(2):
        with memory.shared_panels(tmp_path / "shared", "digest"):
            logits.append(logits_of_three_sequences(path))
    assert all(np.array_equal(each, logits_of_three_sequences(path)) for each in logits)
    packed = max((tmp_path / "shared").iterdir(), key=lambda file: file.stat().st_size)
    packed.write_bytes(bytes(packed.stat().st_size))
    with memory.shared_panels(tmp_path / "shared", "digest"):
        assert not logits_of_three_sequences(path).any()


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3", "gpt-oss"])
def test_8_bit_cells_give_the_logits_that_they_do_on_stock_kernels(
    best_kernels, architecture, tmp_path
):
    path = tiny_models.write(tmp_path / "tiny.gguf", architecture)
    with stock_kernels():
        expected = logits_of_three_sequences(path, kv_type="q8_0")
    error = abs(logits_of_three_sequences(path, kv_type="q8_0") - expected)
    assert 0 < error.mean() < 0.02 * expected.std()
