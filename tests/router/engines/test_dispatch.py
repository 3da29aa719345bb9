"""Shares, routing and failover, over links whose engines the test plays."""

import asyncio
import itertools
import math
import random

import pytest

from tests.router.configs import Clock, policy
from warmlane.internal.v1.engine_pb2 import Load, Progress
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason, RequestError
from warmlane_router.admission.estimates import Estimate
from warmlane_router.admission.local_limits import Admission
from warmlane_router.engines import dispatch
from warmlane_router.engines.pool import Pool
from warmlane_router.engines.selection import EngineSelector
from warmlane_router.jobs.generation import Generation
from warmlane_router.jobs.job import EngineLost
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.warming.sample_queue import SampleQueue

LENGTH = 20
WHOLE = list(range(LENGTH))
MANUAL = "m" * 4000


@pytest.fixture(autouse=True)
async def leave_no_request_waiting(monkeypatch):
    """Time stands still here, and a request that a failed test left would await its engine."""
    monkeypatch.setattr("warmlane_router.engines.pool._HANDOVER_SECONDS", -1)
    yield
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.sleep(0)


class Engine:
    """Counts from 0, at one thread-second a token, for as many jobs as it has slots.

    The prompt "poison" kills it at token 12, and the prompt "unreadable" at once.
    """

    def __init__(self, dispatcher, model, digest):
        self.dispatcher, self.model = dispatcher, api.Model(name=model, digest=digest)
        self.serving, self.load, self.deaths = True, Load(threads=1, token_thread_seconds=1), 0
        self.address, self.cached_tokens, self.slots = str(id(self)), 0, 1000
        self.open, self.shares, self.cancelled, self.ids = {}, {}, set(), itertools.count()
        self.queued, self.crashes = set(), []

    models = property(lambda self: {self.model.name: self.model})
    sequences = property(lambda self: len(self.open))

    def set_share(self, share):
        self.shares[share.lane] = share

    def submit(self, generation, submission):
        assert submission.lane in self.shares
        self.open[number := next(self.ids)] = generation, submission, [*submission.generated_ids]
        return number

    def cancel(self, number):
        self.cancelled.add(number)

    def step(self):
        running = list(self.open.items())[: self.slots]
        reached = {(s.request.prompt, len(ids)): job for _, (job, s, ids) in running}
        if killer := reached.get(("unreadable", 0)) or reached.get(("poison", 12)):
            self.die(cause=killer)
            self.restart()
            return
        self.queued = set(list(self.open)[self.slots :])
        for number, (generation, submission, ids) in running:
            if number in self.cancelled:
                progress = Progress(cancelled=True)
            else:
                progress = Progress(tokens=[api.Token(id=len(ids))])
                ids.append(len(ids))
                if len(ids) == LENGTH:
                    progress.finished = api.FINISH_REASON_MAX_TOKENS
            progress.usage.cached_prompt_tokens = self.cached_tokens
            progress.usage.generated_tokens = len(ids)
            progress.usage.thread_seconds = len(ids) - len(submission.generated_ids)
            if progress.HasField("end"):
                del self.open[number]
            self.dispatcher.progressed(generation, progress)

    def die(self, drained=False, cause=None):
        lost = [job for job, _, _ in self.open.values()]
        ran = [job for number, (job, _, _) in self.open.items() if number not in self.queued]
        self.crashes.append((cause or object(), ran))
        self.serving, self.open, self.shares, self.deaths = False, {}, {}, self.deaths + 1
        self.dispatcher.engines_changed()
        self.dispatcher.lost(lost, [] if drained else ran)

    def report(self, foreign_lanes):
        self.load.foreign_lanes[:] = foreign_lanes
        self.dispatcher.update_shares()

    def restart(self):
        self.serving = True
        self.dispatcher.engines_changed()


