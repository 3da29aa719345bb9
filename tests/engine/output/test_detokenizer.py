from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from warmlane.v1.inference_pb2 import Token
from warmlane_engine.output.detokenizer import Detokenizer


def released(pieces, stops=()):
    """The text that each piece releases, up to a stop."""
    detokenizer, texts = Detokenizer(stops), []
    for piece in pieces:
        texts.append("".join(token.text for token in detokenizer.push(Token(), piece)))
        if detokenizer.stopped_by:
            break
    return texts, detokenizer


def test_a_character_is_held_until_it_is_whole():
    fox = "🦊".encode()
    assert released([b"a" + fox[:1], fox[1:3], fox[3:]])[0] == ["a", "", "🦊"]


def test_bytes_that_form_no_character_become_nothing():
    assert released([b"\xf0\x9f", b"a", "\ufffd".encode()])[0] == ["", "a", "\ufffd"]


def test_a_near_miss_is_released():
    assert released([b"a E", b"N", b"T"], ["END"])[0] == ["", "", "a ENT"]


def test_the_earliest_of_two_stops_in_one_token_wins():
    assert released([b"one two three"], ["three", "two"])[0] == ["one "]


@given(
    st.text("ab🦊", max_size=12),
    st.lists(st.text("ab🦊", min_size=1, max_size=3), max_size=2),
    st.sets(st.integers(0, 48)),
)
def test_however_text_is_split_no_stop_string_leaks_and_nothing_else_is_lost(text, stops, cuts):
    data, cuts = text.encode(), sorted({0, 48, *cuts})
    pieces = [data[start:end] for start, end in pairwise(cuts)]
    texts, detokenizer = released(pieces, stops)
    answer = "".join(texts) + "".join(token.text for token in detokenizer.flush())
    seen = b"".join(pieces[: len(texts)]).decode(errors="ignore")
    assert answer == text[: min((seen.find(s) for s in stops if s in seen), default=len(text))]
    assert bool(detokenizer.stopped_by) == any(stop in text for stop in stops)
    assert text[len(answer) :].startswith(detokenizer.stopped_by)
