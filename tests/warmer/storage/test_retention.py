import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.warmer.configs import config_of
from warmlane_warmer.storage.prefixes import Key, Prefix, Use, UseMeter
from warmlane_warmer.storage.retention import MAX_PREFIXES, Snapshot, kept, over_budget, room_for

KEY = Key("web", "chat", b"text")
DAY = 86_400


def prefix(name, tenant="web", heat=1.0, used_at=0.0):
    return Prefix(name, Key(tenant, "chat", name.encode()), 100, heat, used_at)


def snapshot(name, size_bytes=10, layout="now"):
    return Snapshot(name, layout, "tokens", size_bytes, 0)


def test_a_prefix_that_only_cools_is_not_in_use():
    meter = UseMeter()
    assert meter.read({KEY: 8}, now=0) == {KEY: 0}
    assert meter.read({KEY: 4}, now=600) == {}
    assert meter.read({KEY: 3}, now=1200) == {KEY: 1200}  # It would have been 2.


def test_a_cold_prefix_that_is_seen_for_the_first_time_is_dated_back():
    assert UseMeter().read({KEY: 0.25, KEY._replace(request=b"other"): 0}, 5000) == {KEY: 3800}


def test_an_engine_that_has_just_started_does_not_cool_a_prefix():
    stored = prefix("a", heat=40).after(Use(KEY, 100, heat=3, at=600))
    assert (stored.heat, stored.used_at) == (20, 600)


def test_an_older_report_does_not_shorten_a_life():
    assert prefix("a", used_at=900).after(Use(KEY, 100, heat=1, at=300)).used_at == 900


def test_prefixes_keep_their_order_long_after_their_heat_is_too_small_for_a_float():
    config = config_of('[warming]\nretention = "30d"', web="disk")
    busy, quiet = prefix("busy", heat=100), prefix("quiet", heat=3)
    assert busy.heat_at(20 * DAY) == 0
    assert kept([quiet, busy], config, 20 * DAY) == [busy, quiet]


@pytest.mark.parametrize(
    ("caches", "days", "stays"),
    [
        ({"web": "disk"}, 6.9, True),
        ({"web": "disk"}, 7.1, False),
        ({"web": "memory"}, 0, True),
        ({"web": "off"}, 0, False),
        ({"other": "disk"}, 0, False),
    ],
)
def test_a_prefix_goes_with_its_time_or_its_tenant(caches, days, stays):
    assert bool(kept([prefix("a")], config_of(**caches), days * DAY)) is stays


def test_one_tenant_cannot_crowd_out_another():
    crowd = [prefix(f"p{index}", heat=10 + index) for index in range(100)]
    survivors = kept([*crowd, prefix("lone", "bot")], config_of(web="disk", bot="disk"), 0)
    assert survivors == [*crowd[::-1][:MAX_PREFIXES], prefix("lone", "bot")]


def test_a_smaller_budget_takes_the_coldest_and_orphans_always_go():
    hot, cold, orphan = snapshots = [snapshot("hot"), snapshot("cold"), snapshot("orphan")]
    ranks = {hot.prefix_id: 5, cold.prefix_id: 1}
    assert over_budget(snapshots, ranks, 100) == [orphan]
    assert over_budget(snapshots, ranks, 15) == [orphan, cold]


def test_a_snapshot_displaces_only_much_colder_ones_and_those_that_no_engine_can_load():
    ranks = {"new": 5, "similar": 4.5, "cold": 1, "hot": 9}

    def victims(other):
        return room_for(snapshot("new"), [other], ranks, {"now"}, budget_bytes=15)

    assert victims(snapshot("cold")) == [snapshot("cold")]
    assert victims(snapshot("similar")) is None
    assert victims(snapshot("hot", layout="old")) == [snapshot("hot", layout="old")]
    assert victims(snapshot("hot", size_bytes=5, layout="old")) == []


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 60), st.sampled_from(["now", "old"]))))
def test_snapshots_never_pass_the_budget(offers):
    ranks, held = {str(rank): rank for rank in range(10)}, []
    for rank, size_bytes, layout in offers:
        new = snapshot(str(rank), size_bytes, layout)
        if (victims := room_for(new, held, ranks, {"now"}, 100)) is not None:
            held = [s for s in held if s not in victims] + [new]
        assert sum(s.size_bytes for s in held) <= 100
        assert len({s[:2] for s in held}) == len(held)
