"""One step of a warpgroup's 64 rows, from a stage in shared memory to wgmma's left operand."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from narrowgemm_triton.elements import decode

from .compat import reinterpret
from .expanders import expander
from .fragments import STEP, STRIP, join_four, operand_layout, unswizzled

# [half step, row, word]: a thread has rows r and r + 8 of its warp's 16, and its quad's two words.
_WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 0, 1], [0, 8, 0], [1, 0, 0]],
        lane_bases=[[0, 0, 2], [0, 0, 4], [0, 1, 0], [0, 2, 0], [0, 4, 0]],
        warp_bases=[[0, 16, 0], [0, 32, 0]],
        block_bases=[],
        shape=[2, 64, 8],
    )
)


@gluon.jit
def pick_up(
    lefts: gl.shared_memory_descriptor,
    offsets: gl.shared_memory_descriptor,
    stage: gl.tensor,
    SLOT: gl.constexpr,
    MODE: gl.constexpr,
) -> gl.tuple:
    """What `operand` needs of one of a stage's slots of 64 rows by one step: words, or just the stage."""
    if MODE.packed:
        SLOTS: gl.constexpr = lefts.shape[1] * lefts.shape[2] // 4
        slot = stage * SLOTS + SLOT
        words = reinterpret(lefts, [lefts.shape[0] * SLOTS, 2, STRIP, 8], unswizzled(3)).index(slot).load(_WORDS)
        even, odd = gl.split(words.reshape([2, STRIP, 4, 2]).permute([1, 2, 0, 3]))
        block0, block2 = gl.split(even)
        block1, block3 = gl.split(odd)
        if MODE.left == "e2m1":
            rows = reinterpret(offsets, [lefts.shape[0] * SLOTS, STRIP], unswizzled(1)).index(slot)
            held: gl.tuple = (block0, block1, block2, block3, rows.load(gl.SliceLayout(1, block0.type.layout)))
        else:
            held = (block0, block1, block2, block3)
    else:
        held = (stage,)
    return held


@gluon.jit
def _expand_block(held: gl.tuple, BLOCK: gl.constexpr, MODE: gl.constexpr) -> gl.tensor:
    """[row, quad, register], the registers' axis in binary digits."""
    PROGRAM: gl.constexpr = expander(MODE.left, MODE.right, MODE.right_bytes, BLOCK)
    arguments = [held[BLOCK], held[4][:, None] if MODE.left == "e2m1" else held[BLOCK]]
    if MODE.right_bytes == 1:
        low, high = gl.inline_asm_elementwise(PROGRAM, "=r,=r,r,r", arguments, (gl.int32, gl.int32), False, 1)
        registers = gl.join(low, high)
    else:
        registers = join_four(
            gl.inline_asm_elementwise(
                PROGRAM, "=r,=r,=r,=r,r,r", arguments, (gl.int32, gl.int32, gl.int32, gl.int32), False, 1
            )
        )
    return registers


@gluon.jit
def _expand(held: gl.tuple, BLOCK: gl.constexpr, right: gl.shared_memory_descriptor, MODE: gl.constexpr) -> gl.tensor:
    """Registers become elements only at the last moment: Triton would otherwise split and repack them."""
    BLOCKS: gl.constexpr = 4 if BLOCK is None else 1
    BYTES: gl.constexpr = MODE.right_bytes
    if BLOCK is None:
        registers = join_four([_expand_block(held, block, MODE) for block in (0, 1, 2, 3)])
    else:
        registers = _expand_block(held, BLOCK, MODE)
    repeated = gl.join(registers, registers)
    if BYTES == 1:
        repeated = gl.join(repeated, repeated)
    repeated = repeated.reshape([STRIP, 4, 2 * BYTES, BLOCKS, 4 // BYTES]).permute([0, 3, 2, 1, 4])
    LAYOUT: gl.constexpr = operand_layout(right.shape[0], BYTES)
    repeated = gl.convert_layout(repeated.reshape([STRIP, 32 * BLOCKS]), LAYOUT, assert_trivial=True)
    if BYTES == 1:
        bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [repeated], gl.uint8, True, 4)
        elements = bits.to(gl.float8e4nv, bitcast=True)
    else:
        bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [repeated], gl.uint16, True, 2)
        elements = bits.to(right.dtype, bitcast=True)
    return elements


@gluon.jit
def _widen(
    tile: gl.shared_memory_descriptor, scales: gl.tuple, right: gl.shared_memory_descriptor, MODE: gl.constexpr
) -> gl.tensor:
    """8-bit elements to 16 bits, with the step's four MX scales folded in if it has any."""
    ELEMENT: gl.constexpr = MODE.left
    LAYOUT: gl.constexpr = operand_layout(right.shape[0], 2)
    values = decode(tile.load(LAYOUT).to(gl.uint8, bitcast=True), ELEMENT)
    if MODE.rows.place == "folded":
        blocks = values.reshape([STRIP, 4, 32])
        codes = gl.convert_layout(
            join_four(scales).reshape([STRIP, 4]), gl.SliceLayout(2, blocks.type.layout), assert_trivial=True
        )
        values = (blocks * decode(codes, "e8m0")[:, :, None]).reshape([STRIP, STEP])
    return gl.convert_layout(values.to(right.dtype), LAYOUT, assert_trivial=True)


@gluon.jit
def operand(
    lefts: gl.shared_memory_descriptor,
    held: gl.tuple,
    SLOT: gl.constexpr,
    BLOCK: gl.constexpr,
    scales: gl.tuple,
    right: gl.shared_memory_descriptor,
    MODE: gl.constexpr,
) -> gl.tensor:
    """The left operand for one block of 32 along K, or for the whole step if BLOCK is None."""
    if MODE.packed:
        left = _expand(held, BLOCK, right, MODE)
    else:
        if lefts.shape[1] > STRIP:
            tile = lefts.index(held[0]).slice(SLOT * STRIP, STRIP)
        else:
            tile = lefts.index(held[0]).slice(SLOT * STEP, STEP, 1)
        if BLOCK is not None:
            part = tile.slice(BLOCK * 32, 32, 1)
        else:
            part = tile
        if MODE.right_bytes == 2:
            left = _widen(part, scales, right, MODE)
        elif MODE.left_in_registers:
            left = part.load(operand_layout(right.shape[0], 1))
        else:
            left = part
    return left


@gluon.jit
def multiply(
    left: gl.tensor, right: gl.shared_memory_descriptor, into: gl.tensor, adds: gl.tensor, MODE: gl.constexpr
) -> gl.tensor:
    """Start `left @ right.T`. One register operand serves panels of any width."""
    if MODE.left_in_registers:
        fitted = gl.convert_layout(left, operand_layout(right.shape[0], MODE.right_bytes), assert_trivial=True)
    else:
        fitted = left
    return hopper.warpgroup_mma(fitted, right.permute([1, 0]), into, use_acc=adds, is_async=True)
