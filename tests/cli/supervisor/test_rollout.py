from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from warmlane_cli.supervisor.restart import restart_delay
from warmlane_cli.supervisor.rollout import (
    Changes,
    Engine,
    EngineSpec,
    Phase,
    decide,
    held_names,
    wanted_engines,
)
from warmlane_common.config.schema import Config, LimitSettings
from warmlane_common.machine import Topology

OLD, NEW, NEWER = (
    EngineSpec("chat", source, LimitSettings()) for source in ("old", "new", "newer")
)
CODE = EngineSpec("code", "code", LimitSettings())
NOTHING = Changes(start=[], drain=[])


def loading(spec):
    return Engine(spec, Phase.LOADING)


def serving(spec):
    return Engine(spec, Phase.SERVING)


def changes(wanted, failed=(), held=(), **engines):
    return decide(wanted, failed, held, engines)


def test_an_added_model_starts_and_the_others_are_left_alone():
    assert changes({OLD: 1, CODE: 2}, a=serving(OLD)) == Changes([CODE, CODE], [])


def test_a_changed_model_is_drained_once_all_its_new_engines_serve():
    assert changes({NEW: 2}, a=serving(OLD)) == Changes([NEW, NEW], [])
    assert changes({NEW: 2}, a=serving(OLD), b=serving(NEW), c=loading(NEW)) == NOTHING
    assert changes({NEW: 2}, a=serving(OLD), b=serving(NEW), c=serving(NEW)) == Changes([], ["a"])


def test_a_failed_change_is_undone_and_not_tried_again():
    assert changes({NEW: 2}, [NEW], a=serving(OLD), b=serving(NEW)) == Changes([], ["b"])
    assert changes({NEW: 2}, [NEW], a=serving(OLD)) == NOTHING


def test_a_failed_extra_engine_leaves_the_first_serving():
    assert changes({OLD: 2}, [OLD], a=serving(OLD)) == NOTHING


def test_a_failed_model_does_not_hold_up_another():
    assert changes({NEW: 1, CODE: 1}, [CODE], a=serving(OLD), b=serving(NEW)) == Changes([], ["a"])


def test_a_removed_model_stays_while_it_is_held_and_no_failure_keeps_it_longer():
    assert changes({CODE: 1}, held=["chat"], a=serving(OLD), b=loading(CODE)) == NOTHING
    assert changes({CODE: 1}, [CODE], held=["chat"], a=serving(OLD)) == NOTHING
    assert changes({CODE: 1}, [CODE], a=serving(OLD)) == Changes([], ["a"])
    assert changes({CODE: 1}, a=serving(OLD), b=serving(CODE)) == Changes([], ["a"])


def test_a_routed_name_is_held_until_the_config_gives_it_an_engine_that_is_up():
    adapter = {"base": "chat", "adapter": "a"}
    config = Config(models={"chat": {"source": "x/a"}, "legal": adapter, "own": {"source": "x/b"}})
    routed = ["chat", "legal", "own", "removed"]
    assert held_names(config, routed, up={"chat", "removed"}) == {"own", "removed"}
    assert held_names(config, routed[:3], up={"own"}) == {"chat", "legal"}


def test_a_further_edit_abandons_a_load():
    assert changes({NEWER: 1}, a=serving(OLD), b=loading(NEW)) == Changes([NEWER], ["b"])
    assert changes({OLD: 1}, a=serving(OLD), b=loading(NEW)) == Changes([], ["b"])


def test_a_lower_count_gives_up_engines_that_do_not_serve_yet():
    assert changes({OLD: 1}, a=loading(OLD), b=serving(OLD)) == Changes([], ["a"])


def test_a_draining_engine_does_not_count():
    assert changes({OLD: 1}, a=Engine(OLD, Phase.DRAINING)) == Changes([OLD], [])


def test_only_the_source_and_the_limits_make_a_model_another():
    def spec(**table):
        config = Config(models={"chat": {"source": "x/a"} | table})
        return next(iter(wanted_engines(config, Topology(cores=2), None)))

    assert spec() == spec(engines=2) == spec(max_waiting_tokens=20)
    assert spec(source="x/b") != spec() != spec(max_waiting_tokens=21)


CONFIGS = st.lists(
    st.tuples(st.sampled_from([OLD, NEW, NEWER, CODE]), st.integers(1, 3)),
    min_size=1,
    unique_by=lambda item: item[0].name,
).map(dict)


@given(st.lists(st.one_of(CONFIGS, st.sampled_from(["loads", "fails"])), max_size=30), CONFIGS)
def test_no_edit_or_failure_leaves_a_model_unserved_and_the_last_config_is_reached(events, last):
    engines, wanted, failed, addresses = {}, last, set(), iter(range(1000))

    def served():
        return {engine.spec.name for engine in engines.values() if engine.phase is Phase.SERVING}

    for event in [*events, last, *["loads"] * 6]:
        first = next((a for a, e in engines.items() if e.phase is Phase.LOADING), None)
        if isinstance(event, dict):
            wanted, failed = event, set()
        elif first is not None and event == "loads":
            engines[first] = serving(engines[first].spec)
        elif first is not None:
            failed.add(engines.pop(first).spec)
        before = served() & {spec.name for spec in wanted}
        step = decide(wanted, failed, (), engines)
        engines = {address: e for address, e in engines.items() if address not in step.drain}
        engines |= {next(addresses): loading(spec) for spec in step.start}
        assert before <= served()
    assert Counter(engines.values()) == {serving(spec): count for spec, count in last.items()}


def test_restarts_slow_down_until_a_service_has_served_for_a_while():
    delays = [0]
    for _ in range(9):
        delays.append(restart_delay(delays[-1], served_seconds=5))
    assert delays[1:] == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert restart_delay(30, served_seconds=60) == 0.25
