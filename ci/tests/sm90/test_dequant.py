"""Each 4-bit layout and the PTX that reads it, interpreted on the CPU, give wgmma exactly the weight's values."""

import pytest
import torch

import narrowgemm as ng
from harness.hopper import Pair
from harness.ptx import run_inline, unpacked
from narrowgemm_gluon.sm90.weight_layouts import PACKED_K, STRIP_ROWS

pytestmark = pytest.mark.hopper

ROWS = 4 * STRIP_ROWS
WORDS = 4  # of one thread in a packing unit, one for each 32 along K
UNUSED = torch.full((ROWS, 1), -1)


def every_code():
    """In each block of 16, in an order of its own."""
    codes = torch.rand(ROWS, PACKED_K // 16, 16).argsort(-1).to(torch.uint8).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4


def prepared(pair, w):
    with ng.use(target="sm90"):
        w = ng.prepare(w, activations=pair.a)
    assert w.layout == pair.kernel.weight_layouts[0]
    return w


def dequantized(traits, w, scales=UNUSED, zero_points=UNUSED):
    """Both are [row, entry], and their entries share K evenly. The result is [row, K]."""
    from narrowgemm_gluon.sm90.kernels.dequant import _program

    # [strip, half unit, row, thread, block] to [row, word, thread]
    words = w.data.view(torch.int32).view(-1, 2, STRIP_ROWS, 4, 2).permute(0, 2, 1, 4, 3).reshape(ROWS, WORDS, 4)
    dtype = torch.float8_e4m3fn if traits.b_bytes == 1 else getattr(torch, traits.b_type)
    values = []
    for word in range(WORDS):
        extras = [each[:, word * each.shape[1] // WORDS, None] for each in (scales, zero_points)]
        registers = run_inline(_program(traits, word), 2 * traits.b_bytes, [words[:, word], *extras])
        # In wgmma's operand A, the quad's threads follow one another along K, and then their registers do.
        values += [unpacked(register, dtype).flatten(1) for register in registers]
    return torch.cat(values, 1) * traits.accumulator_factor


def int4(format, scale, **parts):
    return ng.QTensor.from_parts(every_code(), scale, format, **parts)


@pytest.mark.parametrize(
    ("pair", "span"),
    [
        (Pair("fp8_mxfp4", "fp8_row", "mxfp4"), 12),
        (Pair("fp16_mxfp4", torch.float16, "mxfp4"), 12),
        (Pair("bf16_mxfp4", torch.bfloat16, "mxfp4"), 128),
    ],
    ids=str,
)
def test_mxfp4_under_every_offset_that_its_layout_holds(pair, span):
    least = torch.linspace(0, 250 - span, ROWS).long()[:, None]
    offsets = torch.randint(span, (ROWS, 4)).scatter(1, torch.arange(ROWS)[:, None] % 4, span - 1)
    plain = ng.QTensor.from_parts(every_code(), (least + offsets).to(torch.uint8), "mxfp4")
    w = prepared(pair, plain)
    extras, factors = w.scale.view(torch.int32)
    values = dequantized(pair.traits, w, extras[:, None]) * factors.view(torch.float32)[:, None]
    assert torch.equal(values, ng.dequantize(plain, torch.float64))


@pytest.mark.parametrize(
    "pair", [Pair("bf16_nvfp4", torch.bfloat16, "nvfp4"), Pair("fp16_nvfp4", torch.float16, "nvfp4")], ids=str
)
def test_nvfp4_under_every_scale(pair):
    scale = (torch.arange(ROWS * 8) % 127).to(torch.uint8).view(ROWS, 8)
    plain = ng.QTensor.from_parts(every_code(), scale, "nvfp4", global_scale=torch.ones(1))
    w = prepared(pair, plain)
    assert torch.equal(dequantized(pair.traits, w, w.scale.view(torch.int32).T), ng.dequantize(plain, torch.float64))


@pytest.mark.parametrize(
    "pair",
    [
        Pair("fp8_int4", "fp8_row", "int4_group128"),
        Pair("fp8_int4_grouped", "fp8_row", "int4:float32:1x32"),
        Pair("a16_int4", torch.bfloat16, "int4_group128"),
        Pair("a16_int4", torch.float16, "int4_group128"),
        Pair("a16_int4_grouped", torch.float16, "int4:float32:1x64"),
    ],
    ids=str,
)
def test_int4_before_its_scales(pair):
    plain = int4(pair.w, torch.ones(ng.Format.of(pair.w).scale_shape((ROWS, PACKED_K))))
    values = dequantized(pair.traits, prepared(pair, plain))
    assert torch.equal(values, ng.dequantize(plain, torch.float64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_int4_less_every_zero_point(dtype):
    pair = Pair("a16_int4_grouped", dtype, "int4:float32:1x32:zero_point")
    zero_point = (torch.arange(ROWS)[:, None] + 50 * torch.arange(4)).to(torch.int8)
    plain = int4(pair.w, torch.ones(ROWS, 4), zero_point=zero_point)
    values = dequantized(pair.traits, prepared(pair, plain), zero_points=zero_point.to(dtype).view(torch.uint16))
    assert torch.equal(values, ng.dequantize(plain, torch.float64))


def test_fast_accum_rounds_the_scale_and_then_the_weight():
    pair, scale = Pair("a16_int4_grouped", torch.bfloat16, "int4:float32:1x32"), torch.randn(ROWS, 4)
    plain = int4(pair.w, scale)
    traits, w = pair.kernel.traits(pair.problem(16, ROWS, PACKED_K, fast_accum=True)), prepared(pair, plain)
    rounded = ng.QTensor.from_parts(plain.data, scale.bfloat16().float(), pair.w)
    values = dequantized(traits, w, w.scale.view(torch.int32).T)
    assert torch.equal(values, ng.dequantize(rounded, torch.bfloat16).double())
