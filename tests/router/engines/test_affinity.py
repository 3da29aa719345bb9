"""What the router remembers of prefixes, and where that sends a request."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from tests.chats import ask
from warmlane.v1.inference_pb2 import GenerateRequest
from warmlane_router.admission.estimates import Estimate
from warmlane_router.engines.affinity import Affinity, leading_blocks
from warmlane_router.engines.scoring import Occupancy, choose

MANUAL = "m" * 4000
IDLE = Occupancy(1, 0, 0, unread_tokens=0, hit_tokens=0, token_thread_seconds=0.002)


def blocks(text, model="chat"):
    return leading_blocks(model, GenerateRequest(prompt=text))


def test_a_prefix_is_known_only_to_its_tenant_and_model_and_only_as_far_as_it_matches():
    table = Affinity()
    table.note("web", blocks(MANUAL + "a" * 4000), "first")
    table.note("web", blocks(MANUAL[:1024]), "second")
    hits = table.hits("web", blocks(MANUAL + "b" * 4000))
    assert 880 <= hits["first"] <= 1000 and hits["second"] == 256
    assert not table.hits("other", blocks(MANUAL))
    assert not table.hits("web", blocks(MANUAL, model="other"))
    assert not table.hits("web", blocks("x" + MANUAL))


def test_a_chat_continues_its_last_turn_and_roles_count():
    def chat(*messages):
        return leading_blocks("chat", GenerateRequest(messages=messages))

    first = chat(*ask(MANUAL))
    assert chat(*ask(MANUAL), {"role": "assistant", "content": MANUAL})[: len(first)] == first
    assert not set(chat({"role": "system", "content": MANUAL})) & set(first)


def test_the_largest_request_has_few_blocks():
    assert len(blocks("é" * 2**19)) < 70


def test_a_prefix_recurs_soon_but_a_long_chat_does_not_at_every_turn():
    table = Affinity()

    def recurs(texts):
        return [table.note("web", blocks(text), "engine") for text in texts]

    assert recurs(MANUAL + letter * 900 for letter in "abcd") == [False, True, True, False]
    edited = MANUAL[:2000] + "e" * 2000
    assert recurs(edited + letter * 900 for letter in "abcd") == [False, False, True, False]
    assert not any(recurs(MANUAL + "z" * 2000 * turn for turn in range(1, 6)))


def test_a_flood_pushes_out_only_its_own_tenant_and_spares_what_it_keeps_using():
    table = Affinity(most_blocks=100)
    table.note("quiet", blocks(MANUAL), "engine")
    for number in range(200):
        table.note("noisy", blocks(MANUAL[:512] + f"{number:04}" * 500), "engine")
    assert table.hits("quiet", blocks(MANUAL))["engine"] > 880
    assert table.hits("noisy", blocks(MANUAL)) == {"engine": 128}


TEXTS = st.lists(st.sampled_from("ab"), max_size=6).map(lambda c: "".join(x * 128 for x in c))
ACTIONS = st.tuples(
    st.sampled_from(["note"] * 6 + ["lose", "forget"]),
    st.sampled_from("xy"),
    TEXTS,
    st.integers(0, 2),
)


@given(st.lists(ACTIONS, min_size=10, max_size=60), st.sampled_from([3, 12, 1000]))
def test_it_is_bounded_never_invents_a_hit_and_with_room_misses_none(actions, most_blocks):
    table, sent = Affinity(most_blocks), []
    for action, tenant, text, engine in actions:
        truth = {
            holder: end // 4
            for end in range(128, len(text) + 1, 128)
            for owner, earlier, holder in sent
            if owner == tenant and earlier[:end] == text[:end]
        }
        hits = table.hits(tenant, blocks(text))
        assert all(tokens <= truth[holder] for holder, tokens in hits.items())
        assert hits == truth or most_blocks < 1000
        if action == "note":
            table.note(tenant, blocks(text), engine)
            sent.append((tenant, text, engine))
        elif action == "lose":
            table.keep_engines({0, 1, 2} - {engine})
            sent = [request for request in sent if request[2] != engine]
        else:
            table.forget(tenant)
            sent = [request for request in sent if request[0] != tenant]
        assert len(table) <= most_blocks


def test_a_hit_wins_until_its_queue_costs_more_than_it_saves():
    def chosen(**warm):
        engines = {"cold": IDLE, "warm": replace(IDLE, hit_tokens=1000, **warm)}
        return choose(engines, Estimate(prompt_tokens=1020, answer_tokens=100))

    assert chosen() == chosen(sequences=9) == chosen(sequences=1, unread_tokens=1020) == "warm"
    assert chosen(sequences=11) == chosen(sequences=1, unread_tokens=4000) == "cold"
    assert chosen(sequences=4, token_thread_seconds=0.006) == "cold"


def test_tools_are_part_of_a_chats_prefix():
    def digests(tool, question):
        tools = [{"name": tool, "description": "Does something. " * 20}]
        request = GenerateRequest(messages=[{"role": "user", "content": question}], tools=tools)
        return [block.digest for block in leading_blocks("chat", request)]

    assert digests("a", "Why?") == digests("a", "How?") != digests("b", "Why?")
