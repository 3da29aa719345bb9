from tests.engine.scheduling.simulation import Simulation
from warmlane_engine.data.origins import Origin, shared_turns

SYSTEM = ("system", "You answer questions about billing, and about nothing else.")


def hot_set(*chats):
    """One character is one token. Like some real ones, this template drops its own last words."""
    engine = Simulation()
    for turns in chats:
        tokens = ("".join(f"<{role}>{text}" for role, text in turns) + "<think>").encode()
        engine.answer(tokens, 5, origin=Origin(tuple(turns), len(tokens)))
    hot = engine.scheduler.cache.hot_prefixes(engine.now)
    return [(bytes(prefix.tokens).decode(), shared_turns(prefix.origins)) for prefix in hot]


def test_three_different_requests_make_a_prefix_hot():
    chats = [[SYSTEM, ("user", question)] for question in ("Who?", "Where?", "When?")]
    assert hot_set(*chats[:2]) == []
    assert hot_set(*chats) == [(f"<system>{SYSTEM[1]}<user>Wh", (SYSTEM, ("user", "Wh")))]


def test_a_question_that_is_sent_again_and_again_stays_private():
    assert hot_set(*[[SYSTEM, ("user", "My salary is wrong.")]] * 5) == []


def test_one_conversation_stays_private():
    turns = [SYSTEM, *[("user", "My salary is wrong."), ("assistant", "Is it?")] * 5]
    assert hot_set(*(turns[:count] for count in range(2, 12, 2))) == []


def test_a_hot_prefix_ends_before_anyones_own_words():
    private = [SYSTEM, ("user", "My salary is wrong, and I am called Ada, and I live at No. 1.")]
    follow_up = [*private, ("assistant", "Is it?"), ("user", "Yes.")]
    hot = hot_set(private, private, follow_up, [SYSTEM, ("user", "A")], [SYSTEM, ("user", "B")])
    assert hot == [(f"<system>{SYSTEM[1]}<user>", (SYSTEM, ("user", "")))]
