import ml_dtypes
import numpy as np
import pytest

from narrowgemm_formats import Format
from narrowgemm_reference import Experts, Gate, MismatchError, combine, expect, expect_moe, gemm, moe, quantize, route

BF16 = ml_dtypes.bfloat16
NUMBERED = np.arange(1.0, 5)[:, None, None] * np.ones((4, 2, 128))


def test_routing_is_stable_and_leaves_out_skipped_slots():
    routing = route(np.array([[3, 0], [-1, 3], [9, 2], [2, 2]]), 2, expert_map=np.array([-1, -1, 0, 1]))
    assert routing.offsets.tolist() == [3, 5]
    assert routing.gather[:5].tolist() == [2, 3, 3, 0, 1]
    assert routing.positions.tolist() == [3, -1, -1, 4, -1, 0, 1, 2]


def test_a_skipped_slot_adds_nothing_whatever_its_row_and_weight_hold():
    y, weights = np.float32([[1], [np.nan], [4]]), np.float32([[0.5, np.nan], [2, 3]])
    assert combine(y, np.array([[0, -1], [2, 0]]), weights).tolist() == [[0.5], [11]]


def test_grouped_rows_meet_their_matrix_and_the_rest_are_zero():
    options = {"offsets": np.array([1, 1, 0, 3]), "bias": np.arange(8.0).reshape(4, 2)}
    y = gemm(np.ones((4, 128)), quantize(NUMBERED, "fp8_row"), **options)
    np.testing.assert_allclose(y, [[128, 129], [518, 519], [518, 519], [0, 0]], rtol=1e-6)
    expected = expect(np.ones((4, 128)), quantize(NUMBERED, "fp8_row"), **options)
    assert expected.check(y) == 0
    assert not expected.bound[3].any()


def test_masked_rows_are_free():
    a, counts = np.ones((4, 2, 128)), np.array([2, 0, 1, 7])
    y = gemm(a, NUMBERED, counts=counts)
    assert y[..., 0].tolist() == [[128, 128], [0, 0], [384, 0], [512, 512]]
    assert expect(a, NUMBERED, counts=counts).check(np.where(y == 0, np.nan, y)) == 0


def layer(draw, activations, intermediate, static=None, hadamard=None):
    random = np.random.default_rng(1)
    draw = getattr(random, draw)
    x = draw((9, 512)).astype(BF16)
    gate_up, down = quantize(draw((6, 768, 512)) / 22, "mxfp4"), quantize(draw((6, 512, 384)) / 20, "mxfp4")
    experts = Experts(
        gate_up,
        down,
        Gate("silu"),
        intermediate=intermediate and Format.of(intermediate),
        intermediate_scale=static,
        hadamard=hadamard,
    )
    a = quantize(x, activations) if activations else x
    return a, experts, random.integers(0, 6, (9, 4)), random.uniform(0.5, 1, (9, 4)).astype(np.float32)


@pytest.mark.parametrize("draw", ["standard_normal", "random"])
@pytest.mark.parametrize(
    "formats",
    [
        (None, None),
        ("fp8_row", "fp8_group128"),
        ("int8_row", "int8_row"),
        ("mxfp8", "mxfp8"),
        ("mxfp4", "mxfp4"),
        ("mxfp8", "mxfp8", None, 32),
        ("fp8_tensor", "fp8_tensor", np.float32([0.5])),
        ("nvfp4", "nvfp4", np.float32([0.1])),
    ],
    ids=lambda formats: str(formats[1]),
)
def test_the_layers_bound_holds_and_rejects_a_lost_slot(draw, formats):
    a, experts, ids, weights = layer(draw, *formats)
    y = moe(a, experts, ids, weights, out_dtype=BF16)
    assert expect_moe(a, experts, ids, weights, out_dtype=BF16, worst_case=True).check(y) <= 1
    accumulator = "hopper_fp8" if "fp8" in str(formats[1]) else "float32"
    expected = expect_moe(a, experts, ids, weights, out_dtype=BF16, accumulator=accumulator)
    assert expected.check(y) <= 1
    ids[4, 1:3] = -1 if "fp4" in str(formats[1]) else (-1, ids[4, 2])
    with pytest.raises(MismatchError, match=r"at \[4, "):
        expected.check(moe(a, experts, ids, weights, out_dtype=BF16))
