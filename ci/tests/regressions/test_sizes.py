"""Offsets past 32 bits, and grids past 65535."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import narrowgemm as ng
from harness import MACHINES, on
from narrowgemm.backend import journal
from tests.regressions.operands import ones


def zeros(machine, *shape):
    """bf16. On the CPU, only the pages that are touched take memory."""
    if machine.device == "cuda":
        return torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    return torch.from_numpy(np.zeros(shape, np.int16)).view(torch.bfloat16)


def emulating_only(machine, workgroups):
    if machine.device == "cuda":
        return nullcontext()
    from narrowgemm_emulator import emulate

    return emulate(machine.target, workgroups=workgroups)


def rows_of(q, rows):
    return ng.dequantize(ng.QTensor.from_parts(q.data[rows], q.scale[rows], q.format))


@MACHINES
def test_a_quantizer_reaches_rows_that_are_2_gib_apart(machine, quantized):
    x = zeros(machine, 2 * 2**30 + 4096).as_strided((3, 4096), (2**30, 1))
    x[-1] = 1
    for q in quantized(x, "fp8_group128"):
        assert torch.equal(ng.dequantize(q, torch.bfloat16), x)


@on("sm90")
def test_a_quantizer_reaches_the_row_after_2_to_the_31_elements(machine, quantized):
    x = zeros(machine, 524289, 4096)
    x[-1] = 1
    for q in quantized(x, "fp8_group128"):
        assert (rows_of(q, slice(-1, None)) == 1).all()
        assert not q.data[:-1].view(torch.int64).any()


@MACHINES
def test_a_quantizer_launches_more_than_65535_tiles_of_rows(machine):
    x = zeros(machine, 65535 * 16 + 1, 128)
    checked = slice(None) if machine.device == "cuda" else slice(-17, None)
    x[checked] = 1
    with emulating_only(machine, [-2, -1]), journal() as ran:
        q = ng.quantize(x, "fp8_group128")
    assert ran[0].config.count(ran[0].problem) > 65535
    assert (rows_of(q, checked) == 1).all()


@on("sm90")
@pytest.mark.parametrize("m", [30720, 30840, 32768, 32769])
def test_a_ragged_output_on_either_side_of_2_gib(machine, gemms, m):
    a = ones("fp8_group128", m, 128, "cuda")
    for w in gemms(a, ones("fp8_block128", 34816, 128, "cuda")):
        assert (ng.gemm(a, w, out=zeros(machine, m, 34816)) == 128).all()


@on("gfx950", "gfx1250")
@pytest.mark.exhaustive
@pytest.mark.parametrize("m", [30720, 30840, 32768, 32769])
def test_the_last_tiles_of_an_output_on_either_side_of_2_gib(machine, gemms, m):
    a = ones("fp8_group128", m, 128, machine.device)
    for w in gemms(a, ones("fp8_block128", 34816, 128, machine.device)):
        with emulating_only(machine, [0, *range(-8, 0)]):
            y = ng.gemm(a, w, out=zeros(machine, m, 34816))
        assert (y[0, 0], y[-1, -1]) == (128, 128)
        assert machine.device == "cpu" or (y == 128).all()
        assert set(y[-256:].unique().tolist()) <= {0, 128}
