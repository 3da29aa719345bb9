import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmlane_common import requests

TEXTS = st.text('a"\\,[{', max_size=6)
VALUES = st.recursive(
    TEXTS | st.integers(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
)


def members(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return sum(1 + members(each) for each in inner)


@given(VALUES)
def test_values_are_counted_exactly_whatever_their_strings_hold(value):
    text, count = json.dumps([value]), members([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(requests, "MAX_JSON_VALUES", count)
        assert not requests.has_too_many_values(text)
        patch.setattr(requests, "MAX_JSON_VALUES", count - 1)
        assert requests.has_too_many_values(text)
