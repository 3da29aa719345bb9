from collections import Counter
from datetime import UTC, date, datetime

import pytest

from tests.chats import ask
from tests.router.configs import config, policy
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import RequestError
from warmlane_router.policy.tenants import choose_target
from warmlane_router.policy.transition import Transition

USERS = [f"user-{number}" for number in range(4000)]


def served(rules, tenant, name=""):
    try:
        return rules.resolve(rules.identify(f"{tenant}-key")[0], name, "user")
    except RequestError as error:
        return error.reason


def test_each_of_a_tenants_keys_names_it_and_nothing_else_does():
    rules = policy({"web": {"api_keys": ["old", "new"]}, "jobs": {}})
    assert [rules.identify(key)[0].name for key in ("old", "new", "jobs-key")] == [
        "web",
        "web",
        "jobs",
    ]
    its_digest, _ = rules.tenants["web"].settings.api_keys
    for key in ("", "OLD", "ol", "é\udcff", its_digest):
        with pytest.raises(RequestError, match="API key"):
            rules.identify(key)


def test_a_key_works_through_its_last_day_in_the_configs_time_zone():
    named = {"name": "web-2027", "key": "new", "expires": date(2027, 6, 30)}
    rules = policy({"web": {"api_keys": ["new", named, "old"]}}, usage={"time_zone": "Asia/Tokyo"})
    (_, label), (_, unnamed) = rules.identify("new"), rules.identify("old")
    assert (label.name, unnamed.name) == ("web-2027", "sha256:cba06b57")
    midnight = datetime(2027, 6, 30, 15, tzinfo=UTC).timestamp()
    rules.check_expiry(label, midnight - 1)
    rules.check_expiry(unnamed, midnight)
    with pytest.raises(RequestError, match='"web-2027" expired after 2027-06-30'):
        rules.check_expiry(label, midnight)


def test_without_tenants_everyone_is_anonymous_and_with_them_nobody_is():
    assert policy().identify("")[0].name == policy().identify("any")[0].name == "anonymous"
    with pytest.raises(RequestError, match="no API key"):
        policy({"web": {}}, allow_anonymous=True).identify("")


def test_a_dedicated_lane_is_its_tenants_default_and_closed_to_others_even_by_alias():
    rules = policy({"bank": {}, "web": {}}, lanes={"vault": "bank"}, aliases={"v": {"vault": 1}})
    assert [served(rules, "bank", name) for name in ("", "v", "chat")] == ["vault", "vault", "chat"]
    assert served(rules, "web") == "chat"
    assert served(rules, "web", "vault") == served(rules, "web", "v") == "MODEL_NOT_ALLOWED"
    assert served(rules, "web", "nope") == "MODEL_NOT_FOUND"


def test_an_alias_can_be_allowed_without_the_models_behind_it():
    rules = policy({"web": {"models": ["ab"]}}, models="ab", aliases={"ab": {"a": 0, "b": 1}})
    assert (served(rules, "web"), served(rules, "web", "b")) == ("b", "MODEL_NOT_ALLOWED")


def test_an_alias_lists_the_limits_that_always_hold():
    rules = policy({"web": {"max_input_length": 50}}, models="ab", aliases={"x": {"a": 1, "b": 1}})
    engines = {
        "a": api.Model(digest="1", max_input_length=100, max_total_tokens=300),
        "b": api.Model(digest="2", max_input_length=150, max_total_tokens=200),
    }
    assert rules.describe(rules.tenants["web"], "x", engines) == api.Model(
        name="x", max_input_length=50, max_total_tokens=200
    )


def test_the_system_prompt_goes_only_to_chats_that_bring_none():
    tenant = policy({"web": {"system_prompt": "Be brief."}}).tenants["web"]
    own = [{"role": "system", "content": ""}, *ask("Hi")]
    requests = [api.GenerateRequest(messages=m) for m in (ask("Hi"), own, [])]
    for request in requests:
        tenant.opening.add_to(request)
    contents = [[message.content for message in request.messages] for request in requests]
    assert contents == [["Be brief.", "Hi"], ["", "Hi"], []]


def test_an_alias_splits_by_weight_and_a_ramp_moves_users_one_way():
    before = {user: choose_target("x", {"a": 9, "b": 1}, user) for user in USERS}
    after = {user: choose_target("x", {"b": 5, "a": 5}, user) for user in USERS}
    assert Counter(before.values())["b"] == pytest.approx(400, rel=0.15)
    assert Counter(after.values())["b"] == pytest.approx(2000, rel=0.05)
    assert all(after[user] == "b" for user in USERS if before[user] == "b")


def test_routes_wait_for_a_new_model_but_keys_and_limits_do_not():
    tenants = {"web": {"models": ["old", "x"]}, "gone": {}}
    switch = Transition(config(tenants, models=["old"], aliases={"x": {"old": 1}}))
    tenants = {"web": {"models": ["new", "x"], "max_streams": 3}}
    wanted = config(tenants, models=["new"], aliases={"x": {"new": 1}})
    for _ in range(2):  # A second reload must not end the wait.
        switch.begin(wanted, ready={"old"})
        assert [served(switch.policy, "web", name) for name in ("", "x", "old")] == ["old"] * 3
        assert served(switch.policy, "gone") == "INVALID_KEY"
        assert switch.policy.tenants["web"].settings.max_streams == 3
    switch.advance(ready={"old", "new"})
    assert [served(switch.policy, "web", name) for name in ("", "x")] == ["new"] * 2
    assert served(switch.policy, "web", "old") == "MODEL_NOT_FOUND"


def test_an_alias_that_waits_does_not_lead_into_a_new_dedicated_lane():
    tenants = {"web": {}, "bank": {}}
    switch = Transition(config(tenants, models="a", aliases={"x": {"a": 1}}))
    switch.begin(config(tenants, models="b", lanes={"a": "bank"}, aliases={"x": {"b": 1}}), {"a"})
    assert served(switch.policy, "web", "x") == "MODEL_NOT_ALLOWED"


def test_an_empty_model_is_the_first_that_is_not_known_to_be_of_the_other_kind():
    rules = policy({"web": {"default_model": "b"}}, models=("e1", "e2", "a", "b"))

    def defaults(**tasks):
        return [rules.default_for(rules.tenants["web"], t, tasks) for t in ("generate", "embed")]

    assert defaults(e1="embed", e2="embed", a="generate", b="generate") == ["b", "e1"]
    assert defaults(e1="embed", e2="embed", a="generate", b="embed") == ["a", "b"]
    assert defaults(e2="embed", a="generate", b="generate") == ["b", "e1"]  # Not e2 while e1 loads.
    assert defaults(e1="rerank", e2="embed", a="generate", b="rerank") == ["a", "e2"]
    assert defaults(e1="generate", e2="generate", a="generate", b="generate") == ["b", "b"]


def test_a_model_that_is_added_takes_no_embeddings_while_it_loads():
    switch = Transition(config({"web": {}}, models=("chat", "old")))
    switch.begin(config({"web": {}}, models=("chat", "new", "old")), ready={"chat", "old"})
    rules, kinds = switch.policy, {"chat": "generate", "old": "embed"}
    assert rules.default_for(rules.tenants["web"], "embed", kinds) == "old"
