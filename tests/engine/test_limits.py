from dataclasses import replace

import pytest

from warmlane_common.config.schema import LimitSettings, LoadSettings
from warmlane_common.errors import UserError
from warmlane_engine.limits import OVERHEAD_BYTES, Shape, as_loaded, engine_bytes, resolve_limits

GIB = 2**30
SEVEN_B = Shape(context_tokens=131_072, weights_bytes=4 * GIB, cell_bytes=512 * 1024)


def test_defaults_shrink_to_fit_the_budget():
    limits = resolve_limits(LimitSettings(), SEVEN_B, 8 * GIB)
    assert limits.max_batch_total_tokens == limits.max_total_tokens == 7424
    assert limits.max_input_length == 7423
    assert 0 <= 8 * GIB - engine_bytes(SEVEN_B, limits) < 256 * SEVEN_B.cell_bytes


HYBRID = Shape(131_072, 3 * GIB, 2**15, recurrent=True, state_bytes=50 * 2**20, rolls_back=True)


@pytest.mark.parametrize(
    ("shape", "budget_gib", "expected"),
    [
        (HYBRID, 4, (2, 0, 12_544)),
        (HYBRID, 8, (32, 0, 32_768)),
        (HYBRID, 32, (32, 3, 32_768)),
        (replace(HYBRID, rolls_back=False), 32, (32, 0, 32_768)),
        (replace(HYBRID, state_bytes=2**18), 8, (128, 3, 32_768)),
        (replace(HYBRID, cell_bytes=0), 4, (5, 0, 32_768)),
    ],
)
def test_recurrent_states_and_cells_share_the_budget(shape, budget_gib, expected):
    limits = resolve_limits(LimitSettings(), shape, budget_gib * GIB)
    assert (limits.max_sequences, limits.rollback_tokens, limits.max_batch_total_tokens) == expected
    states = (limits.slots + 1) * (1 + limits.rollback_tokens) * shape.state_bytes
    taken = shape.weights_bytes + expected[2] * shape.cell_bytes + states + OVERHEAD_BYTES
    assert engine_bytes(shape, limits) == taken <= budget_gib * GIB


def test_a_budget_without_room_for_recurrent_states_is_refused():
    with pytest.raises(UserError, match=r"recurrent states and 256 KV cells .* need 3.5 GiB"):
        resolve_limits(LimitSettings(), HYBRID, int(3.45 * GIB))


def test_the_default_cache_grows_to_hold_one_longest_request():
    assert resolve_limits(LimitSettings(), SEVEN_B, 99 * GIB).max_batch_total_tokens == 32_768
    settings = LimitSettings(max_total_tokens=100_000)
    assert resolve_limits(settings, SEVEN_B, 99 * GIB).max_batch_total_tokens == 100_000


@pytest.mark.parametrize(
    ("settings", "budget", "message"),
    [
        ({}, 4 * GIB, "memory_budget is 4.0 GiB"),
        ({"max_batch_total_tokens": 32_768}, 8 * GIB, "32,768 KV cells .* need 20.4 GiB"),
        ({"max_total_tokens": 200_000}, 999 * GIB, "trained on 131,072"),
        ({"max_input_length": 131_072}, 999 * GIB, "max_input_length is 131,072"),
    ],
)
def test_what_cannot_fit_is_refused(settings, budget, message):
    with pytest.raises(UserError, match=message):
        resolve_limits(LimitSettings(**settings), SEVEN_B, budget)


def test_an_embedding_model_reads_what_its_makers_say_or_else_what_fits():
    def longest(budget, input_tokens=0, **settings):
        shape = Shape(32_768, GIB, 2**20, task="embed", input_tokens=input_tokens)
        return resolve_limits(LimitSettings(**settings), shape, budget).max_input_length

    assert longest(99 * GIB, input_tokens=256) == 256
    assert longest(99 * GIB, input_tokens=256, max_input_length=32_768) == 32_768
    assert (longest(99 * GIB), longest(2 * GIB)) == (8192, 512)
    with pytest.raises(UserError, match="reads at most 32,768"):
        longest(99 * GIB, max_input_length=32_769)
    with pytest.raises(UserError, match="an input of 1,024 tokens"):
        longest(2 * GIB, max_input_length=1024)


def test_8_bit_cells_need_heads_of_whole_blocks():
    shape, settings = Shape(512, 0, 640, head_size=64), LoadSettings(kv_type="q8_0")
    assert as_loaded(shape, settings).cell_bytes == 340
    with pytest.raises(UserError, match="multiple of 32, and this model's is 48"):
        as_loaded(replace(shape, head_size=48), settings)
