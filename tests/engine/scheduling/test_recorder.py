import pytest

from tests.engine.scheduling.machines import SMALL
from tests.engine.scheduling.simulation import Simulation
from warmlane_engine.data.sequence import Purpose
from warmlane_engine.data.timeline import Stage, Timeline, seconds_by_lane
from warmlane_engine.scheduling.recorder import MOST_PAUSES, Recorder


class Recorded(Simulation):
    """Tells a recorder what the step loop would."""

    def __init__(self, **options):
        super().__init__(SMALL, **options)
        self.recorder = Recorder(self.scheduler)
        plan, commit = self.scheduler.plan, self.scheduler.commit

        def planning(now, cores_idle):
            self.recorder.planned(made := plan(now, cores_idle), now, now)
            return made

        def committing(made, result, now):
            commit(made, result, now)
            self.recorder.committed(made, now - sum(result.pass_seconds), now)

        self.scheduler.plan, self.scheduler.commit = planning, committing

    def add(self, *arguments, waited_seconds=0, **fields):
        sequence = super().add(*arguments, timeline=Timeline(), **fields)
        self.recorder.added(sequence, self.now - waited_seconds)
        return sequence

    def remove(self, sequence):
        self.recorder.ended(sequence, sequence.paid, self.now)
        super().remove(sequence)


def test_a_cap_and_a_sequences_own_steps_add_up_to_its_time():
    engine = Recorded()
    engine.share("web", max_threads=0.5)
    timeline = engine.answer(10, 400, tenant="web").timeline
    end = timeline.end
    assert end.own_seconds + end.capped_seconds == pytest.approx(end.at)
    assert end.capped_seconds == pytest.approx(3 * end.own_seconds, rel=0.2)
    assert [phase.tokens for phase in timeline.phases] == [0, 0, 10, 399]


def test_the_time_that_others_had_is_theirs_by_name():
    engine = Recorded()
    engine.keep_open("bulk", streams=4, prompt_tokens=300, answer_tokens=20)
    timeline = engine.answer(10, 30, tenant="web").timeline
    seconds = seconds_by_lane(timeline.phases[0].start, timeline.end)
    assert seconds.total() == pytest.approx(timeline.end.at)
    assert seconds["web"] == pytest.approx(timeline.end.own_seconds)
    assert seconds["bulk"] > seconds["web"]


def test_a_wait_for_the_running_step_goes_to_the_tenant_that_had_it():
    engine = Recorded()
    engine.add(1000, tenant="bulk")
    engine.step()
    timeline = engine.answer(10, tenant="web", waited_seconds=0.1).timeline
    queue, lookup, *_ = timeline.phases
    assert seconds_by_lane(queue.start, lookup.start) == {"bulk": pytest.approx(0.1)}


def test_a_preempted_sequence_waits_and_then_finds_what_is_left_in_the_cache():
    engine = Recorded(cells=256)
    _, younger = engine.add(100, 60), engine.add(100, 60)
    engine.run(60)
    running = [Stage.CACHE_LOOKUP, Stage.PREFILL, Stage.DECODE]
    phases = younger.timeline.phases
    assert [phase.stage for phase in phases] == [Stage.QUEUE, *running, Stage.PREEMPTED, *running]
    assert engine.recorder.totals.preemptions == younger.timeline.preemptions == 1


def test_endless_preemption_of_a_shadow_floods_no_trace_and_counts_for_nothing():
    engine = Recorded()
    shadow = engine.add(10, purpose=Purpose.SHADOW)
    for _ in range(100):
        engine.step()
        engine.cores_idle = not engine.cores_idle
    assert shadow.timeline.preemptions == 50
    assert [phase.stage for phase in shadow.timeline.phases].count(Stage.PREEMPTED) == MOST_PAUSES
    assert engine.recorder.totals.steps == engine.recorder.totals.preemptions == 0
