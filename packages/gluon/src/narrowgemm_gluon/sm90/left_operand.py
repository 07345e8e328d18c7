"""One step of a warpgroup's 64 rows, from a stage in shared memory to wgmma's left operand."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.device.elements import decode

from .compat import reinterpret
from .expanders import expander
from .fragments import CHUNK, STEP, STRIP, chunks_of, join_four, operand_layout, unswizzled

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
        words = (
            reinterpret(lefts, gl.int32, [lefts.shape[0] * SLOTS, 2, STRIP, 8], unswizzled(3)).index(slot).load(_WORDS)
        )
        even, odd = gl.split(words.reshape([2, STRIP, 4, 2]).permute([1, 2, 0, 3]))
        block0, block2 = gl.split(even)
        block1, block3 = gl.split(odd)
        if MODE.left == "e2m1":
            rows = reinterpret(offsets, gl.int32, [lefts.shape[0] * SLOTS, STRIP], unswizzled(1)).index(slot)
            held: gl.tuple = (block0, block1, block2, block3, rows.load(gl.SliceLayout(1, block0.type.layout)))
        else:
            held = (block0, block1, block2, block3)
    else:
        held = (stage,)
    return held


@gluon.jit
def _expand_block(held: gl.tuple, BLOCK: gl.constexpr, MODE: gl.constexpr) -> gl.tuple:
    """Two registers of [row, quad] for each wgmma that 32 along K take."""
    PROGRAM: gl.constexpr = expander(MODE.left, MODE.right, MODE.right_bytes, BLOCK)
    COUNT: gl.constexpr = 2 * MODE.right_bytes
    arguments = [held[BLOCK], held[4][:, None] if MODE.left == "e2m1" else held[BLOCK]]
    return gl.inline_asm_elementwise(PROGRAM, "=r," * COUNT + "r,r", arguments, (gl.int32,) * COUNT, False, 1)


@gluon.jit
def _expand(held: gl.tuple, right: gl.shared_memory_descriptor, MODE: gl.constexpr) -> gl.tensor:
    """Registers become elements only at the last moment: Triton would otherwise split and repack them."""
    BYTES: gl.constexpr = MODE.right_bytes
    blocks = [_expand_block(held, block, MODE) for block in (0, 1, 2, 3)]
    words = join_four([gl.join(block[0], block[1]) if BYTES == 1 else join_four(block) for block in blocks])
    repeated = gl.join(words, words)
    if BYTES == 1:
        repeated = gl.join(repeated, repeated)
    repeated = repeated.reshape([STRIP, 4, 2 * BYTES, 4, 4 // BYTES]).permute([0, 3, 2, 1, 4])
    LAYOUT: gl.constexpr = operand_layout(right.shape[0], BYTES)
    repeated = gl.convert_layout(repeated.reshape([STRIP, STEP]), LAYOUT, assert_trivial=True)
    if BYTES == 1:
        bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [repeated], gl.uint8, True, 4)
        elements = bits.to(gl.float8e4nv, bitcast=True)
    else:
        bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [repeated], gl.uint16, True, 2)
        elements = bits.to(right.dtype, bitcast=True)
    return elements


@gluon.jit
def _widen(tile: gl.shared_memory_descriptor, scales: gl.tuple, COLUMNS: gl.constexpr, MODE: gl.constexpr) -> gl.tensor:
    """8-bit elements to 16 bits, with the step's four MX scales folded in if it has any."""
    ELEMENT: gl.constexpr = MODE.left
    LAYOUT: gl.constexpr = operand_layout(COLUMNS, 2)
    values = decode(tile.load(LAYOUT).to(gl.uint8, bitcast=True), ELEMENT)
    if MODE.rows.place == "folded":
        blocks = values.reshape([STRIP, 4, 32])
        codes = gl.convert_layout(
            join_four(scales).reshape([STRIP, 4]), gl.SliceLayout(2, blocks.type.layout), assert_trivial=True
        )
        values = (blocks * decode(codes, "e8m0")[:, :, None]).reshape([STRIP, STEP])
    values = values.to(gl.float16 if MODE.right == "float16" else gl.bfloat16)
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)


@gluon.jit
def operand(
    lefts: gl.shared_memory_descriptor,
    held: gl.tuple,
    SLOT: gl.constexpr,
    scales: gl.tuple,
    right: gl.shared_memory_descriptor,
    MODE: gl.constexpr,
) -> gl.tensor:
    """A step's left operand for Gluon's wgmma. A stage's slots follow one another along K."""
    if MODE.packed:
        left = _expand(held, right, MODE)
    elif MODE.left_is_direct:
        left = lefts.index(held[0]).slice(SLOT * STEP, STEP, 1)
    else:
        left = _widen(lefts.index(held[0]).slice(SLOT * STEP, STEP, 1), scales, right.shape[0], MODE)
    return left


@gluon.jit
def registers(
    lefts: gl.shared_memory_descriptor,
    held: gl.tuple,
    SLOT: gl.constexpr,
    BLOCK: gl.constexpr,
    scales: gl.tuple,
    MODE: gl.constexpr,
) -> gl.tuple:
    """Chunks for `wgmma.start`, of one block of 32 along K or a whole step. The slots are a tile's two strips."""
    chunks: gl.tuple = ()
    if MODE.packed:
        for block in gl.static_range(4):
            if BLOCK is None or block == BLOCK:
                words = _expand_block(held, block, MODE)
                for i in gl.static_range(len(words) // 2):
                    chunks += chunks_of(gl.join(words[2 * i], words[2 * i + 1]).reshape([STRIP, CHUNK]), MODE)
    else:
        tile = lefts.index(held[0]).slice(SLOT * STRIP, STRIP)
        widened = _widen(tile if BLOCK is None else tile.slice(BLOCK * 32, 32, 1), scales, CHUNK, MODE)
        chunks = chunks_of(widened.to(gl.uint16, bitcast=True), MODE)
    return chunks
