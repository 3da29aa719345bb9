import asyncio
import threading

import pytest

from warmlane_common.side_work import SideWork


def unlimited():
    return 1


async def test_a_queue_keeps_its_order_and_holds_up_no_other():
    side_work, release, ended = SideWork(), threading.Event(), []

    async def run(queue, name, job=lambda: None):
        await side_work.run(queue, job, unlimited)
        ended.append(name)

    held = asyncio.gather(run("a", "slow", lambda: release.wait(60)), run("a", "behind"))
    await run("b", "other")
    release.set()
    await held
    assert ended == ["other", "slow", "behind"] and not side_work.queues


async def test_a_job_that_has_begun_is_billed_even_if_it_is_cancelled_or_fails():
    side_work, begun, release, bills = SideWork(), threading.Event(), threading.Event(), []

    def job():
        begun.set()
        release.wait(60)
        raise ValueError

    clock = iter([10, 13]).__next__
    runs = [side_work.run("a", job, lambda: 1000, bills.append, clock) for _ in range(2)]
    running, waiting = map(asyncio.create_task, runs)
    await asyncio.to_thread(begun.wait)
    for task in running, waiting, running:
        task.cancel()
        await asyncio.sleep(0)
    assert waiting.cancelled() and not running.done()
    release.set()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert bills == [3]


async def test_a_queue_rests_until_its_budget_has_paid_or_is_raised():
    side_work, budget = SideWork(), [0.001]
    await side_work.run("a", list, lambda: budget[0], clock=iter([0, 0.2]).__next__)
    second = asyncio.create_task(side_work.run("a", list, unlimited))
    await side_work.run("b", list, unlimited)
    assert not second.done()
    budget[0] = 1
    await asyncio.wait_for(second, 60)
