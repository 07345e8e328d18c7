import ml_dtypes
import numpy as np
import pytest

from narrowgemm_reference import Gate, MismatchError, expect, gemm, prologue, quantize

BF16 = ml_dtypes.bfloat16


def test_each_step_has_its_textbook_value():
    x = np.float32([[1, 2, 3, 6]])
    fused = prologue(x, residual=np.float32([[1, 0, -1, -4]]), norm="rms", eps=0, norm_weight=x[0])
    assert (fused.residual.tolist(), fused.value.tolist()) == ([[2] * 4], x.tolist())
    layer = prologue(x, norm="layer", eps=0.5, norm_bias=np.float32([1])).value
    assert layer.tolist() == [[0, 0.5, 1, 2.5]]
    assert prologue(x, multiplier=np.float32([2, 1, 1, 1]), hadamard=4).value.tolist() == [[6.5, -1.5, -2.5, 1.5]]
    gate = Gate("relu", beta=1, limit=2.5, interleaved=True)
    assert prologue(x, gate=gate).value.tolist() == [[3, 8.75]]


def test_a_gate_sees_g_and_u_in_the_output_type():
    a, w, gate = np.float32([[1]]), np.float32([[257], [259]]), Gate("relu")
    y = gemm(a, w, gate=gate, out_dtype=BF16)
    assert y.item() == 256 * 260
    expected = expect(a, w, gate=gate, out_dtype=BF16)
    assert expected.check(y.astype(BF16)) <= 1
    with pytest.raises(MismatchError):
        expected.check(y * 1.02)


@pytest.mark.parametrize("name", ["fp8_row", "mxfp4", "nvfp4", "int8_tensor", "int4:float16:1x32:zero_point"])
def test_a_fused_quantizer_may_differ_in_the_last_place_and_no_more(name):
    x = np.random.default_rng(0).standard_normal((6, 256)).astype(BF16)
    x[1] = 0
    fused = prologue(x, norm="layer", hadamard=32)
    for values in (fused.value, fused.least, fused.greatest):
        fused.check(quantize(values, name))
    wrong = quantize(fused.value, name)
    wrong.data[5, 7] ^= 1
    with pytest.raises(MismatchError, match="elements, 1 of"):
        fused.check(wrong)
    with pytest.raises(MismatchError, match="among the scales"):
        fused.check(quantize(fused.value * BF16(1.2), name, global_scale=wrong.global_scale))
