"""Dequantization in registers: from a weight's stored elements to the type that wgmma multiplies.

A PTX program turns one word of `weight_layouts` into two registers of e4m3, or four of 16-bit elements. It reads
`word`, and for MXFP4 the block's `offset`, and writes `out0` and so on.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.device.elements import decode

from ..ptx.fragments import K_TILE, WARPGROUP_ROWS, join_four, operand_layout

WORD_K = gl.constexpr(32)  # elements along K in the words of a quad of threads

# The offset makes a table of the eight magnitudes as e4m3, and prmt looks up four at a time.
_MXFP4_TO_E4M3 = """
    mad.lo.u32 a, offset, 0x08080800, 0x14100800;
    mad.lo.u32 b, offset, 0x08080808, 0x24201C18;
    and.b32 c, word, 0x77777777;
    prmt.b32 d, a, b, c;
    lop3.b32 out0, d, word, 0x80808080, 0xF8;
    shr.u32 c, c, 16;
    prmt.b32 d, a, b, c;
    shl.b32 c, word, 4;
    lop3.b32 out1, d, c, 0x80808080, 0xF8;
"""

_E4M3_TO_FLOAT16 = """
    .reg .b16 pair<4>;
    mov.b32 {pair0, pair1}, out0;
    mov.b32 {pair2, pair3}, out1;
""" + "".join(f"cvt.rn.f16x2.e4m3x2 out{i}, pair{i};" for i in range(4))

# An e2m1 in a bf16's sign bit and bits 8 to 6 stands for its value times 2^-126.
_MXFP4_TO_BFLOAT16 = """
    and.b32 out0, word, 0x81C081C0;
    shl.b32 a, word, 3;
    and.b32 out1, a, 0x81C081C0;
    shl.b32 a, word, 6;
    shl.b32 b, word, 2;
    and.b32 a, a, 0x01C001C0;
    lop3.b32 out2, a, b, 0x80008000, 0xF8;
    shr.u32 a, word, 3;
    shl.b32 b, word, 1;
    and.b32 a, a, 0x01C001C0;
    lop3.b32 out3, a, b, 0x80008000, 0xF8;
    mul.lo.u32 c, offset, 0x00800080;
""" + "".join(f"mul.rn.bf16x2 out{i}, out{i}, c;" for i in range(4))

# prmt gives 0 for a selector of 8 or more while the table's bytes are below 0x80. So one lookup serves the
# positive weights and another, of halved codes, the negative ones.
_INT4_TO_E4M3 = "xor.b32 a, word, 0x88888888; mov.b32 b, word;" + "".join(
    f"""
    prmt.b32 c, 0x44403800, 0x4E4C4A48, b;
    prmt.b32 d, 0x65666768, 0x5C606264, a;
    mad.lo.u32 out{i}, d, 2, c;
    shr.u32 a, a, 16;
    shr.u32 b, b, 16;"""
    for i in range(2)
)


def _int4_to_16_bits(biased_zero: str, type: str) -> str:
    """Under this exponent a unit in the last place is 1, so the flipped nibble is an exact addend."""
    return f"mov.b32 b, {biased_zero};" + "".join(
        f"shr.u32 a, word, {4 * i}; lop3.b32 a, a, 0x000F000F, b, 0x6A; sub.rn.{type} out{i}, a, b;" for i in range(4)
    )


_PROGRAMS = {
    ("e2m1", 1): _MXFP4_TO_E4M3,
    ("e2m1", "float16"): _MXFP4_TO_E4M3 + _E4M3_TO_FLOAT16,
    ("e2m1", "bfloat16"): _MXFP4_TO_BFLOAT16,
    ("int4", 1): _INT4_TO_E4M3,
    ("int4", "float16"): _int4_to_16_bits("0x64086408", "f16x2"),
    ("int4", "bfloat16"): _int4_to_16_bits("0x43084308", "bf16x2"),
}


@gluon.constexpr_function
def _program(a_type: str, b_type: str, b_bytes: int, word: int) -> str:
    """The outputs come first among its operands, then the word, then the row's four offsets."""
    count = 2 * b_bytes
    start = f"mov.b32 word, ${count}; prmt.b32 offset, ${count + 1}, 0, {0x4440 + word};"
    end = "".join(f"mov.b32 ${i}, out{i};" for i in range(count))
    program = _PROGRAMS[a_type, b_type if b_bytes == 2 else 1]
    return "{ .reg .b32 word, offset, a, b, c, d, out<4>;" + start + program + end + "}"


@gluon.jit
def dequantize_word(words: gl.tuple, scales: gl.tuple, WORD: gl.constexpr, TRAITS: gl.constexpr) -> gl.tuple:
    """One of a K tile's four words: two registers of [row, thread of the quad] for each wgmma that takes it."""
    PROGRAM: gl.constexpr = _program(TRAITS.a_type, TRAITS.b_type, TRAITS.b_bytes, WORD)
    COUNT: gl.constexpr = 2 * TRAITS.b_bytes
    arguments = [words[WORD], scales[0][:, None] if len(scales) > 0 else words[WORD]]
    return gl.inline_asm_elementwise(PROGRAM, "=r," * COUNT + "r,r", arguments, (gl.int32,) * COUNT, False, 1)


@gluon.jit
def upcast_bytes(
    tile: gl.shared_memory_descriptor, scales: gl.tuple, COLUMNS: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tensor:
    """8-bit elements to 16 bits, with the K tile's four MX scales folded in if it has any."""
    ELEMENT: gl.constexpr = TRAITS.a_type
    LAYOUT: gl.constexpr = operand_layout(COLUMNS, 2)
    values = decode(tile.load(LAYOUT).to(gl.uint8, bitcast=True), ELEMENT)
    if TRAITS.rows.place == "folded":
        blocks = values.reshape([WARPGROUP_ROWS, 4, 32])
        codes = gl.convert_layout(
            join_four(scales).reshape([WARPGROUP_ROWS, 4]), gl.SliceLayout(2, blocks.type.layout), assert_trivial=True
        )
        values = (blocks * decode(codes, "e8m0")[:, :, None]).reshape([WARPGROUP_ROWS, K_TILE])
    values = values.to(gl.float16 if TRAITS.b_type == "float16" else gl.bfloat16)
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)
