"""The two passes round Hopper's MXFP4 x MXFP4 GEMM are plain Triton, so the AMD emulator can run them."""

from dataclasses import replace

import pytest
import torch
import triton

import narrowgemm as ng
from harness import random_operand
from harness.hopper import A4W4
from narrowgemm._dispatch.settings import current_settings
from narrowgemm._ops.gemm import gemm_call
from narrowgemm.testing import check_gemm
from narrowgemm_emulator import emulate

pytestmark = pytest.mark.emulated


@triton.jit
def nothing():
    pass


@pytest.fixture
def run(monkeypatch):
    from narrowgemm_gluon.sm90.kernels import mxfp4_activations

    for name in ("gdc_wait", "gdc_launch_dependents"):
        monkeypatch.setattr(mxfp4_activations, name, nothing)

    def run(launch, tensors):
        copy = triton.jit(launch.function.fn, do_not_specialize=launch.function.do_not_specialize)
        with emulate("gfx950"):
            replace(launch, function=copy, options={})(tensors)

    return run


def test_narrow_rows_are_exact_in_e5m2_and_wide_ones_are_computed_again(run):
    batch, m, n, k = 2, 7, 75, 330
    a, plain = random_operand("mxfp4", (batch, m, k)), random_operand("mxfp4", (batch, n, k))
    plain.data[..., :16] = 0  # so that a wide row's small blocks alone make its output
    for row, span in enumerate((26, 27, 100), start=1):
        a.scale[..., row, :], a.scale[..., row, 0] = 100, 100 + span
    a.scale[..., 4, 7] = 255
    bias, out = torch.randn(batch, n) * 2**-26, torch.full((batch, m, n), -1.0)
    with ng.use(target="sm90"):
        w = ng.prepare(plain, activations="mxfp4")
        problem = gemm_call(a, w, bias=bias, out=out).problem(current_settings())
    plan = A4W4.kernel.plan(problem, A4W4.kernel.configs(problem)[0])
    scratch = torch.full((plan.scratch["scratch"],), 0xFF, dtype=torch.uint8)
    tensors = {"a": a.data, "a_scale": a.scale, "w": w.data, "w_scale": w.scale, "bias": bias, "out": out}
    narrowing, _, recomputing = plan.launches

    run(narrowing, tensors | {"scratch": scratch})
    size = batch * m * (k + -k % 16)
    elements = scratch[:size].view(torch.float8_e5m2).view(batch, m, -1).double()
    factors = scratch[size:][: 4 * batch * m].view(torch.float32).view(batch, m)
    wide = factors == 0
    assert [row.nonzero().flatten().tolist() for row in wide] == [[2, 3, 4]] * batch
    assert torch.equal((elements[..., :k] * factors[..., None])[~wide], ng.dequantize(a, torch.float64)[~wide])

    run(recomputing, tensors | {"scratch": scratch})
    assert (out[~wide] == -1).all()
    expected = ng.gemm(a, plain, bias=bias, out_dtype=torch.float32)
    check_gemm(torch.where(wide[..., None], out, expected), a, plain, bias=bias, accumulator="float32")
