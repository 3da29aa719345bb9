from warmlane_cli.supervisor.demand import Demand
from warmlane_cli.supervisor.failures import Failures


class Machine:
    """Has room for two of its three models, each of which is unloaded after a minute."""

    def __init__(self):
        self.demand = Demand()
        self.demand.configure(dict.fromkeys("abc", 60))
        self.at(0)

    def at(self, now, used="", serving="abc"):
        for model in used:
            self.demand.note_use(model, now)
        self.demand.review(dict.fromkeys("abc", 10), 25, self.demand.loaded & set(serving), now)
        return "".join(sorted(self.demand.loaded))


def test_models_that_fit_load_at_the_start_and_each_goes_once_it_is_idle():
    machine = Machine()
    assert [machine.at(1), machine.at(30, "b"), machine.at(61), machine.at(91)] == [
        "ab",
        "ab",
        "b",
        "b",
    ]
    assert (machine.at(93), machine.at(500, "c")) == ("", "c")


def test_the_idle_model_that_was_used_longest_ago_makes_room():
    machine = Machine()
    machine.at(10, "b")
    machine.at(20, "a")
    assert (machine.at(30, "c"), machine.at(40), machine.at(50, "b")) == ("ac", "ac", "bc")


def test_a_model_in_use_is_not_unloaded_for_another():
    machine = Machine()
    assert (machine.at(10, "abc"), machine.demand.crowded_out) == ("ab", ["c"])
    assert (machine.at(15, "ac"), machine.demand.crowded_out) == ("ac", [])


def test_a_failed_model_takes_no_requests_and_stays_due_until_it_has_loaded():
    machine = Machine()
    machine.demand.note_failure("a")
    assert (machine.at(500, serving=""), machine.demand.offered) == ("a", {"b", "c"})
    assert (machine.at(501), machine.demand.offered) == ("a", {"a", "b", "c"})
    assert machine.at(600) == ""


def test_a_failed_model_is_tried_less_and_less_often():
    failures, now, pauses = Failures(), 0, []
    for _ in range(7):
        assert failures.note("spec", "cause", now) and not failures.note("spec", "another", now)
        pauses.append(next(s for s in range(999) if not failures.paused(now + s)))
        now += pauses[-1]
    assert (pauses, failures.causes) == ([10, 20, 40, 80, 160, 300, 300], {"spec": "cause"})
