"""wgmma of any width, in PTX, because Gluon's own takes only powers of two.

Two narrower wgmmas would each read the left operand, and shared memory has no bandwidth to spare for that.
A sum is a tuple of chunks. An operand in shared memory is the address of its lines of 128 swizzled bytes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_TYPES = {"e4m3fn": "e4m3", "e5m2": "e5m2", "e2m1": "e4m3", "int4": "e4m3", "bfloat16": "bf16", "float16": "f16"}
_SWIZZLED_LINES = 0x4000_0040  # a descriptor's upper half: the 128-byte swizzle, and 1024 bytes to every 8 lines


@gluon.constexpr_function
def _instruction(chunks: int, left: str, right: str) -> str:
    """With holes for its operands."""
    start, sums = f"wgmma.mma_async.sync.aligned.m64n{8 * chunks}", ", ".join(f"${i}" for i in range(4 * chunks))
    operands = f"{{{sums}}}, LEFT, right, ADDS"
    if right == "int8":
        return f"{start}k32.s32.s8.s8 {operands};"
    if right in ("bfloat16", "float16"):
        return f"{start}k16.f32.{_TYPES[right]}.{_TYPES[right]} {operands}, 1, 1, 0;"
    return f"{start}k32.f32.{_TYPES[left]}.{_TYPES[right]} {operands}, 1, 1;"


@gluon.constexpr_function
def _program(instruction: str, chunks: int, first: int, count: int, lines: int, left_bits: int) -> str:
    """Every operand is a chunk, so it fills four places, or two if its elements have 16 bits."""
    right, adds, left = (8 * chunks + 4 * i for i in range(3))
    program = f"{{ .reg .b64 left, right; .reg .b32 low; .reg .pred adds; setp.ne.b32 adds, ${adds}, 0;"
    program += "wgmma.fence.sync.aligned;"
    for i, at in enumerate(range(first, first + count)):
        program += f"add.u32 low, ${right}, {2 * (at % 4) + 8 * lines * (at // 4)};"
        program += f"mov.b64 right, {{low, {_SWIZZLED_LINES}}};"
        if left_bits == 0:
            program += f"add.u32 low, ${left}, {2 * at}; mov.b64 left, {{low, {_SWIZZLED_LINES}}};"
            operand = "left"
        else:
            order = (0, 2, 1, 3) if left_bits == 32 else (0, 1, 2, 3)
            operand = "{" + ", ".join(f"${left + 4 * i + register}" for register in order) + "}"
        program += instruction.replace("LEFT", operand).replace("ADDS", "1" if i else "adds")
    return program + "wgmma.commit_group.sync.aligned; }"


@gluon.constexpr_function
def _constraints(chunks: int, integer: bool, others: int) -> str:
    sums = 4 * chunks
    return ",".join(["=r" if integer else "=f"] * sums + [str(i) for i in range(sums)] + ["r"] * others)


@gluon.jit
def start(
    left: gl.tuple, right: gl.tensor, into: gl.tuple, adds: gl.tensor,
    BLOCK: gl.constexpr, LINES: gl.constexpr, MODE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Start `left @ right.T` for one block of 32 along K, or for a whole step if BLOCK is None.

    `left` holds an address, or chunks of registers. Addresses count 16 bytes. A step of 16-bit elements lies
    in two halves, LINES lines apart.
    """
    COUNT: gl.constexpr = MODE.right_bytes * (4 if BLOCK is None else 1)
    FIRST: gl.constexpr = 0 if BLOCK is None else BLOCK * COUNT
    LEFT_BITS: gl.constexpr = left[0].dtype.primitive_bitwidth * (len(left[0].shape) > 0)
    PROGRAM: gl.constexpr = _program(
        _instruction(len(into), MODE.left, MODE.right), len(into), FIRST, COUNT, LINES, LEFT_BITS
    )
    CONSTRAINTS: gl.constexpr = _constraints(len(into), MODE.right == "int8", 8 + 4 * (COUNT if LEFT_BITS > 0 else 1))
    arguments = into + (right, gl.to_tensor(adds).to(gl.int32)) + left
    return gl.inline_asm_elementwise(PROGRAM, CONSTRAINTS, arguments, [chunk.dtype for chunk in into], False, 4)


@gluon.jit
def never(count: gl.tensor) -> gl.tensor:
    """A False for `adds`. Seeming to read the last sum keeps ptxas from starting the next where it must spill."""
    return count < 0


@gluon.constexpr_function
def _wait(pending: int) -> str:
    return f"wgmma.wait_group.sync.aligned {pending}; // $0"


@gluon.jit
def drain(PENDING: gl.constexpr) -> None:
    """Wait until all but the last PENDING starts have read their operands."""
    gl.inline_asm_elementwise(_wait(PENDING), "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def finish(sums: gl.tuple, PENDING: gl.constexpr = 0) -> gl.tuple:
    """The sums, once their wgmmas have ended. PENDING later starts may still run."""
    CONSTRAINTS: gl.constexpr = _constraints(len(sums), sums[0].dtype == gl.int32, 0)
    return gl.inline_asm_elementwise(_wait(PENDING), CONSTRAINTS, sums, [chunk.dtype for chunk in sums], False, 4)
