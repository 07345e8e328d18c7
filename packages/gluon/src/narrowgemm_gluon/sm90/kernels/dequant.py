"""Dequantization in registers: from a weight's stored elements to the type that wgmma multiplies.

A PTX program turns one word of `weight_layouts` into two registers of e4m3, or four of 16-bit elements. It reads
`word`, its `scales` and its `zero` point, and writes `out0` and so on. ptxas shares whatever
the words of a row compute alike.

Shifts, logic and `prmt` share one pipe, and multiplications have another. To balance the two, some programs pick a byte
with `dp4a`, or the high half of a word with `dp2a`.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.device.elements import decode

from ..ptx.fragments import K_TILE, WARPGROUP_ROWS, operand_layout, stacked
from ..traits import Traits
from .scales import DequantCodes

WORD_K = gl.constexpr(32)  # elements along K in the words of a quad of threads

# The offset makes a table of the eight magnitudes as e4m3, and prmt looks up four at a time.
_MXFP4_TO_E4M3 = gl.constexpr("""
    mad.lo.u32 a, offset, 0x08080800, 0x14100800;
    mad.lo.u32 b, offset, 0x08080808, 0x24201C18;
    and.b32 c, word, 0x77777777;
    prmt.b32 d, a, b, c;
    lop3.b32 out0, d, word, 0x80808080, 0xF8;
    dp2a.lo.u32.u32 c, c, 0x0100, 0;
    prmt.b32 d, a, b, c;
    shl.b32 c, word, 4;
    lop3.b32 out1, d, c, 0x80808080, 0xF8;
""")

_E4M3_TO_FLOAT16 = gl.constexpr("""
    .reg .b16 pair<4>;
    mov.b32 {pair0, pair1}, out0;
    mov.b32 {pair2, pair3}, out1;
    cvt.rn.f16x2.e4m3x2 out0, pair0;
    cvt.rn.f16x2.e4m3x2 out1, pair1;
    cvt.rn.f16x2.e4m3x2 out2, pair2;
    cvt.rn.f16x2.e4m3x2 out3, pair3;
""")

# An e2m1 in a bf16's sign bit and bits 8 to 6 stands for its value times 2^-126. Multiplying by a sum of two powers
# of two shifts a magnitude and its sign by different distances at once.
_E2M1_TO_BFLOAT16 = gl.constexpr("""
    and.b32 out0, word, 0x81C081C0;
    shl.b32 a, word, 3;
    and.b32 out1, a, 0x81C081C0;
    and.b32 a, word, 0x20072007;
    mul.lo.u32 a, a, 0x44;
    and.b32 out2, a, 0x81C081C0;
    shr.u32 a, word, 3;
    shl.b32 b, word, 1;
    and.b32 a, a, 0x01C001C0;
    lop3.b32 out3, a, b, 0x80008000, 0xF8;
""")

# In a float16's sign bit and bits 11 to 9, it stands for its value times 2^-14.
_E2M1_TO_FLOAT16 = gl.constexpr("""
    and.b32 out0, word, 0x8E008E00;
    shl.b32 a, word, 3;
    and.b32 out1, a, 0x8E008E00;
    and.b32 a, word, 0x20382038;
    mul.lo.u32 a, a, 0x44;
    and.b32 out2, a, 0x8E008E00;
    and.b32 a, word, 0x40074007;
    mul.lo.u32 a, a, 0x202;
    and.b32 out3, a, 0x8E008E00;
""")

# prmt gives 0 for a selector of 8 or more while the table's bytes are below 0x80. So one lookup serves the
# positive weights and another, of halved codes, the negative ones.
_INT4_TO_E4M3 = gl.constexpr("""
    xor.b32 a, word, 0x88888888;
    prmt.b32 c, 0x44403800, 0x4E4C4A48, word;
    prmt.b32 d, 0x65666768, 0x5C606264, a;
    mad.lo.u32 out0, d, 2, c;
    dp2a.lo.u32.u32 a, a, 0x0100, 0;
    dp2a.lo.u32.u32 b, word, 0x0100, 0;
    prmt.b32 c, 0x44403800, 0x4E4C4A48, b;
    prmt.b32 d, 0x65666768, 0x5C606264, a;
    mad.lo.u32 out1, d, 2, c;
