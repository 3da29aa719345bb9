"""The queue of samples, and a warmer that does not take it."""

import asyncio
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from warmlane.internal.v1.warmer_pb2 import Sample
from warmlane_router.warming.client import WarmerClient
from warmlane_router.warming.sample_queue import MOST_BYTES, MOST_SAMPLES, SampleQueue


def sample(tenant="web", size=10, engine=""):
    return Sample(tenant=tenant, request={"prompt": "x" * size}, engine=engine)


def test_it_takes_its_fraction_and_what_recurs_unless_it_is_off():
    sample_queue = SampleQueue(random.Random(0).random)
    assert not sample_queue.wants(recurs=True)
    sample_queue.fraction = 0.25
    assert sum(sample_queue.wants(recurs=False) for _ in range(4000)) == pytest.approx(
        1000, rel=0.1
    )
    assert all(sample_queue.wants(recurs=True) for _ in range(50))


@given(st.lists(st.sampled_from([1] * 40 + [2**18, 2**20]), min_size=60, max_size=150))
def test_it_keeps_as_many_of_the_newest_as_fit(sizes):
    sample_queue, samples = (
        SampleQueue(),
        [sample(size=s, engine=str(n)) for n, s in enumerate(sizes)],
    )
    for each in samples:
        sample_queue.add(each)
    kept = sample_queue.take()

    def fit(newest):
        return len(newest) <= MOST_SAMPLES and sum(s.ByteSize() for s in newest) <= MOST_BYTES

    assert kept == samples[-len(kept) :] and fit(kept)
    assert kept == samples or not fit(samples[-len(kept) - 1 :])
    assert not sample_queue.take()


def test_forgetting_drops_one_tenants_samples():
    sample_queue = SampleQueue()
    for tenant in "aba":
        sample_queue.add(sample(tenant))
    sample_queue.forget("a")
    assert sample_queue.take() == [sample("b")]


async def test_a_dead_warmer_is_logged_once(tmp_path, monkeypatch):
    monkeypatch.setattr("warmlane_router.warming.client._BATCH_SECONDS", 0)
    sample_queue = SampleQueue()
    with capture_logs() as logs:
        sending = asyncio.create_task(
            WarmerClient(f"unix:{tmp_path}/none").send_forever(sample_queue)
        )
        for _ in range(5):
            sample_queue.add(sample())
            while sample_queue._samples:
                await asyncio.sleep(0.001)
            await asyncio.sleep(0.001)
        sending.cancel()
    assert [line["event"] for line in logs] == ["warmer takes no samples"]
