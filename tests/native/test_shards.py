import os
import threading
from collections import Counter

import numpy as np
import pytest

from native import compile as native
from tests.native import tiny_models
from tests.native.builds import HERE
from tests.native.test_models import logits_of_three_sequences
from warmlane_engine.backend.kernels import memory


@pytest.fixture(scope="module")
def spy(builds):
    return builds.program_on_graphs(HERE / "shards.cpp")


@pytest.mark.parametrize(
    ("threads", "shards", "rows"), [(2, 2, 64), (7, 2, 37), (64, 4, 301), (8, 4, 5)]
)
def test_each_panel_is_read_by_its_own_shards_threads_alone(spy, threads, shards, rows):
    reads = [
        line.split() for line in native.run([spy, *map(str, (threads, shards, rows))]).splitlines()
    ]
    assert all(int(thread) * shards // threads == int(region) for _, thread, region, _ in reads)
    assert len({region for _, _, region, _ in reads}) == min(shards, -(-rows // 4))
    products = Counter(offset for what, _, _, offset in reads if what == "multiply")
    assert list(products.values()) == [3] * -(-rows // 4)  # 200 tokens are three batches.
    assert len(reads) - products.total() == 200


@pytest.mark.parametrize("architecture", ["qwen3", "gpt-oss"])
@pytest.mark.parametrize("shards", [2, 5])  # The second has fewer threads than shards.
def test_shards_give_the_very_same_logits(best_kernels, architecture, shards, tmp_path):
    path = tiny_models.write(tmp_path / "tiny.gguf", architecture)
    whole = logits_of_three_sequences(path)
    memory.divide_into_shards([set()] * shards)
    try:
        assert np.array_equal(logits_of_three_sequences(path), whole)
    finally:
        memory.divide_into_shards([set()])


def test_a_thread_moves_to_the_cpus_of_its_shard(best_kernels, tmp_path):
    path, cpu, masks = (
        tiny_models.write(tmp_path / "tiny.gguf", "qwen3"),
        max(os.sched_getaffinity(0)),
        [],
    )

    def compute():
        logits_of_three_sequences(path)
        masks.append(os.sched_getaffinity(0))

    memory.divide_into_shards([{cpu}, set()])
    (thread := threading.Thread(target=compute)).start()
    thread.join()
    memory.divide_into_shards([set()])
    assert masks == [{cpu}]