""")


@gluon.constexpr_function
def _times_halves(halves: str, type: str) -> str:
    """Multiply each output by the half of `c` that `halves` names for it: "l" for the low one, or "h"."""
    spread = "{ .reg .b16 l, h; mov.b32 {l, h}, c;"
    products = (f"mov.b32 d, {{{half}, {half}}}; mul.rn.{type} out{i}, out{i}, d;" for i, half in enumerate(halves))
    return spread + "".join(products) + "}"


@gluon.constexpr_function
def _byte_pair(index: int) -> str:
    """The low or the high two bytes of `scales`, in the two halves of `c`."""
    return f"prmt.b32 c, scales, 0, {0x4342 if index % 2 else 0x4140};"


@gluon.constexpr_function
def _mxfp4(b_type: str, word: int) -> Any:
    """`scales` has an offset byte for each of the four words."""
    if b_type == "bfloat16":
        multipliers = _byte_pair(word // 2) + "shl.b32 c, c, 7;"
        return _E2M1_TO_BFLOAT16.value + multipliers + _times_halves(4 * "lh"[word % 2], "bf16x2")
    program = f"dp4a.u32.u32 offset, scales, {1 << 8 * word}, 0;" + _MXFP4_TO_E4M3.value
    return program + _E4M3_TO_FLOAT16.value if b_type == "float16" else program


@gluon.constexpr_function
def _nvfp4(b_type: str, word: int) -> Any:
    """`scales` has the scale bytes of two words. The products are the weights over `NVFP4_SHIFT`, exactly."""
    if b_type == "float16":
        return _E2M1_TO_FLOAT16.value + _byte_pair(word) + "shl.b32 c, c, 7;" + _times_halves("llhh", "f16x2")
    # Raising the exponents makes 2^97 of a zero scale. Taking that off again is too little to change any other.
    multipliers = "mad.lo.u32 c, c, 16, 0x70007000; mov.b32 d, 0x70007000; sub.rn.bf16x2 c, c, d;"
    return _E2M1_TO_BFLOAT16.value + _byte_pair(word) + multipliers + _times_halves("llhh", "bf16x2")


@gluon.constexpr_function
def _int4_to_16_bits(b_type: str, zero_point: bool) -> str:
    """Each nibble is laid in the fraction of a float where its lowest bit counts 1, and that float's bias is taken off.

    The bias includes the 8 that flipping the nibble's sign bit adds, and any zero point, in the low half of `zero`.
    """
    if b_type == "float16":  # which has room for two nibbles, so one shift serves all four
        type, places = "f16x2", [(0, 0, 0x6408), (0, 4, 0x5480), (8, 0, 0x6408), (8, 4, 0x5480)]
    elif zero_point:  # a bias of 72 stays exact with any int8, where one of 136 would not
        type, places = "bf16x2", [(4 * i - 1, 1, 0x4290) for i in range(4)]
    else:
        type, places = "bf16x2", [(4 * i, 0, 0x4308) for i in range(4)]
    program = "prmt.b32 c, zero, 0, 0x1010;" * zero_point
    for i in range(4):
        shift, bit, bias = places[i]
        program += f"shr.u32 a, word, {shift};" if shift >= 0 else f"shl.b32 a, word, {-shift};"
        program += f"mov.b32 b, {bias * 0x10001}; lop3.b32 a, a, {0x000F000F << bit}, b, 0x6A;"
        program += f"add.rn.{type} b, b, c;" * zero_point + f"sub.rn.{type} out{i}, a, b;"
    return program


@gluon.constexpr_function
def _program(traits: Traits, word: int) -> Any:
    """The outputs come first among its operands, then `word`, `scales` and `zero`."""
    if traits.a_type == "e2m1":
        body = (_mxfp4 if traits.packed_scales.stored_as == "e8m0" else _nvfp4)(traits.b_type, word)
    elif traits.b_bytes == 1:
        body = _INT4_TO_E4M3.value
    else:
        body = _int4_to_16_bits(traits.b_type, traits.zero_points)
    if traits.rounds_weights:
        pair = "f16x2" if traits.b_type == "float16" else "bf16x2"
        body += f"cvt.rn.{pair}.f32 c, scales, scales;" + _times_halves("llll", pair)
    count = 2 * traits.b_bytes
    start = f"mov.b32 word, ${count}; mov.b32 scales, ${count + 1}; mov.b32 zero, ${count + 2};"
    end = "".join(f"mov.b32 ${i}, out{i};" for i in range(count))
    return "{ .reg .b32 word, scales, zero, offset, a, b, c, d, out<4>;" + start + body + end + "}"


@gluon.jit
def _of_word(entries: gl.tuple, word: gl.tensor, WORD: gl.constexpr) -> gl.tensor:
    """The entries share a K tile evenly."""
    ROWS: gl.constexpr = gl.SliceLayout(1, word.type.layout)
    return gl.convert_layout(entries[WORD * len(entries) // 4], ROWS, assert_trivial=True)[:, None]


@gluon.jit
def dequantize_word(
    words: gl.tuple, packed_scales: gl.tuple, codes: DequantCodes, WORD: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tuple:
    """One of a K tile's four words: two registers of [row, thread of the quad] for each wgmma that takes it."""
    PROGRAM: gl.constexpr = _program(TRAITS, WORD)
    COUNT: gl.constexpr = 2 * TRAITS.b_bytes
    SCALE: gl.constexpr = TRAITS.rows.stored_as
    word = words[WORD]
    if TRAITS.rounds_weights:
        stored = _of_word(packed_scales if len(packed_scales) > 0 else codes.scales, word, WORD)
        scales = decode(stored, SCALE).to(gl.int32, bitcast=True)
    else:
        scales = _of_word(packed_scales, word, WORD) if TRAITS.a_type == "e2m1" else word
    zero = _of_word(codes.zero_points, word, WORD) if TRAITS.zero_points else word
    arguments = [word, scales, zero]
    return gl.inline_asm_elementwise(PROGRAM, "=r," * COUNT + "r,r,r", arguments, (gl.int32,) * COUNT, False, 1)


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
            stacked(scales).reshape([WARPGROUP_ROWS, 4]), gl.SliceLayout(2, blocks.type.layout), assert_trivial=True
        )
        values = (blocks * decode(codes, "e8m0")[:, :, None]).reshape([WARPGROUP_ROWS, K_TILE])
    values = values.to(gl.float16 if TRAITS.b_type == "float16" else gl.bfloat16)
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)
