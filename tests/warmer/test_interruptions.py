import asyncio

import pytest

from warmlane_warmer.interruptions import Interruptions


async def test_work_that_is_paused_cleans_up_and_then_starts_over_on_what_is_left():
    interruptions, prompts, disk = Interruptions(), ["erased", "kept"], []
    begun, finish = asyncio.Event(), asyncio.Event()

    async def save():
        disk[:] = prompts
        begun.set()
        try:
            await finish.wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            disk.clear()
            raise

    work = asyncio.create_task(interruptions.run(save))
    await begun.wait()
    async with interruptions.pause():
        assert not disk
        finish.set()
        for _ in range(10):
            await asyncio.sleep(0)
        assert not disk
        prompts.remove("erased")
    await work
    assert disk == ["kept"]


async def test_cancelling_the_caller_ends_the_work_for_good():
    begun, ends = asyncio.Event(), []

    async def endless():
        begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            ends.append("ended")

    work = asyncio.create_task(Interruptions().run(endless))
    await begun.wait()
    work.cancel()
    with pytest.raises(asyncio.CancelledError):
        await work
    assert ends == ["ended"]
