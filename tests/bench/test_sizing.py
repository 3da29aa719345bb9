import asyncio

from warmlane_bench import loads
from warmlane_bench.sizing import Target, size
from warmlane_bench.targets import Request


def test_whole_engines_are_added_until_the_users_fit():
    sizing = size(Target(users=500, cores=32, engines=2), "sweep", served_users=120, is_limit=True)
    assert (sizing.engines, sizing.cores) == (9, 144) and "need about" in str(sizing)
    assert "at most 8 core" in str(size(Target(users=5, cores=8), "sweep", 120, is_limit=False))


async def test_users_pause_for_the_think_time_on_average_and_send_every_request(monkeypatch):
    pauses = []

    async def pause(_, timeout):
        pauses.append(timeout)
        await asyncio.sleep(0)

    class Server:
        async def stream(self, request, reply):
            pass

    monkeypatch.setattr(asyncio, "wait", pause)
    replies = await loads.closed_loop(Server(), [Request([], 1)] * 1000, users=5, think_seconds=10)
    assert len(replies) == 1000 and 9 < sum(pauses) / len(pauses) < 11
