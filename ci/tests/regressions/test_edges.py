"""Reads and writes past M, N or K, and padding that reaches real rows.

The emulator faults on any stray byte. On a GPU, a read whose value is discarded shows only under compute-sanitizer.
"""

from dataclasses import replace

import pytest
import torch

import narrowgemm as ng
from harness import MACHINES
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import pin
from tests.regressions.operands import amid, ones

pytestmark = MACHINES


def tiled_scales(machine):
    return "aiter_gfx1250_scales" if machine.target == "gfx1250" else "aiter_gfx950_scales"


def test_a_ragged_last_tile_leaves_the_rows_after_it_alone(machine, gemms):
    a = ones("fp8_row", 33, 256, machine.device)
    for w in gemms(a, ones("fp8_row", 128, 256, machine.device)):
        buffer = torch.full((64, 128), -7, dtype=torch.bfloat16, device=machine.device)
        ng.gemm(a, w, out=buffer[:33])
        assert (buffer[:33] == 256).all()
        assert (buffer[33:] == -7).all()


def test_a_ragged_last_tile_fetches_no_scales_past_its_rows(machine, gemms):
    a = ones("fp8_group128", 400, 512, machine.device)
    for w in gemms(a, ones("fp8_block128", 256, 512, machine.device)):
        assert (ng.gemm(a, w) == 512).all()


@pytest.mark.parametrize("k", [288, 1664])
def test_mxfp4_takes_a_k_that_is_not_a_multiple_of_256(machine, gemms, k):
    a = amid(0xFF, ones("mxfp4", 32, k, machine.device))
    for w in gemms(a, ones("mxfp4", 128, k, machine.device)):
        assert (ng.gemm(a, amid(0xFF, w)) == k).all()


def test_every_split_of_a_packed_k_stays_inside_it(machine, gemms):
    a = ones("mxfp4", 32, 1024, machine.device)
    for w in gemms(a, ones("mxfp4", 128, 1024, machine.device)):
        chosen = ng.explain(a, w)
        splits = (1, 2, 4) if hasattr(chosen.config, "splits") else ()
        for config in [replace(chosen.config, splits=count) for count in splits] or [chosen.config]:
            with pin(chosen.kernel, config):
                assert (ng.gemm(a, w) == 1024).all()


def test_the_tail_of_k_ignores_the_bytes_after_the_scales(machine, gemms):
    a = ones(torch.bfloat16, 16, 96, machine.device)
    for w in gemms(a, ones("mxfp4", 128, 96, machine.device)):
        for byte in (0x00, 0xFF):
            assert (ng.gemm(amid(byte, a), amid(byte, w)) == 96).all()


def test_the_scales_of_padding_rows_never_reach_real_ones(machine, gemms):
    plain = ones("mxfp4", 3, 512, machine.device)
    tiled = in_layout(plain, tiled_scales(machine))
    padding = in_layout(replace(plain, scale=torch.zeros_like(plain.scale)), tiled.layout).scale != 0
    assert padding.sum() >= 29 * 16
    for w in gemms(tiled, ones("mxfp4", 256, 512, machine.device)):
        for code in (0, 254, 255):
            tiled.scale[padding] = code
            assert (ng.gemm(tiled, w) == 512).all()
            assert (ng.gemm(amid(code, plain), w) == 512).all()


def test_a_quantizer_writes_its_padding_too(machine, quantized):
    x = torch.ones(1, 96, dtype=torch.bfloat16, device=machine.device)
    layout = tiled_scales(machine)
    with ng.use(backend="reference"):
        expected = ng.quantize(x.cpu(), "mxfp4", layout=layout)
    for byte in (0x00, 0xFF):
        out = expected.to(machine.device).map(lambda part, byte=byte: torch.full_like(part, byte))
        for q in quantized(x, "mxfp4", out=out):
            assert torch.equal(q.scale.cpu(), expected.scale)
            assert torch.equal(q.data.cpu(), expected.data)
