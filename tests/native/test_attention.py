import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize, quantize
from hypothesis import given, settings

from tests.native import references as plain
from tests.native.attention_cases import TOLERANCE, any_call, tensors, visible

Q8_0 = GGMLQuantizationType.Q8_0


def attention(driver, q, k, v, mask, cell_lists=None, sinks=None, scale=1.0, cap=0.0, q8=False):
    flags = [int(array is not None) for array in (cell_lists, sinks)]
    numbers = [*q.shape, *v.shape, mask.shape[-1], *flags, scale, cap, int(q8)]
    k, v = (quantize(each.astype(np.float32), Q8_0) if q8 else each for each in (k, v))
    output = driver.run("attention", numbers, [q, k, v, mask, cell_lists, sinks])
    return output.reshape(len(q), q.shape[2], q.shape[1], -1)


@settings(max_examples=50)
@given(call=any_call([(16, 16), (64, 64), (80, 48), (128, 128), (576, 512)]))
def test_any_call_gives_attention_as_it_is_defined(driver, call):
    assert abs(attention(driver, *call) - plain.attention(*call)).max() < TOLERANCE


@settings(max_examples=12)
@given(call=any_call([(32, 32), (96, 64), (128, 128)]))
def test_8_bit_cells_give_the_attention_of_the_values_that_they_stand_for(driver, call):
    q, *cells = call[:3]
    k, v = (dequantize(quantize(each.astype(np.float32), Q8_0), Q8_0) for each in cells)
    expected = plain.attention(q, k, v, *call[3:])
    assert abs(attention(driver, *call, q8=True) - expected).max() < TOLERANCE


@pytest.mark.parametrize("value", [60_000, np.inf])
@pytest.mark.parametrize(("tokens", "group"), [(1, 3), (4, 1), (5, 3), (30, 3)])
def test_a_hidden_cell_counts_for_nothing_whatever_it_holds(driver, tokens, group, value):
    q, k, v = tensors(np.random.default_rng(0), tokens, cells=100, group=group)
    seen = np.tri(tokens, 100, 60, bool)
    seen[0, 7] = False
    before = attention(driver, q, k, v, visible(seen)[None, None])
    k[:, :, 7], v[:, :, 7] = value * np.sign(q[:, ::group, 0]), value
    after = attention(driver, q, k, v, visible(seen)[None, None])
    assert abs(after[:, 0] - before[:, 0]).max() < TOLERANCE