class Router:
    def __init__(self, engines, **tenants):
        pool = Pool(group=None)
        self.admission = Admission(policy(tenants or {"web": {}}), Clock())
        self.sample_queue = SampleQueue(draw=lambda: 0.5)
        self.dispatcher = dispatch.Dispatcher(pool, EngineSelector(self.sample_queue))
        self.engines = [Engine(self.dispatcher, *engine.split("@")) for engine in engines.split()]
        pool.links = dict.fromkeys(self.engines)
        self.dispatcher.engines_changed()
        self.jobs = {}  # By task.

    async def ask(self, tenant="web", prompt="count", standbys=(), batch_priority=False):
        task = asyncio.create_task(self._answer(tenant, prompt, standbys, batch_priority))
        await asyncio.sleep(0)
        return task

    async def step(self, times):
        for _ in range(times):
            for engine in self.engines:
                engine.step()
            await asyncio.sleep(0)

    async def _answer(self, tenant, prompt, standbys, batch_priority):
        whole, request = api.GenerateStreamResponse(), api.GenerateRequest(prompt=prompt)
        cost = Estimate(len(prompt) // 4, 1)
        with self.admission.admit(
            self.admission.lane(tenant, batch_priority), "chat", cost, []
        ) as ticket:
            generation = Generation(Rpc(None, standbys=standbys), ticket, request)
            self.jobs[asyncio.current_task()] = generation
            async with self.dispatcher.running(generation):
                while not whole.HasField("finish"):
                    whole.MergeFrom(await generation.read())
        return whole


def ids(task):
    return [token.id for token in task.result().tokens]


async def test_batch_priority_has_a_lane_of_its_own_within_the_tenants_cap():
    router = Router("chat@1", web={"threads": 2, "max_threads": 4.2})
    shares = router.engines[0].shares
    await router.ask(batch_priority=True)
    assert shares["web (batch)"].max_threads == 4.2
    await router.step(LENGTH // 2)
    await router.ask()
    assert [(s.weight, s.max_threads, s.inter_token_seconds) for s in shares.values()] == [
        pytest.approx((0.1, 0.2, 0.5)),
        pytest.approx((2, 4, 0.1)),
    ]
    await router.step(LENGTH // 2)
    assert shares["web"].max_threads == 4.2


async def test_a_budget_is_divided_over_the_engines_that_hold_the_tenants_streams():
    tenants = {"web": {"threads": 4, "max_threads": 6}, "jobs": {"priority": "batch"}}
    router = Router("chat@1 chat@1 other@1", **tenants)
    first, second, other = router.engines

    def budget(engine):
        return engine.shares["web"].weight, engine.shares["web"].max_threads

    await router.ask()
    assert budget(first) == (4, 6)
    await router.step(LENGTH - 1)
    await router.ask()
    assert budget(first) == budget(second) == (2, 3)
    await router.step(1)
    assert budget(second) == (4, 6)
    router.admission.configure(policy(tenants | {"web": {"threads": 8}}))
    router.dispatcher.update_shares()
    assert second.shares["web"].weight == 8 and not second.shares["web"].HasField("max_threads")
    await router.ask("jobs")
    assert (first.shares["jobs"].weight, first.shares["jobs"].inter_token_seconds) == (0.05, 0.5)
    assert not other.shares
    await router.step(LENGTH)


async def test_a_begun_answer_waits_for_its_own_digest_and_a_queued_one_takes_any():
    router = Router("chat@old chat@new lane@old")
    old, new, lane = router.engines
    new.serving = False
    begun = await router.ask()
    await router.step(5)
    queued = await router.ask()
    new.restart()
    old.die()
    await router.step(LENGTH + 1)
    assert ids(queued) == WHOLE and not begun.done() and not lane.shares
    old.restart()
    await router.step(LENGTH)
    assert ids(begun) == WHOLE
    assert begun.result().finish.usage.thread_seconds == LENGTH


async def test_the_wait_for_a_restart_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "_RESTART_SECONDS", 0)
    router = Router("chat@1")
    answer = await router.ask()
    router.engines[0].die()
    with pytest.raises(EngineLost):
        await answer


async def test_a_stranded_answer_outwaits_a_warm_up_and_keeps_its_first_hit(monkeypatch):
    monkeypatch.setattr(dispatch, "_RESTART_SECONDS", 0)
    router = Router("chat@1")
    (engine,), router.dispatcher.warming_seconds = router.engines, 60
    answer, engine.cached_tokens = await router.ask(prompt=MANUAL), 700
    await router.step(3)
    engine.die()
    await asyncio.sleep(0.01)
    engine.cached_tokens = 0
    engine.restart()
    await router.step(LENGTH)
    assert answer.result().finish.usage.cached_prompt_tokens == 700


async def test_a_cap_is_divided_over_the_engines_that_other_routers_use_too():
    router = Router("chat@1 other@1", web={"threads": 2, "max_threads": 4.2})
    ours, theirs = router.engines
    await router.ask()
    for lanes, cap in ([], 4.2), (["web"], 2.1), (["web (batch)"], 4), (["jobs"], 4.2):
        theirs.report(lanes)
        assert ours.shares["web"].max_threads == pytest.approx(cap)
    ours.report(["web"])
    assert ours.shares["web"].max_threads == 4.2 and not theirs.shares
    await router.step(LENGTH)


@pytest.mark.parametrize("prompt", ["poison", "unreadable"])
@pytest.mark.parametrize("place", [0, 13, 31])
async def test_a_request_that_kills_engines_is_found_by_halves_and_fails_alone(prompt, place):
    router = Router("chat@1")
    innocent = [await router.ask() for _ in range(place)]
    poison = await router.ask(prompt=prompt)
    innocent += [await router.ask() for _ in range(31 - place)]
    await router.step(110)  # To try them one at a time would take 8 steps each.
    assert poison.exception().reason == "REQUEST_KILLS_ENGINES"
    assert 3 <= router.engines[0].deaths <= 2 + math.log2(32)
    assert [ids(answer) for answer in innocent] == [WHOLE] * 31


async def test_requests_that_were_only_queued_are_never_suspects():
    router = Router("chat@1")
    (engine,) = router.engines
    engine.slots = 1
    running, *queued = [await router.ask() for _ in range(10)]
    for _ in range(3):
        await router.step(1)
        engine.die()
        engine.restart()
        assert engine.sequences >= len(queued)
    await router.step(10 * LENGTH)
    assert running.exception().reason == "REQUEST_KILLS_ENGINES"
    assert [ids(answer) for answer in queued] == [WHOLE] * 9


async def test_a_resumed_request_tells_its_engine_so():
    router = Router("chat@1")
    (engine,) = router.engines
    await router.ask()
    engine.die()
    engine.restart()
    await router.ask()
    assert [submission.resumed for _, submission, _ in engine.open.values()] == [True, False]
    await router.step(LENGTH)


async def test_engines_that_drain_one_after_another_fail_no_request():
    router = Router("chat@1")
    answer = await router.ask()
    for _ in range(5):
        router.engines[0].die(drained=True)
        router.engines[0].restart()
    await router.step(LENGTH + 1)
    assert ids(answer) == WHOLE


async def test_progress_between_crashes_clears_a_request():
    router = Router("chat@1")
    answer = await router.ask()
    for steps in (0, 0, 8, 0, 8, 0):
        await router.step(steps)
        router.engines[0].die()
        router.engines[0].restart()
    await router.step(LENGTH)
    assert ids(answer) == WHOLE


@pytest.mark.parametrize(
    ("limit", "reason"), [("max_queue_wait", "QUEUE_WAIT_LIMIT"), ("max_runtime", "RUNTIME_LIMIT")]
)
async def test_a_request_that_never_starts_is_told_which_limit_ended_it(limit, reason):
    router = Router("chat@1", web={limit: "1ms"})
    answer = await router.ask()
    while not router.engines[0].cancelled:
        await asyncio.sleep(0.001)
    await router.step(1)
    with pytest.raises(RequestError, match=limit) as error:
        await answer
    assert error.value.reason == reason


@pytest.mark.parametrize("seed", range(40))
async def test_through_crashes_and_hang_ups_every_request_ends_and_holds_nothing(seed):
    draw = random.Random(seed)
    router = Router("chat@1 chat@1 chat@2", a={"max_streams": 5}, b={})
    admitted, poisoned, hung_up = [], set(), set()
    for _ in range(150):
        engine, action = draw.choice(router.engines), draw.randrange(10)
        if action < 3:
            tenant, prompt = draw.choice("ab"), draw.choice(["count"] * 9 + ["poison"])
            is_full = tenant == "a" and router.admission.accounts["a"].streams == 5
            is_down = not any(engine.serving for engine in router.engines)
            task = await router.ask(tenant, prompt)
            if task.done():
                assert is_full or is_down
                assert task.exception().reason in ("STREAM_LIMIT", "NO_ENGINE")
            else:
                admitted.append(task)
                poisoned |= {task} if prompt == "poison" else set()
        elif action == 3 and admitted:
            if (task := draw.choice(admitted[-5:])).cancel():
                hung_up.add(task)
        elif action == 4 and engine.serving:
            engine.die()
        elif action == 4:
            engine.restart()
        else:
            await router.step(draw.randrange(4))
    for engine in router.engines:
        engine.restart()
    await router.step(1000)

    assert all(task.cancelled() for task in hung_up)
    answered = [task for task in admitted if task not in hung_up and not task.exception()]
    assert len(answered) > len(admitted) / 3
    assert all(ids(task) == WHOLE and task not in poisoned for task in answered)
    for task in set(admitted) - hung_up - set(answered):
        assert task.exception().reason == "REQUEST_KILLS_ENGINES"
        causes = {c for e in router.engines for c, lost in e.crashes if router.jobs[task] in lost}
        assert task in poisoned or len(causes) > 1, "it was blamed for one other request's crashes"
    for account in router.admission.accounts.values():
        assert (account.streams, account.queued_streams, account.backlogs) == (0, 0, {})
    parts = router.dispatcher, router.dispatcher._crash_retry, router.dispatcher._selector
    held = {name for part in parts for name, v in vars(part).items() if v and type(v) is dict}
    assert not held and not router.dispatcher._selector._unread_tokens
    assert not any(engine.open for engine in router.engines)


async def test_an_answer_that_outgrows_the_routers_memory_ends_alone():
    def fit_answer(size_bytes):
        if size_bytes > 1000:
            raise RequestError(Reason.ROUTER_FULL, "full.")

    router = Router("chat@1")
    large, small = await router.ask(), await router.ask()
    router.jobs[large].rpc.fit_answer = fit_answer
    await router.step(LENGTH + 2)
    assert large.exception().reason == "ROUTER_FULL" and ids(small) == WHOLE
    assert not router.engines[0].open
