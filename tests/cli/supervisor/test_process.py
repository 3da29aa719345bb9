"""Which children `up` takes for frozen."""

import asyncio
import signal
import time

import pytest

from warmlane_cli.supervisor.process import spawn, until_frozen

CHECK_SECONDS = 0.04
ANSWERING = "from warmlane_common.lifecycle import exit_with_supervisor\nexit_with_supervisor()\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr("warmlane_cli.supervisor.process._CHECK_SECONDS", CHECK_SECONDS)

    def start(program):
        (tmp_path / "program.py").write_text(program)
        return spawn(module="program", env={"PYTHONPATH": str(tmp_path)})

    return start


async def is_spared(watch):
    return not (await asyncio.wait([watch], timeout=15 * CHECK_SECONDS))[0]


async def read_all(child):
    return [line async for line in child.lines()]


@pytest.mark.parametrize(
    "program",
    [ANSWERING + "import time\ntime.sleep(600)", "while True: pass"],
    ids=["waiting for a disk", "too busy to answer"],
)
async def test_a_child_is_spared_until_it_is_stopped(start, program):
    async with start(program) as child:
        reading = asyncio.create_task(read_all(child))
        watch = asyncio.create_task(until_frozen(child))
        assert await is_spared(watch)
        child.signal(signal.SIGSTOP)
        await asyncio.wait_for(watch, 60)
    assert await reading == []


async def test_a_machine_that_slept_has_frozen_nobody(start):
    async with start(ANSWERING + "import time\ntime.sleep(600)") as child:
        reading = asyncio.create_task(read_all(child))
        watch = asyncio.create_task(until_frozen(child))
        await asyncio.sleep(2 * CHECK_SECONDS)
        child.signal(signal.SIGSTOP)
        time.sleep(12 * CHECK_SECONDS)  # We stand still too, and wake first.
        await asyncio.sleep(2 * CHECK_SECONDS)
        child.signal(signal.SIGCONT)
        assert await is_spared(watch)
        watch.cancel()
    await reading


@pytest.mark.parametrize("hang", ["time.sleep(600)", "while True: pass"])
async def test_a_child_whose_loop_hangs_is_frozen(start, hang):
    program = f"""{ANSWERING}import asyncio, time
from warmlane_common import lifecycle
async def serve():
    told = asyncio.Event()
    lifecycle.follow_orders(lambda _: told.set())
    await told.wait()
    {hang}
asyncio.run(serve())
"""
    async with start(program) as child:
        reading = asyncio.create_task(read_all(child))
        watch = asyncio.create_task(until_frozen(child))
        assert await is_spared(watch)
        child.send({})
        await asyncio.wait_for(watch, 60)
    await reading
