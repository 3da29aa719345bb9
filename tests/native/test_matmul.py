import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.native.ops import GGML, matmul


def matrices(rows, width, tokens, batches=1):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(rows, width), scale=width**-0.5).astype(np.float16)
    return weights, rng.normal(size=(batches, tokens, width)).astype(np.float32)


@settings(max_examples=100)
@given(
    rows=st.sampled_from([8, 16, 40, 48, 384]),
    width=st.sampled_from([4, 30, 380, 384, 388, 1536]),
    tokens=st.integers(1, 64),
    batches=st.integers(1, 2),
    threads=st.sampled_from([1, 2, 5]),
)
def test_any_shape_gives_the_product(rows, width, tokens, batches, threads):
    weights, inputs = matrices(rows, width, tokens, batches)
    error = matmul(weights, inputs, threads=threads) - inputs @ weights.T.astype(float)
    assert abs(error).max() < 5e-5


def test_many_tokens_take_our_kernel_where_avx2_is_the_widest():
    weights, inputs = matrices(rows=384, width=384, tokens=64)
    # Within one kernel, a token's result does not depend on how many others there are.
    many, few = matmul(weights, inputs)[:, :12], matmul(weights, inputs[:, :12])
    ours = GGML.ggml_cpu_has_avx2() and not GGML.ggml_cpu_has_avx512()
    assert np.array_equal(many, few) != bool(ours)
