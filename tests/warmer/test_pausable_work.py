import asyncio

import pytest

from warmlane_warmer.pausable_work import PausableWork


async def test_work_that_is_paused_cleans_up_and_then_starts_over_on_what_is_left():
    work, prompts, disk = PausableWork(), ["erased", "kept"], []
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

    saving = asyncio.create_task(work.run(save))
    await begun.wait()
    async with work.pause():
        assert not disk
        finish.set()
        for _ in range(10):
            await asyncio.sleep(0)
        assert not disk
        prompts.remove("erased")
    await saving
    assert disk == ["kept"]


async def test_cancelling_the_caller_ends_the_work_for_good():
    begun, ends = asyncio.Event(), []

    async def endless():
        begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            ends.append("ended")

    work = asyncio.create_task(PausableWork().run(endless))
    await begun.wait()
    work.cancel()
    with pytest.raises(asyncio.CancelledError):
        await work
    assert ends == ["ended"]
