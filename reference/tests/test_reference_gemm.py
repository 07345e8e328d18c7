import itertools

import ml_dtypes
import numpy as np
import pytest

from narrowgemm_formats import FORMATS
from narrowgemm_reference import ACCUMULATORS, MismatchError, dequantize, expect, gemm, integer_gemm, quantize

RANDOM = np.random.default_rng(0)
BF16 = ml_dtypes.bfloat16


def test_every_pair_multiplies_its_dequantized_values():
    x, weight = RANDOM.standard_normal((2, 1, 5, 162)), RANDOM.standard_normal((3, 130, 162))
    for a_format, w_format in itertools.product(FORMATS, FORMATS):
        a, w = quantize(x, a_format), quantize(weight, w_format)
        np.testing.assert_allclose(gemm(a, w), dequantize(a, float) @ dequantize(w, float).swapaxes(1, 2), atol=1e-12)


def test_activations_have_their_textbook_values_and_pass_nan_on():
    x, one = np.float32([[-2], [0.5], [np.nan]]), np.ones((1, 1), np.float32)
    results = {
        name: gemm(x, one, bias=np.float32([0.5]), activation=name)[:, 0] for name in ("relu", "silu", "gelu_tanh")
    }
    np.testing.assert_array_equal(results["relu"], [0, 1, np.nan])
    np.testing.assert_allclose(results["silu"], [-0.27363829, 0.73105858, np.nan])
    np.testing.assert_allclose(results["gelu_tanh"], [-0.10042842, 0.84119199, np.nan])


def test_the_raw_int8_product_ignores_scales():
    a, w = (quantize(RANDOM.standard_normal((rows, 300)), "int8_row") for rows in (4, 5))
    np.testing.assert_array_equal(integer_gemm(a, w), a.data.view(np.int8).astype(int) @ w.data.view(np.int8).T)


def long_product(draw, accumulator):
    a, w = quantize(draw((33, 16384)), "fp8_row"), quantize(draw((256, 16384)), "mxfp4")
    expected = expect(a, w, out_dtype=BF16, accumulator=accumulator)
    assert expected.check(expected.value.astype(BF16)) <= 1
    return expected


DEFAULTS = [name for name in ACCUMULATORS if not name.endswith(("fast", "folded"))]


@pytest.mark.parametrize("accumulator", DEFAULTS)
@pytest.mark.parametrize("draw", [RANDOM.standard_normal, RANDOM.random], ids=["gaussian", "one-sign"])
def test_the_bound_rejects_a_zeroed_row(draw, accumulator):
    expected = long_product(draw, accumulator)
    y = expected.value.astype(BF16)
    y[-1] = 0
    with pytest.raises(MismatchError, match=r"at \[32, "):
        expected.check(y)


@pytest.mark.parametrize("accumulator", DEFAULTS)
def test_the_bound_rejects_a_4_percent_gain_in_every_element_of_one_sign_sums(accumulator):
    expected = long_product(RANDOM.random, accumulator)
    with pytest.raises(MismatchError, match="8448 of 8448"):
        expected.check((1.04 * expected.value).astype(BF16))


@pytest.mark.parametrize("accumulator", DEFAULTS)
def test_the_bound_rejects_a_gain_in_sums_that_cancel(accumulator):
    """These are a hundredth of `sum(|a * w|)`, of which Hopper's fp8 accumulator can really lose 0.7%."""
    expected, gain = long_product(RANDOM.standard_normal, accumulator), 1.25 if accumulator == "hopper_fp8" else 1.04
    with pytest.raises(MismatchError):
        expected.check((gain * expected.value).astype(BF16))


def test_one_wrong_element_is_enough():
    a, w = np.float32([[1, 2], [np.nan, 1], [60000, 60000]]), np.ones((2, 2), np.float32)
    expected, right = expect(a, w, out_dtype=np.float16), np.float16([[3, 3], [np.nan] * 2, [np.inf] * 2])
    assert expected.check(right) == 0
    for at, value in (((0, 1), 3.004), ((0, 0), np.nan), ((0, 0), np.inf), ((1, 1), 0), ((2, 0), -np.inf)):
        wrong = right.copy()
        wrong[at] = value
        with pytest.raises(MismatchError, match="1 of 6"):
            expected.check(wrong)


@pytest.mark.parametrize(
    ("row", "right"), [([np.inf, 1], np.inf), ([-np.inf, 1], -np.inf), ([np.inf, -np.inf], np.nan)]
)
def test_an_infinite_operand_frees_no_output(row, right):
    expected = expect(np.float32([row]), np.ones((1, 2), np.float32))
    assert expected.check(np.float32([[right]])) == 0
    for wrong in (7, -np.inf if right > 0 else np.inf):
        with pytest.raises(MismatchError):
            expected.check(np.float32([[wrong]]))
