"""The gate, and grouped and masked products, on each kernel that declares them."""

import pytest
import torch

import narrowgemm as ng
from harness import exact_operand
from harness.usages import EXPERTS
from tests.conformance.subjects import N, each_kernel


def with_nan_rows(a, rows):
    parts = [a] if isinstance(a, torch.Tensor) else [a.data, *[a.scale] * (a.format.block[0] == 1)]
    for part in parts:
        part.view(torch.uint8)[rows] = 0xFF
    return a


@each_kernel(gated=True, exhaustive=True)
@pytest.mark.parametrize(
    "gate", [ng.Gate("silu"), ng.Gate("silu", alpha=1.702, beta=1, limit=7, interleaved=True)], ids=["halves", "pairs"]
)
def test_a_gate_follows_the_bias(machine, subject, gate):
    n = N + 8  # Hopper's layouts hold gate and up rows in runs of 8
    operands = *subject.plain(exact_operand, n=n), torch.randn(n)
    y = subject.run(*operands, gate=gate, out_dtype=torch.bfloat16, accumulator="float64")
    assert y.shape == (subject.m, n // 2)


@each_kernel(schedule="offsets")
def test_each_expert_meets_its_own_rows_and_the_rest_are_zero(machine, subject):
    for ends in ([1, 1, subject.m - 9, subject.m - 2], [0, 0, 0, subject.m], [0] * EXPERTS):
        a, w = subject.plain(exact_operand, w_batch=(EXPERTS,))
        a, bias = with_nan_rows(a, slice(ends[-1], None)), torch.randint(1, 9, (EXPERTS, N)).float()
        y = subject.run(a, w, bias, offsets=torch.tensor(ends, dtype=torch.int32), accumulator="float64")
        assert y[: ends[-1]].any(1).all()
        assert not y[ends[-1] :].any()


@each_kernel(schedule="counts", exhaustive=True)
def test_masked_rows_reach_no_real_one(machine, subject):
    counts = torch.tensor([subject.m, 0, 1, subject.m - 2], dtype=torch.int32)
    real = torch.arange(subject.m) < counts[:, None]
    a, w = subject.plain(exact_operand, a_batch=(EXPERTS,), w_batch=(EXPERTS,))
    assert subject.run(with_nan_rows(a, ~real), w, counts=counts, accumulator="float64")[real].isfinite().all()
