"""Device code that turns the prepared weight of `mxfp4_layout` into wgmma's fp8 register operand."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import mxfp4_layout
from .overlap import prefetch_to_l2

STRIP = gl.constexpr(mxfp4_layout.STRIP)
STEP = gl.constexpr(mxfp4_layout.STEP)
STEP_WORDS = gl.constexpr(mxfp4_layout.STEP_WORDS)

# The block's offset makes a table of the eight magnitudes as e4m3, and prmt looks up four at a time.
_EXPAND = gl.constexpr("""{
    .reg .b32 offset, low, high, magnitudes, looked_up, shifted;
    prmt.b32 offset, $3, 0, $4;
    mad.lo.u32 low, offset, 0x08080800, 0x14100800;
    mad.lo.u32 high, offset, 0x08080808, 0x24201C18;
    and.b32 magnitudes, $2, 0x77777777;
    prmt.b32 looked_up, low, high, magnitudes;
    lop3.b32 $0, looked_up, $2, 0x80808080, 0xF8;
    shr.u32 magnitudes, magnitudes, 16;
    prmt.b32 looked_up, low, high, magnitudes;
    shl.b32 shifted, $2, 4;
    lop3.b32 $1, looked_up, shifted, 0x80808080, 0xF8;
}""")
_BYTE_ZERO = gl.constexpr(0x4440)  # the prmt selector that zero-extends byte 0


@gluon.constexpr_function
def sum_layout(tokens: int, warps: int) -> Any:
    """The product is transposed, [weight rows, tokens], since only wgmma's left operand can be in registers."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, tokens, 32])


@gluon.constexpr_function
def word_layout(strips: int, steps: int, warps: int) -> Any:
    """[strip, step, row, word]: a thread has rows r and r + 8 of its warp's 16, and its quad's four words."""
    strip_bits = [[1 << bit, 0, 0, 0] for bit in range(strips.bit_length() - 1)]
    step_bits = [[0, 1 << bit, 0, 0] for bit in range(steps.bit_length() - 1)]
    across_warps = (warps // 4).bit_length() - 1
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 0, 0, 1], [0, 0, 0, 2], [0, 0, 8, 0], *step_bits, *strip_bits[across_warps:]],
        lane_bases=[[0, 0, 0, 4], [0, 0, 0, 8], [0, 0, 1, 0], [0, 0, 2, 0], [0, 0, 4, 0]],
        warp_bases=[[0, 0, 16, 0], [0, 0, 32, 0], *strip_bits[:across_warps]],
        block_bases=[],
        shape=[strips, steps, mxfp4_layout.STRIP, 16],
    )


@gluon.constexpr_function
def unswizzled(rank: int) -> Any:
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))


@gluon.jit
def load_packed(words: gl.shared_memory_descriptor, offsets: gl.shared_memory_descriptor) -> gl.tuple:
    """From shared memory to ([strip, step, row, quad, block] words, the same shape of offset words)."""
    STRIPS: gl.constexpr = words.shape[0]
    STEPS: gl.constexpr = words.shape[1]
    LAYOUT: gl.constexpr = word_layout(STRIPS, STEPS, gl.num_warps())
    packed, spread = gl.broadcast(words.load(LAYOUT), offsets.load(gl.SliceLayout(3, LAYOUT))[:, :, :, None])
    return packed.reshape([STRIPS, STEPS, STRIP, 4, 4]), spread.reshape([STRIPS, STEPS, STRIP, 4, 4])


@gluon.jit
def _block(words: gl.tensor, BLOCK: gl.constexpr) -> gl.tensor:
    pairs = gl.split(words.reshape([words.shape[0], words.shape[1], STRIP, 4, 2, 2]))
    return gl.split(pairs[BLOCK % 2])[BLOCK // 2]


@gluon.jit
def _expand_block(packed: gl.tuple, BLOCK: gl.constexpr) -> gl.tensor:
    arguments = [_block(packed[0], BLOCK), _block(packed[1], BLOCK), _BYTE_ZERO + BLOCK]
    low, high = gl.inline_asm_elementwise(_EXPAND, "=&r,=&r,r,r,r", arguments, (gl.int32, gl.int32), False, 1)
    return gl.join(low, high)


@gluon.jit
def expand(packed: gl.tuple, BLOCK: gl.constexpr, TOKENS: gl.constexpr) -> gl.tensor:
    """The e4m3 operand for one block of 32 along K, or for all that `packed` holds if BLOCK is None.

    Words become bytes only at the last moment: Triton would otherwise split and repack them.
    """
    STRIPS: gl.constexpr = packed[0].shape[0]
    STEPS: gl.constexpr = packed[0].shape[1]
    BLOCKS: gl.constexpr = 4 if BLOCK is None else 1
    if BLOCK is None:
        even = gl.join(_expand_block(packed, 0), _expand_block(packed, 2))
        words = gl.join(even, gl.join(_expand_block(packed, 1), _expand_block(packed, 3)))
    else:
        words = _expand_block(packed, BLOCK)
    fourfold = gl.join(gl.join(words, words), gl.join(words, words)).reshape([STRIPS, STEPS, STRIP, 4, 2, BLOCKS, 4])
    fourfold = fourfold.permute([0, 2, 1, 5, 4, 3, 6]).reshape([STRIPS * STRIP, STEPS * BLOCKS * 32])
    fourfold = as_operand(fourfold, TOKENS)
    octets = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [fourfold], gl.uint8, True, 4)
    return octets.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def as_operand(weights: gl.tensor, TOKENS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(
        weights, gl.DotOperandLayout(0, sum_layout(TOKENS, gl.num_warps()), 4), assert_trivial=True
    )


@gluon.jit
def row_factor_addresses(scale: gl.tensor, steps: gl.tensor, n: gl.tensor) -> gl.tensor:
    return scale + ((n // STRIP).to(gl.int64) * (steps + 1) + steps) * STRIP + n % STRIP


@gluon.jit
def prefetch(
    weight: gl.tuple, first_strip: gl.tensor, first_step: gl.tensor, count: gl.tensor, STRIPS: gl.constexpr
) -> None:
    """Ask the L2 for up to `count` steps of some strips."""
    data, scale, steps, N = weight
    count = gl.minimum(count, steps - first_step)
    for i in gl.static_range(STRIPS):
        strip = (first_strip + i).to(gl.int64)
        wanted = gl.where(strip * STRIP < N, count, 0)
        prefetch_to_l2(scale + (strip * (steps + 1) + first_step) * STRIP, wanted * 4 * STRIP)
        prefetch_to_l2(data + (strip * steps + first_step) * STEP_WORDS, wanted * 4 * STEP_WORDS)
