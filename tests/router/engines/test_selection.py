"""Affinity and the queue of samples, as the dispatcher uses them."""

from tests.router.engines.test_dispatch import (
    LENGTH,
    MANUAL,
    Router,
    leave_no_request_waiting,  # noqa: F401 - it is used by being here.
)


def sequences(router):
    return [engine.sequences for engine in router.engines]


async def test_a_burst_on_a_new_prefix_lands_together_and_a_flood_spreads_with_its_budget():
    router = Router("chat@1 chat@1 chat@1", web={"threads": 3, "max_threads": 3})
    for number in range(6):
        await router.ask(prompt=f"{MANUAL} {number}")
    assert sequences(router) == [6, 0, 0] and router.engines[0].shares["web"].max_threads == 3
    for number in range(54):
        await router.ask(prompt=f"{MANUAL} {number}")
    assert sequences(router) == [20, 20, 20]
    assert [engine.shares["web"].max_threads for engine in router.engines] == [1, 1, 1]
    await router.step(LENGTH)


async def test_a_prefix_returns_to_its_engine_until_that_has_restarted():
    router = Router("chat@1 chat@1")
    await router.ask()
    for expected in [1, 1], [0, 1]:
        await router.ask(prompt=MANUAL)
        assert sequences(router) == expected
        await router.step(LENGTH)
    router.engines[1].die()
    router.engines[1].restart()
    await router.ask(prompt=MANUAL)
    assert sequences(router) == [1, 0]
    await router.step(LENGTH)


async def test_a_prefix_does_not_follow_its_engine_once_its_adapter_has_been_replaced():
    router = Router("chat@1 chat@1")
    await router.ask()
    await router.ask(prompt=MANUAL)
    assert sequences(router) == [1, 1]
    await router.step(LENGTH)
    for engine in router.engines:
        engine.models["chat"].digest = "sha256:new"
    await router.ask(prompt=MANUAL)
    assert sequences(router) == [1, 0]
    await router.step(LENGTH)


async def test_a_prefix_that_recurs_is_offered_if_there_is_somewhere_to_replay_it():
    async def offers(engines, standbys=(), **web):
        router = Router(engines, web=web)
        router.sample_queue.fraction = 0.01
        for _ in range(2):
            await router.ask(prompt=MANUAL, standbys=standbys)
        first = router.engines[0]
        assert {s.uncached for _, s, _ in first.open.values()} == {web.get("cache") == "off"}
        await router.step(LENGTH)
        samples = router.sample_queue.take()
        assert all((s.engine, s.request.prompt) == (first.address, MANUAL) for s in samples)
        return [list(sample.models) for sample in samples]

    assert await offers("chat@1 chat@1") == [["chat"]]
    assert await offers("chat@1", standbys=["next"]) == [["chat", "next"]]
    assert await offers("chat@1 other@1") == await offers("chat@1 chat@1", cache="off") == []
