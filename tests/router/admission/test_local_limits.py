import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.router.configs import Clock, policy
from warmlane.internal.v1.engine_pb2 import Load
from warmlane.v1.inference_pb2 import GenerateRequest, Model, Usage
from warmlane_common.errors import RequestError
from warmlane_router.admission.estimates import Estimate, estimate
from warmlane_router.admission.local_limits import Admission

ENGINE = Load(threads=2, max_sequences=64, token_thread_seconds=0.003)
SMALL = Estimate(prompt_tokens=30, answer_tokens=20)


@contextlib.contextmanager
def admitted(admission, lane, *request):
    with admission.hold(lane.account), admission.admit(lane, *request) as ticket:
        yield ticket


class Door(contextlib.ExitStack):
    """Holds every request that it lets in until it is closed."""

    def __init__(self, tenants=(), **root):
        super().__init__()
        self.clock = Clock()
        self.admission = Admission(policy(tenants, **root), self.clock)

    def enter(self, tenant, cost=SMALL, **options):
        lane = self.admission.lane(tenant, **options)
        return self.enter_context(admitted(self.admission, lane, "chat", cost, [ENGINE]))

    def flood(self, tenant, cost=SMALL, **options):
        """How many get in, and the refusal of the next."""
        for count in range(10_000):
            try:
                self.enter(tenant, cost, **options)
            except RequestError as refusal:
                return count, refusal
        raise AssertionError("nothing stopped the flood")


def test_a_lone_tenant_may_hold_the_whole_pool():
    count, refusal = Door().flood("anonymous", Estimate(30, 128))
    assert (count, refusal.reason) == (1024, "STREAM_LIMIT")
    assert "max_streams" in str(refusal) and refusal.retry_seconds


def test_batch_priority_leaves_a_quarter_of_the_streams_to_interactive_callers():
    door = Door({"web": {"max_streams": 8}})
    count, refusal = door.flood("web", batch_priority=True)
    assert (count, door.flood("web")[0]) == (6, 2) and "batch_priority" in str(refusal)


def test_two_floods_leave_a_third_tenant_its_reserve():
    door = Door({"a": {}, "b": {}, "quiet": {}})
    assert door.flood("a")[0] == 512
    count, refusal = door.flood("b")
    assert (count, refusal.reason) == (496, "ROUTER_FULL")
    assert door.flood("quiet")[0] == 16
    assert door.admission.accounts["b"].refusals == {"ROUTER_FULL": 1}


def test_a_request_rate_says_when_to_retry_and_survives_a_reload():
    tenants = {"web": {"requests_per_minute": 6}}
    door = Door(tenants)
    count, refusal = door.flood("web")
    assert (count, refusal.reason, refusal.retry_seconds) == (6, "REQUEST_RATE_LIMIT", 10)
    door.close()
    door.admission.configure(policy(tenants | {"other": {}}))
    assert door.flood("web")[0] == 0
    door.clock.now += refusal.retry_seconds
    assert door.flood("web")[0] == 1


def test_tokens_are_reserved_by_estimate_and_settled_on_usage():
    door = Door({"web": {"tokens_per_minute": 600}})
    door.enter("web", Estimate(100, 400)).record(Usage(prompt_tokens=90, generated_tokens=10))
    assert door.flood("web", Estimate(100, 400))[1].reason == "TOKEN_RATE_LIMIT"
    door.close()
    door.enter("web", Estimate(100, 400)).record(Usage(prompt_tokens=100, generated_tokens=950))
    count, refusal = door.flood("web")
    assert (count, refusal.retry_seconds) == (0, 60), "the debt is 550 tokens, and it asks for 50"


def test_cached_tokens_cost_nothing_and_shorten_the_predicted_wait():
    door = Door({"web": {"tokens_per_minute": 10**6, "max_queue_wait": "10s"}})
    hit = Usage(prompt_tokens=1000, cached_prompt_tokens=990, generated_tokens=1)
    for _ in range(30):
        ticket = door.enter("web", Estimate(1000, 1))
        ticket.record(Usage(prompt_tokens=1000))
        ticket.record(hit)
        door.close()
    account = ticket.account
    assert (account.prompt_tokens, account.cached_prompt_tokens) == (30_000, 29_700)
    assert account.tokens.spent(now=0) == 30 * 11
    assert door.flood("web", Estimate(1000, 1))[0] > 100, "7 get in with no hits"


def test_a_request_above_a_minutes_tokens_gets_in_when_the_bucket_is_full():
    assert Door({"web": {"tokens_per_minute": 100}}).flood("web", Estimate(500, 500))[0] == 1


def test_the_predicted_wait_follows_a_tenants_own_backlog_and_part_of_the_threads():
    long_prompt, patient = Estimate(1000, 1), {"max_queue_wait": "10s"}
    count, refusal = Door({"a": patient}).flood("a", long_prompt)
    assert (count, refusal.reason) == (7, "QUEUE_WAIT_LIMIT"), "each takes 1.5 s"
    assert Door({"a": patient | {"max_threads": 0.5}}).flood("a", long_prompt)[0] == 2
    door = Door({"a": patient, "noisy": {}})
    assert door.flood("noisy", long_prompt)[0] > 100
    assert door.flood("a", long_prompt)[0] == 4


