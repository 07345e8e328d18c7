"""Rounding, zeros, special values and long sums."""

import pytest
import torch

import narrowgemm as ng
from harness import MACHINES, guarded_operand
from tests.regressions.operands import fp8

pytestmark = MACHINES


@pytest.mark.parametrize(("format", "largest"), [("fp8_row", 448), ("int8_row", 127)])
def test_a_zero_row_stays_zero_beside_a_ragged_one(machine, quantized, format, largest):
    x = guarded_operand(torch.tensor([[0.0], [0.5]], dtype=torch.bfloat16, device=machine.device).repeat(1, 33))
    for q in quantized(x, format):
        assert q.data.float().tolist() == [[0] * 33, [largest] * 33]
        assert q.scale.flatten().tolist() == [1, float(torch.tensor(0.5) / largest)]


def test_mxfp4_ties_go_to_even(machine, quantized):
    x = torch.tensor([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, *[0] * 24]], dtype=torch.bfloat16, device=machine.device)
    for q in quantized(x, "mxfp4"):
        assert (q.scale.tolist(), bytes(q.data[0].tolist()).hex()) == ([[127]], "07224466" + "00" * 12)
        assert ng.dequantize(q)[0, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, 4]


@pytest.mark.parametrize("format", ["mxfp4", pytest.param("mxfp8", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_special_value_marks_its_own_block_alone(machine, quantized, format, special):
    x = torch.ones(1, 64, dtype=torch.bfloat16, device=machine.device)
    x[0, 5] = special
    for q in quantized(x, format):
        assert q.scale[0, 0] == 255
        assert ng.dequantize(q)[0, 32:].tolist() == [1] * 32


def test_small_terms_survive_a_large_first_one(machine, gemms):
    """Hopper's short accumulator may drop the ones until it is first moved to float32, which is within 512 of K."""
    values = torch.ones(64, 16384)
    values[:, 0] = 256
    a = fp8(values, machine.device)
    for w in gemms(a, a):
        allowed = 512 if ng.explain(a, w).accumulator == "hopper_fp8" else 0
        assert (ng.gemm(a, w, out_dtype=torch.float32) - 81919).abs().max() <= allowed
