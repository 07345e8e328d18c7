"""Split sums, pipelines and configs that only some calls reach."""

import re

import pytest
import torch

import narrowgemm as ng
from harness import MACHINES, gemm_problem, on, random_operand
from narrowgemm.backend import journal, kernels, pin
from narrowgemm.testing import check_gemm
from tests.regressions.operands import fp8


def small_integers(rows, k, device):
    return fp8(torch.randint(-2, 3, (rows, k)), device)


def exact_product(a, w):
    return (ng.dequantize(a, torch.float64) @ ng.dequantize(w, torch.float64).T).float()


@on("sm90")
def test_a_hundred_identical_calls_give_one_bit_pattern(machine, gemms):
    a = random_operand("fp8_group128", (4, 4096), "cuda")
    for w in gemms(a, ng.quantize(torch.randn(7168, 4096, device="cuda"), "fp8_block128")):
        results = torch.stack([ng.gemm(a, w) for _ in range(100)])
        check_gemm(results[0], a, w)
        assert (results.view(torch.int16) == results[0].view(torch.int16)).all()


@pytest.mark.emulated
@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
def test_a_decode_shape_is_summed_without_float_atomics(target):
    """The emulator always takes one order, so repeating a call there would show nothing."""
    from narrowgemm_emulator import emulate

    a, w = (ng.quantize(torch.zeros(rows, 4096), f) for rows, f in ((4, "fp8_group128"), (7168, "fp8_block128")))
    with emulate(target, workgroups=[0]) as run:
        ng.gemm(a, ng.prepare(w, activations=a.format))
    assert run.launches
    assert not any(re.search(r"atomic_\w*f(16|32|64)", launch.assembly) for launch in run.launches)


@MACHINES
@pytest.mark.exhaustive
def test_a_row_has_the_same_bits_alone_and_in_any_batch(machine, gemms):
    a = random_operand("fp8_row", (257, 4096), machine.device)
    for w in gemms(a, random_operand("fp8_row", (512, 4096), machine.device)):
        batches = [ng.QTensor.from_parts(a.data[-m:], a.scale[-m:], a.format) for m in (1, 2, 33, 257)]
        alone, *others = (ng.gemm(batch, w, out_dtype=torch.float32, batch_invariant=True) for batch in batches)
        check_gemm(alone, batches[0], w, batch_invariant=True)
        assert all(torch.equal(y[-1:], alone) for y in others)


@on("gfx950", "gfx1250")
@pytest.mark.exhaustive
def test_a_long_pipeline_never_refills_a_slot_that_is_being_read(machine, gemms):
    """One tile of the large problem's config: the emulator finds races from the waits, and not from timing."""
    a = small_integers(256, 3072, machine.device)
    for w in gemms(a, small_integers(256, 3072, machine.device)):
        kernel = next(kernel for kernel in kernels() if kernel.name == ng.explain(a, w).kernel)
        large = gemm_problem(machine.target, a.format, w.format, 16384, 7168, 3072, w_layout=w.layout)
        with pin(kernel.name, kernel.configs(large)[0]):
            assert torch.equal(ng.gemm(a, w, out_dtype=torch.float32), exact_product(a, w))


@MACHINES
@pytest.mark.exhaustive
def test_every_candidate_is_exact_on_a_problem_smaller_than_its_tile(machine, gemms):
    a = small_integers(16, 32, machine.device)
    for w in gemms(a, small_integers(32, 32, machine.device)):
        with journal() as ran:
            ng.gemm(a, w, out_dtype=torch.float32)
        for config in ran[0].kernel.configs(ran[0].problem):
            with pin(ran[0].kernel.name, config):
                assert torch.equal(ng.gemm(a, w, out_dtype=torch.float32), exact_product(a, w)), config
