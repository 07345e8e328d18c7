"""Every elementwise operation and cast of Triton against torch, in every type. This exercises the opcode tables."""

import pytest
import torch
import triton
import triton.language as tl

from narrowgemm_emulator import emulate

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COUNT = 4096
# The compiler packs values when a lane holds several, and uses the scalar unit when a workgroup holds one.
BLOCKS = pytest.mark.parametrize(
    "block", [pytest.param(block, marks=[pytest.mark.exhaustive] * (block != 256)) for block in (1, 64, 256)]
)


def random_values(dtype, seed):
    """Any bits, then small numbers, and among floats the special values."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(0, 256, (COUNT * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    values[::2] = (torch.randint(-40, 41, (COUNT // 2,), generator=generator) / 4).to(dtype)
    if dtype.is_floating_point:
        values[values.isnan()] = torch.nan
        specials = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0], dtype=dtype)
        values[::16] = specials[torch.randint(0, 4, (COUNT // 16,), generator=generator)]
    return values


def assert_rows_equal(actual, expected):
    for index, (row, wanted) in enumerate(zip(actual, expected, strict=True)):
        torch.testing.assert_close(
            row, wanted.to(row.dtype), rtol=0, atol=0, equal_nan=True, msg=lambda text, n=index: f"result {n}: {text}"
        )


@triton.jit
def apply(FUNCTION: tl.constexpr, x, y, z, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) if BLOCK == 1 else tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    results = FUNCTION(tl.load(x + at), tl.load(y + at), tl.load(z + at))
    for row in tl.static_range(len(results)):
        tl.store(out + row * 4096 + at, results[row])


def check(target, function, reference, dtype, block):
    a, b, c = (random_values(dtype, seed) for seed in range(3))
    expected = reference(a, b, c)
    out = torch.zeros(len(expected), COUNT, dtype=dtype)
    with emulate(target):
        apply[(COUNT // block,)](function, a, b, c, out, block, num_warps=1, enable_fp_fusion=False)
    assert_rows_equal(out, expected)


@triton.jit
def integer_results(a, b, c):
    shift = b & (a.dtype.primitive_bitwidth - 1)
    return (
        a + b, a - b - 3, a * b + c, a & ~b | c, (a ^ b) + c, a << shift, a >> shift, (a >> 3) & 7, (a << 2) + c,
        tl.maximum(a, b), tl.minimum(tl.minimum(a, b), c), tl.minimum(tl.maximum(a, 2), 100), tl.abs(a),
        tl.where(a < b, c, a), tl.where((a >= b) & (c != 1), 5, c), a // 7, a % 10, (a & 15) * (b & 63), ~(a | b),
    )  # fmt: skip


def integer_reference(a, b, c):
    shift = b & (a.itemsize * 8 - 1)
    return (
        a + b, a - b - 3, a * b + c, a & ~b | c, (a ^ b) + c, a << shift, a >> shift, (a >> 3) & 7, (a << 2) + c,
        a.maximum(b), a.minimum(b).minimum(c), a.clamp(2, 100), a.abs(),
        c.where(a < b, a), torch.where((a >= b) & (c != 1), 5, c), a.div(7, rounding_mode="trunc"), a.fmod(10),
        (a & 15) * (b & 63), ~(a | b),
    )  # fmt: skip


@BLOCKS
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operations(target, dtype, block):
    check(target, integer_results, integer_reference, dtype, block)


@triton.jit
def float_results(a, b, c):
    return (
        a + b, a - b, a * b, tl.abs(a) * c, a * 2.0, a + 1.0, 0.5 - a, a * 3.0, tl.maximum(a, b),
        tl.minimum(tl.minimum(a, b), c), tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL),
        tl.where(a < b, c, a), tl.where(a != b, 1.0, c), tl.where(a >= 0.5, -b, 4.0),
        tl.floor(a.to(tl.float64)), tl.ceil(a.to(tl.float32)),
    )  # fmt: skip


def float_reference(a, b, c):
    return (
        a + b, a - b, a * b, a.abs() * c, a * 2.0, a + 1.0, 0.5 - a, a * 3.0, a.fmax(b),
        a.fmin(b).fmin(c), a.maximum(b),
        c.where(a < b, a), torch.where(a != b, 1.0, c), torch.where(a >= 0.5, -b, 4.0),
        a.double().floor(), a.float().ceil(),
    )  # fmt: skip


@BLOCKS
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_operations(target, dtype, block):
    check(target, float_results, float_reference, dtype, block)


@triton.jit
def cast_to_each(x, outs, BLOCK: tl.constexpr):
    at = tl.program_id(0) if BLOCK == 1 else tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at)
    for index in tl.static_range(len(outs)):
        tl.store(outs[index] + at, value.to(outs[index].dtype.element_ty))


@BLOCKS
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_casts(target, dtype, block):
    x, outs = random_values(dtype, 0), tuple(torch.zeros(COUNT, dtype=other) for other in INTEGERS + FLOATS)
    x = x.float().double() if dtype == torch.float64 else x  # torch narrows doubles through float32
    cases = [(x, outs)]
    if dtype.is_floating_point:  # a cast to an integer that cannot hold the value is undefined
        finite = x.nan_to_num(0)
        cases = [(x, outs[len(INTEGERS) :]), (finite.clamp(0, 127), outs), (finite.clamp(-3e4, 3e4), outs[2:])]
    for values, defined in cases:
        with emulate(target):
            cast_to_each[(COUNT // block,)](values, outs, block, num_warps=1)
        assert_rows_equal(defined, [values] * len(defined))