def test_answers_delay_a_request_only_once_the_slots_are_full():
    door = Door({"a": {"max_queue_wait": "2s"}})
    for _ in range(64):
        door.enter("a", Estimate(10, 1000)).record(Usage())
    assert door.flood("a", Estimate(10, 1000))[0] == 1


def test_an_estimate_trusts_a_length_limit_only_if_the_answer_must_reach_it():
    tenant = policy().tenants["anonymous"]
    model = Model(max_input_length=500, max_total_tokens=4000)
    request = GenerateRequest(prompt="x" * 400, max_new_tokens=3000)
    assert estimate(request, tenant, model, 80) == Estimate(101, 80)
    request.MergeFrom(GenerateRequest(prompt="x" * 10**6, ignore_eos=True))
    assert estimate(request, tenant, model, 80) == Estimate(500, 3000)
    request.max_new_tokens = -5
    assert estimate(request, tenant, model, 80) == Estimate(500, 4000), "it must not earn tokens"


def test_used_threads_are_a_recent_average():
    door = Door()
    ticket = door.enter("anonymous")
    for tenth in range(1, 301):
        door.clock.now = tenth / 10
        ticket.record(Usage(thread_seconds=1.5 * door.clock.now))
    meter = ticket.account.thread_seconds
    assert (meter.total, meter.rate(30)) == pytest.approx((45, 1.5), rel=0.02)
    assert meter.rate(60) < 0.01


ACTIONS = st.tuples(
    st.sampled_from(["open", "open", "open", "progress", "close", "reload"]), st.integers(0, 99)
)


@given(st.lists(ACTIONS, min_size=30, max_size=120))
def test_every_worker_and_reserved_token_comes_back(actions):
    tenants = {name: {"tokens_per_minute": 400} for name in "abc"}
    admission = Admission(policy(tenants, router_memory="6MiB"), Clock())
    held, used_tokens = [], dict.fromkeys("abc", 0)
    for action, number in actions:
        if action == "open":
            scope, name, cost = contextlib.ExitStack(), "abc"[number % 3], Estimate(number, 9)
            try:
                held.append(
                    (
                        scope,
                        scope.enter_context(
                            admitted(admission, admission.lane(name), "m", cost, [])
                        ),
                    )
                )
            except RequestError as refusal:
                assert admission.accounts[name].streams or refusal.reason == "TOKEN_RATE_LIMIT"
        elif action == "reload":
            tenants["a"]["max_streams"] = 1 + number % 6
            admission.configure(policy(tenants, router_memory="6MiB"))
        elif held and action == "progress":
            _, ticket = held[number % len(held)]
            ticket.record(Usage(generated_tokens=ticket.usage.generated_tokens + number))
            used_tokens[ticket.account.name] += number
        elif held:
            held.pop(number % len(held))[0].close()
        assert admission.workers.used == len(held) <= 6
    for scope, _ in held:
        scope.close()
    for name, account in admission.accounts.items():
        assert (account.streams, account.queued_streams, account.backlogs) == (0, 0, {})
        assert account.tokens.spent(now=0) == used_tokens[name]


def test_a_removed_tenant_holds_its_workers_until_its_streams_end():
    door = Door({"a": {}, "b": {}})
    door.enter("b")
    door.admission.configure(policy({"a": {}}))
    assert door.flood("a")[0] == 1023
    door.close()
    assert list(door.admission.accounts) == ["a"]


def test_with_more_tenants_than_workers_a_flood_still_leaves_room():
    door = Door({f"t{n}": {} for n in range(1100)})
    assert door.flood("t0")[0] == 512
    assert door.flood("t1")[0] >= 16


def test_a_request_holds_workers_for_its_size_and_gives_them_back():
    admission = Admission(policy({"a": {}, "b": {}}, router_memory="16MiB"), Clock())
    with admission.hold(admission.accounts["a"]) as hold:
        hold.fit_request(5 * 2**20)
        hold.fit_answer(2**19)
        assert admission.workers.used == 6
        with (
            pytest.raises(RequestError, match="may hold 8") as refusal,
            admission.hold(admission.accounts["a"]) as second,
        ):
            second.fit_request(3 * 2**20)
        assert refusal.value.limit == 2
        hold.fit_answer(0)
        assert admission.workers.used == 5
    assert admission.workers.used == 0 and admission.accounts["a"].refusals == {"ROUTER_FULL": 1}


def test_rpcs_that_are_not_admitted_yet_are_bounded_by_max_streams_too():
    admission = Admission(policy({"a": {"max_streams": 2}, "b": {}}), Clock())
    with contextlib.ExitStack() as scope, pytest.raises(RequestError, match="max_streams"):
        for _ in range(19):
            scope.enter_context(admission.hold(admission.accounts["a"]))
