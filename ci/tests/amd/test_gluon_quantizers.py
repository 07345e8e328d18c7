"""The Gluon MX quantizers for gfx950 and gfx1250 give the reference's bytes, in few instructions."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import narrowgemm as ng
from counts import count
from counts.gluon_cases import record
from counts.gluon_lean import MOST_VECTOR_PER_ELEMENT, vector_per_element
from harness import checked_quantize, guarded_operand, on
from harness.inputs import every_16_bit_value, special_rows, tie_rows
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import pin
from narrowgemm.testing import check_quantized
from narrowgemm_emulator import emulate
from narrowgemm_formats import ROUNDINGS
from narrowgemm_gluon.amd.limits import LDS_BYTES

TARGETS = ("gfx950", "gfx1250")
BOTH = on(*TARGETS)
GOLDEN = Path(__file__).parents[2] / "golden"
FORMATS = ("mxfp4", "mxfp8", "e5m2:e8m0:1x32")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
K = 512


def name(target):
    return f"gluon.{target}.quantize_mx"


def checked_quantize_into(kernel, x, out):
    with pin(kernel):
        ng.quantize(x, out.format, out=out)
    check_quantized(out, x)
    return out


def variants():
    """For CI, a seeded draw of one input type for each target, format and rule."""
    draw = random.Random(0)
    for target, format, rounding in itertools.product(TARGETS, FORMATS, ROUNDINGS):
        sampled = draw.choice(DTYPES) if format != FORMATS[-1] or rounding == "floor" else None
        for dtype in DTYPES:
            marks = [pytest.mark.emulated, *[pytest.mark.exhaustive] * (dtype != sampled)]
            marks += [pytest.mark.older_amd] * (target == "gfx950" and dtype == sampled and rounding == "floor")
            yield pytest.param(target, format, rounding, dtype, id=f"{target}-{format}-{rounding}-{dtype}", marks=marks)


@pytest.mark.parametrize(("target", "format", "rounding", "dtype"), list(variants()))
def test_every_rule_and_input_type(target, format, rounding, dtype):
    """Ties, special blocks, every 16-bit value, and maxima on both sides of every rule's threshold."""
    narrow = torch.bfloat16 if dtype == torch.float32 else dtype
    sizes = torch.arange(0x3C00, 0x4000).to(torch.int16).view(narrow).to(dtype)
    if dtype == torch.float32:
        sizes = sizes[:128]
        sizes = torch.cat([sizes, sizes.nextafter(2 * sizes), sizes.nextafter(0 * sizes)])
    maxima = (sizes[:, None] * torch.linspace(-1, 1, 32).to(dtype)).view(-1, K)
    parts = [tie_rows(ng.Format.of(format).element, K), special_rows(K), every_16_bit_value(narrow, K), maxima]
    with emulate(target) as run:
        checked_quantize(name(target), torch.cat([part.to(dtype) for part in parts]), format, rounding=rounding)
    (launch,) = run.launches
    assert count(launch.assembly).spills == 0
    assert any(opcode.startswith("v_cvt_scalef32_pk") for opcode in launch.counts.opcodes)


@pytest.mark.emulated
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("index", [0, 1], ids=["large", "small"])
@pytest.mark.parametrize("tiled", [False, True], ids=["plain", "tiled"])
@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        pytest.param(*pair, marks=[pytest.mark.exhaustive] * (pair != ("mxfp4", torch.bfloat16)))
        for pair in itertools.product(FORMATS[:2], DTYPES)
    ],
    ids=str,
)
def test_every_config_writes_every_byte_on_both_sides_of_its_edges(target, index, tiled, format, dtype):
    kernel = record(name(target))
    strip, layout = kernel.strips[index], kernel.layouts[tiled]
    heights = itertools.cycle((1, strip.rows - 1, strip.rows + 1, 33))
    for rows, blocks in zip(heights, (3, 7, 8, 9, 19, strip.blocks - 1, 2 * strip.blocks + 5), strict=False):
        x = guarded_operand(torch.randn(2, rows, 32 * blocks).to(dtype), "padded")
        with emulate(target) as run:
            q = checked_quantize(kernel.name, x, format, config=strip, layout=layout)
        (launch,) = run.launches
        assert launch.counts.bytes_written == q.data.numel() + q.scale.numel()
        assert torch.equal(q.scale, in_layout(q.plain(), layout).scale)
        assert count(launch.assembly).spills == 0
        assert launch.counts.lds_bytes <= LDS_BYTES[target]
        loads = {
            opcode
            for opcode in launch.counts.opcodes
            if opcode.startswith(("buffer_load", "global_load", "tensor_load"))
        }
        ragged = {"buffer_load_b128"} if blocks % 8 else set()
        assert loads == ({"buffer_load_dwordx4"} if target == "gfx950" else {"tensor_load_to_lds"} | ragged)


@pytest.mark.emulated
@pytest.mark.parametrize("target", TARGETS)
def test_scales_may_lie_column_by_column(target):
    x = torch.randn(5, 288).bfloat16()
    out = ng.quantize(torch.zeros_like(x), "mxfp4")
    out = ng.QTensor.from_parts(out.data, guarded_operand(out.scale, "transposed"), "mxfp4")
    with emulate(target):
        assert checked_quantize_into(name(target), x, out).scale.stride() == (1, 5)


@BOTH
@pytest.mark.parametrize(("format", "prefix"), [("mxfp4", "torchao_even"), ("mxfp8", "torchao_e4m3_rceil")])
def test_golden_bytes(machine, format, prefix):
    vectors = np.load(GOLDEN / f"{format}_bf16.npz")
    q = checked_quantize(name(machine.target), torch.from_numpy(vectors["x"]).bfloat16().to(machine.device), format)
    assert np.array_equal(q.scale.cpu().numpy(), vectors[f"{prefix}_scale"])
    assert np.array_equal(q.data.view(torch.uint8).cpu().numpy(), vectors[f"{prefix}_q"])


@pytest.mark.emulated
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tiled", [False, True], ids=["plain", "tiled"])
def test_mxfp4_takes_few_vector_instructions(target, tiled):
    x = torch.randn(256, 7168, dtype=torch.bfloat16)
    with emulate(target) as run:
        checked_quantize(name(target), x, "mxfp4", layout=record(name(target)).layouts[tiled])
    assert vector_per_element(target, run.launches[0], x.numel()) <= MOST_VECTOR_PER_ELEMENT
