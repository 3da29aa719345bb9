"""Warm first, switch second."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc
from hypothesis import given
from hypothesis import strategies as st

from tests.router.configs import config
from tests.router.policy.test_tenants import served
from warmlane.internal.v1 import warmer_pb2_grpc
from warmlane.internal.v1.warmer_pb2 import Move, PrepareResponse
from warmlane_router.engines.dispatch import Dispatcher
from warmlane_router.engines.selection import EngineSelector
from warmlane_router.live_config import LiveConfig
from warmlane_router.policy.tenants import Policy
from warmlane_router.policy.transition import Transition
from warmlane_router.warming.client import WarmerClient
from warmlane_router.warming.sample_queue import SampleQueue

READY = {"a", "b"}


def edit(target="a", models="ab", tenants=(), root=(), **web):
    aliases = {"x": dict.fromkeys(models, 0) | {target: 1}}
    return config({"web": web} | dict(tenants), models, aliases=aliases, **dict(root))


def prompt(holder):
    return holder.policy.tenants["web"].system_prompt


def test_a_prompt_waits_for_its_models_but_keys_permissions_and_limits_do_not():
    switch = Transition(edit(system_prompt="old", tenants={"gone": {}}))
    switch.begin(edit(system_prompt="new", max_streams=3), READY)
    assert switch.moves == [Move(tenant="web", model=m, system_prompt="new") for m in "ab"]
    assert (prompt(switch), served(switch.policy, "gone")) == ("old", "INVALID_KEY")
    assert switch.policy.tenants["web"].settings.max_streams == 3
    switch.begin(config({"web": {"system_prompt": "newer", "models": ["b"]}}, "ab"), READY)
    assert switch.moves == [Move(tenant="web", model="b", system_prompt="newer")]
    assert (prompt(switch), served(switch.policy, "web")) == ("old", "b")
    assert served(switch.policy, "web", "a") == "MODEL_NOT_ALLOWED"
    switch.finish_moves()
    assert prompt(switch) == "newer"


def test_an_alias_and_a_default_wait_for_what_the_old_model_has_learned():
    for name, changed in ("x", edit(target="b")), ("", edit(default_model="b")):
        switch = Transition(edit())
        switch.begin(changed, READY)
        assert switch.moves == [Move(tenant="web", model="b", earlier_models=["a"])]
        assert served(switch.policy, "web", name) == "a"
        switch.finish_moves()
        assert served(switch.policy, "web", name) == "b"


def test_a_model_that_never_loads_holds_up_only_its_own_alias():
    def aliased(models, x, y):
        return config({"web": {}}, models, aliases={"x": {x: 1}, "y": {y: 1}})

    switch = Transition(aliased("ab", x="b", y="a"))
    switch.begin(aliased("abc", x="a", y="c"), READY)
    switch.finish_moves()
    assert [served(switch.policy, "web", name) for name in "xy"] == ["a", "a"]


def test_a_new_model_is_loaded_and_then_warmed_while_a_prompt_goes_ahead():
    switch = Transition(edit(models="a"))
    switch.begin(edit(target="b", system_prompt="new"), {"a"})
    assert [move.model for move in switch.moves] == ["a"]
    switch.finish_moves()
    assert (prompt(switch), served(switch.policy, "web", "x")) == ("new", "a")
    switch.advance(READY)
    assert ([m.model for m in switch.moves], served(switch.policy, "web", "x")) == (["b"], "a")
    switch.finish_moves()
    assert served(switch.policy, "web", "x") == "b"


def test_nobody_is_kept_on_a_model_that_is_down_or_removed():
    for wanted, ready in (edit("b", default_model="b"), {"b"}), (edit("b", models="b"), READY):
        switch = Transition(edit())
        switch.begin(wanted, READY)
        switch.advance(ready)
        assert [served(switch.policy, "web", name) for name in ("", "x")] == ["b", "b"]


def test_a_removed_model_stays_only_for_tenants_that_wait_for_a_new_one():
    switch = Transition(config({"any": {}, "narrowed": {}, "moved": {"models": ["b"]}}, "ab"))
    tenants = {"any": {}, "narrowed": {"models": ["a"]}, "moved": {"models": ["x"]}}
    switch.begin(config(tenants, ["a", "slow", "broken"], aliases={"x": {"slow": 1}}), READY)
    assert [served(switch.policy, t, "b") for t in tenants] == ["b", "MODEL_NOT_ALLOWED", "b"]
    switch.advance(READY | {"slow"})
    assert [served(switch.policy, t, "b") for t in tenants] == ["b", *["MODEL_NOT_ALLOWED"] * 2]
    assert [served(switch.policy, t) for t in tenants] == ["a", "a", "slow"]


def test_a_restarted_router_keeps_the_old_routes_but_no_old_key_limit_or_permission():
    switch = Transition(
        config({"web": {}, "gone": {}, "barred": {}}, "a"),
        config({"web": {}, "barred": {"models": ["b"]}}, "abc"),
        config({"web": {"max_streams": 3}, "barred": {}}, "c"),
    )
    for _ in range(2):  # Before its engines link, and after.
        assert [served(switch.policy, "web", name) for name in ("", "a", "b")] == ["a", "a", "b"]
        assert served(switch.policy, "gone") == "INVALID_KEY"
        assert served(switch.policy, "barred", "a") == "MODEL_NOT_ALLOWED"
        assert switch.policy.tenants["web"].settings.max_streams == 3
        switch.advance(READY)
    switch.advance({"c"})
    assert [served(switch.policy, "web", name) for name in ("", "a")] == ["c", "MODEL_NOT_FOUND"]


def test_a_tenant_without_a_cache_has_nothing_to_wait_for():
    switch = Transition(edit())
    switch.begin(edit("b", system_prompt="new", cache="off"), READY)
    assert (switch.moves, prompt(switch), served(switch.policy, "web", "x")) == ([], "new", "b")


def test_only_an_alias_has_standbys():
    rules = Policy.of(edit(default_model="x"))
    standbys = [rules.standbys(rules.tenants["web"], name) for name in ("", "x", "a")]
    assert standbys == [["b"], ["b"], []]


EDITS = st.builds(
    edit,
    target=st.sampled_from("ab"),
    default_model=st.sampled_from("abx"),
    system_prompt=st.sampled_from(["one", "two", "three"]),
    max_streams=st.integers(1, 3),
)


@given(EDITS, st.lists(st.none() | EDITS, max_size=12))
def test_traffic_goes_only_where_it_went_or_was_warmed_and_the_last_edit_wins(last, steps):
    def traffic():
        return {(served(switch.policy, "web", name), prompt(switch)) for name in ("", "x")}

    switch = Transition(last)
    for step in [*steps, None]:
        warm = {(model, prompt(switch)) for model in READY}
        routes = [served(switch.policy, "web", name) for name in ("", "x")]
        if step:
            switch.begin(last := step, READY)
            assert [served(switch.policy, "web", name) for name in ("", "x")] == routes
        else:
            warm |= {(move.model, move.system_prompt) for move in switch.moves}
            switch.finish_moves()
        assert traffic() <= warm
        assert switch.policy.tenants["web"].settings == last.tenants["web"]
    assert switch.policy == Policy.of(last)


class SlowWarmer(warmer_pb2_grpc.WarmerServiceServicer):
    def __init__(self):
        self.calls, self.done, self.cancelled = asyncio.Queue(), asyncio.Event(), asyncio.Event()

    async def Prepare(self, request, context):
        self.calls.put_nowait(request.moves[0].system_prompt)
        try:
            await self.done.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return PrepareResponse()


def live_config(warmer):
    pool = SimpleNamespace(
        models=dict.fromkeys(READY), changed=asyncio.Event(), links=[], unloaded=set()
    )
    dispatcher = Dispatcher(pool, EngineSelector(sample_queue := SampleQueue()))
    return LiveConfig([edit(system_prompt="old")], pool, dispatcher, sample_queue, warmer)


@contextlib.asynccontextmanager
async def with_slow_warmer():
    server, slow = grpc.aio.server(), SlowWarmer()
    warmer_pb2_grpc.add_WarmerServiceServicer_to_server(slow, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with asyncio.timeout(30):
            yield live_config(WarmerClient(f"127.0.0.1:{port}")), slow
    finally:
        await server.stop(None)


async def settled(live):
    while live.problems():
        await asyncio.sleep(0.005)
    return prompt(live)


async def test_a_newer_prompt_cancels_the_warming_and_another_edit_does_not():
    async with with_slow_warmer() as (live, slow):
        live.reload(edit(system_prompt="new"))
        assert await slow.calls.get() == "new"
        live.reload(edit(system_prompt="newer"))
        assert await slow.calls.get() == "newer" and await slow.cancelled.wait()
        live.reload(edit(system_prompt="newer", max_streams=2))
        assert prompt(live) == "old" and "warming a for web, b for web" in live.problems()[0]
        slow.done.set()
        assert await settled(live) == "newer" and slow.calls.empty()
        assert live.policy.tenants["web"].settings.max_streams == 2


async def test_a_warmer_that_never_returns_delays_a_switch_only_until_the_timeout():
    async with with_slow_warmer() as (live, _):
        live.reload(edit(system_prompt="new", root={"warming": {"timeout": "20ms"}}))
        assert (prompt(live), await settled(live)) == ("old", "new")


async def test_without_a_warmer_the_switch_is_at_once():
    live = live_config(warmer=None)
    live.reload(edit(system_prompt="new"))
    assert (prompt(live), live.problems()) == ("new", [])
