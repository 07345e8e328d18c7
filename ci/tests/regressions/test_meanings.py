"""Layouts, scales and kinds of fp8 that a tensor's shape does not reveal."""

import numpy as np
import pytest
import torch

import narrowgemm as ng
from harness import MACHINES
from narrowgemm.compat import aiter
from narrowgemm_formats import to_fnuz
from tests.regressions.operands import amid, ones, with_unit_scales


@MACHINES
@pytest.mark.parametrize(
    ("m", "biased"),
    [
        (1, False),
        (128, True),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in ((1, True), (16, False), (16, True), (128, False))
        ),
    ],
)
def test_a_weight_packed_once_serves_every_m_with_and_without_a_bias(machine, gemms, m, biased):
    weight = torch.randint(-127, 128, (128, 128), dtype=torch.int8, device=machine.device)
    bias = torch.randint(-9, 10, (128,), device=machine.device).bfloat16() if biased else None
    identity = torch.eye(128, dtype=torch.int8, device=machine.device)
    for w in gemms(with_unit_scales(identity, "int8_row"), with_unit_scales(weight, "int8_row")):
        y = ng.gemm(with_unit_scales(identity[:m], "int8_row"), w, bias=bias)
        assert torch.equal(y, weight.T[:m].bfloat16() + (bias if biased else 0))


@MACHINES
def test_one_scale_is_not_read_as_one_for_each_row(machine, gemms):
    a, w = (amid(0xFF, ones("fp8_tensor", rows, 128, machine.device)) for rows in (4, 16))
    a.scale.fill_(2), w.scale.fill_(3)
    for packed in gemms(a, w):
        assert (ng.gemm(a, amid(0xFF, packed)) == 768).all()
        assert (aiter.gemm_a8w8(a.data, w.data, a.scale, w.scale) == 768).all()
    with pytest.raises(ValueError, match=r"scale has shape \[1\]"):
        ng.QTensor.from_parts(a.data, a.scale, "fp8_row")


@MACHINES
def test_the_kind_of_fp8_comes_from_the_tensor_and_not_from_build_variables(machine, gemms, monkeypatch):
    for variable in ("GPU_ARCHS", "PYTORCH_ROCM_ARCH", "AMDGPU_TARGETS"):
        monkeypatch.setenv(variable, "gfx942")
    codes = torch.full((16, 128), 0x40, dtype=torch.uint8, device=machine.device)
    a = with_unit_scales(codes.view(torch.float8_e4m3fn), "fp8_row")
    for w in gemms(a, a):
        assert (ng.gemm(a, w) == 512).all()
    with pytest.raises(TypeError, match="float8_e4m3fnuz"):
        with_unit_scales(codes.view(torch.float8_e4m3fnuz), "fp8_row")


def test_a_tiny_negative_never_becomes_fnuzs_nan():
    codes = ng.quantize(torch.tensor([-1e-10, -0.0]), "fp8_tensor", scale=1.0).data.view(torch.uint8).numpy()
    np.testing.assert_array_equal(codes, [0x80, 0x80])
    np.testing.assert_array_equal(to_fnuz(codes, "e4m3fn")[0], [0, 0])
    with pytest.raises(ValueError, match="e4m3fnuz"):
        ng.Format(element="e4m3fnuz", scale="float32", block=(None, None))
