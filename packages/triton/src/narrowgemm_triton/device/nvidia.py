"""NVIDIA instructions that Triton does not emit by itself. Callers check the target, and have a portable form too."""

import triton
import triton.language as tl

# `encode_e2m1` on both halves of a register at once. From 96 (0x42C0) on, a bf16's last bit is worth a half.
_E2M1_PAIR = tl.constexpr("""{
    .reg .b32 pair, size, low, middle, high, half, halved, quartered, plus96, plus97, plus98;
    mov.b32 half, 0x3F003F00; mov.b32 plus96, 0x42C042C0; mov.b32 plus97, 0x42C242C2; mov.b32 plus98, 0x42C442C4;
    mul.rn.bf16x2 halved, $3, half;
    mul.rn.bf16x2 quartered, halved, half;
    cvt.rn.bf16x2.f32 pair, $2, $1;
    abs.bf16x2 size, pair;
    fma.rn.bf16x2 low, size, $3, plus96;
    fma.rn.bf16x2 middle, size, halved, plus97;
    fma.rn.bf16x2 high, size, quartered, plus98;
    min.bf16x2 low, low, middle;
    min.bf16x2 high, high, $4;
    min.bf16x2 low, low, high;
    shr.b32 pair, pair, 12;
    lop3.b32 low, pair, $5, low, 0xEA;  // (pair & signs) | low
    shr.b32 high, low, 12;
    lop3.b32 $0, low, 15, high, 0xE2;  // the low nibble of one, and the rest of the other
}""")


@triton.jit
def round_to_bfloat16(values: tl.tensor) -> tl.tensor:
    """float32 to float32. Converting in pairs is four times as fast as one by one."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 pair; cvt.rn.bf16x2.f32 pair, $3, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xFFFF0000; }",
        "=r,=r,r,r",
        [values],
        tl.float32,
        is_pure=True,
        pack=2,
    )


@triton.jit
def round_to_bfloat16_or_zero(values: tl.tensor, keep: tl.tensor) -> tl.tensor:
    """`round_to_bfloat16` where `keep`, in as few instructions."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 pair; cvt.rn.bf16x2.f32 pair, $3, $2; mul.lo.u32 $0, pair, $4; and.b32 $1, pair, $7; }",
        "=&r,=r,r,r,r,r,r,r",
        [values, tl.where(keep, 1 << 16, 0), tl.where(keep, -1 << 16, 0)],
        tl.float32,
        is_pure=True,
        pack=2,
    )


@triton.jit
def widen_bfloat16(values: tl.tensor) -> tl.tensor:
    """To float32, in one instruction each. Triton takes two for every other value."""
    PROGRAM: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
    return tl.inline_asm_elementwise(PROGRAM, "=&r,=r,r", [values], tl.float32, is_pure=True, pack=2)


@triton.jit
def _pairs(values: tl.tensor) -> tl.tuple:
    return tl.split(values.reshape(values.shape[0], values.shape[1] * values.shape[2] // 2, 2))


@triton.jit
def bfloat16_to_mxfp4(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Round [rows, groups, group] float32 values to bf16, and encode them under their own e8m0 scales.

    Each pair's codes are the low byte of an int32, and 0 under a NaN scale. It needs sm90.
    """
    even, odd = _pairs(values)
    scale = _pairs(scales[:, :, None].broadcast_to(values.shape))[0].to(tl.int32)
    keep = scale != 255
    reciprocal = tl.where(keep, 254 - scale, 0) * 0x00800080
    largest, signs = tl.where(keep, 0x42C742C7, 0x42C042C0), tl.where(keep, 0x00080008, 0)
    operands = [even, odd, reciprocal, largest, signs]
    return tl.inline_asm_elementwise(_E2M1_PAIR, "=r,r,r,r,r,r", operands, tl.int32, is_pure=True, pack=1)


@triton.jit
def logistic2(x: tl.tensor) -> tl.tensor:
    """`1 / (1 + 2^x)` to a few ulp, in a third of the instructions that keeping subnormals would take."""
    CODE: tl.constexpr = "{ .reg .f32 t; ex2.approx.ftz.f32 t, $1; add.f32 t, t, 1.0; rcp.approx.ftz.f32 $0, t; }"
    return tl.inline_asm_elementwise(CODE, "=r,r", [x], tl.float32, is_pure=True, pack=1)
