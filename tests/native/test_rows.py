import numpy as np
import pytest


@pytest.mark.parametrize("size", [0, 1e-4, 1, 300])
@pytest.mark.parametrize("width", [32, 96, 1024])
def test_each_row_kernel_gives_what_it_is_defined_as(driver, width, size):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(2, width)) * [[size], [1]]).astype(np.float32)
    output = driver.run("rows", [width, 1e-5], [a, b])
    assert np.array_equal(output[7 * width :].view(np.float16), a.astype(np.float16))

    a, b, half = a.astype(float), b.astype(float), width // 2
    apart = (a[:half] + 1j * a[half:]) * (b[:half] + 1j * b[half:])
    expected = [
        a + b,
        a * b,
        a * (1 + np.tanh(a / 2)) / 2 * b,
        a / np.sqrt(np.mean(a**2) + 1e-5),
        (a - a.mean()) / np.sqrt(a.var() + 1e-5),
        np.concatenate([apart.real, apart.imag]),
        (a.view(complex) * b.view(complex)).view(float),
    ]
    for result, wanted in zip(output[: 7 * width].reshape(7, -1), expected, strict=True):
        assert abs(result - wanted).max() <= 1e-6 * abs(wanted).max()
