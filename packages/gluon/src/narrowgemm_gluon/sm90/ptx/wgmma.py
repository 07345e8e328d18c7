"""wgmma of any width, in PTX, because Gluon's own takes only powers of two.

Two narrower wgmmas would each read operand A, and shared memory has no bandwidth to spare for that. An accumulator is
a tuple of chunks. An operand in shared memory is the address of its rows of 128 swizzled bytes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_TYPES = {"e4m3fn": "e4m3", "e5m2": "e5m2", "e2m1": "e4m3", "int4": "e4m3", "bfloat16": "bf16", "float16": "f16"}
_SWIZZLED_ROWS = 0x4000_0040  # a descriptor's upper half: the 128-byte swizzle, and 1024 bytes to every 8 rows
_TURN_BARRIERS = gl.constexpr(14)  # the last two named barriers; Triton takes its own from 0 up


@gluon.constexpr_function
def _instruction(chunks: int, a_type: str, b_type: str) -> str:
    """With OPERAND_A and SCALE_D still to be filled in."""
    start, registers = f"wgmma.mma_async.sync.aligned.m64n{8 * chunks}", ", ".join(f"${i}" for i in range(4 * chunks))
    operands = f"{{{registers}}}, OPERAND_A, b, SCALE_D"
    if b_type == "int8":
        return f"{start}k32.s32.s8.s8 {operands};"
    if b_type in ("bfloat16", "float16"):
        return f"{start}k16.f32.{_TYPES[b_type]}.{_TYPES[b_type]} {operands}, 1, 1, 0;"
    return f"{start}k32.f32.{_TYPES[a_type]}.{_TYPES[b_type]} {operands}, 1, 1;"


@gluon.constexpr_function
def _program(instruction: str, chunks: int, first: int, count: int, b_rows: int, a_bits: int) -> str:
    """`count` instructions of a K tile, from its `first` on. `a_bits` is 0 for an A in shared memory.

    Every argument is broadcast to a chunk, so it takes four of the asm's operands, or two if its elements have 16 bits.
    """
    b, scale_d, a = (8 * chunks + 4 * i for i in range(3))
    program = f"{{ .reg .b64 a, b; .reg .b32 low; .reg .pred scale_d; setp.ne.b32 scale_d, ${scale_d}, 0;"
    program += "wgmma.fence.sync.aligned;"
    for i, at in enumerate(range(first, first + count)):
        program += f"add.u32 low, ${b}, {2 * (at % 4) + 8 * b_rows * (at // 4)};"
        program += f"mov.b64 b, {{low, {_SWIZZLED_ROWS}}};"
        if a_bits == 0:
            program += f"add.u32 low, ${a}, {2 * at}; mov.b64 a, {{low, {_SWIZZLED_ROWS}}};"
            operand = "a"
        else:
            order = (0, 2, 1, 3) if a_bits == 32 else (0, 1, 2, 3)
            operand = "{" + ", ".join(f"${a + 4 * i + register}" for register in order) + "}"
        program += instruction.replace("OPERAND_A", operand).replace("SCALE_D", "1" if i else "scale_d")
    return program + "wgmma.commit_group.sync.aligned; }"


@gluon.constexpr_function
def _constraints(chunks: int, integer: bool, others: int) -> str:
    registers = 4 * chunks
    return ",".join(["=r" if integer else "=f"] * registers + [str(i) for i in range(registers)] + ["r"] * others)


@gluon.jit
def start(
    a: gl.tuple, b: gl.tensor, accumulator: gl.tuple, scale_d: gl.tensor,
    FIRST: gl.constexpr, DEPTH: gl.constexpr, B_ROWS: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Start `a @ b.T` over DEPTH elements of a K tile, from FIRST on. It adds to `accumulator` if `scale_d`.

    `a` holds an address, or the chunks of registers for those elements. Addresses count 16 bytes. A K tile of 16-bit
    elements lies in two halves, B_ROWS rows apart.
    """
    CHUNKS: gl.constexpr = len(accumulator)
    COUNT: gl.constexpr = DEPTH * TRAITS.b_bytes // 32
    A_BITS: gl.constexpr = a[0].dtype.primitive_bitwidth * (len(a[0].shape) > 0)
    INSTRUCTION: gl.constexpr = _instruction(CHUNKS, TRAITS.a_type, TRAITS.b_type)
    PROGRAM: gl.constexpr = _program(INSTRUCTION, CHUNKS, FIRST * TRAITS.b_bytes // 32, COUNT, B_ROWS, A_BITS)
    CONSTRAINTS: gl.constexpr = _constraints(CHUNKS, TRAITS.b_type == "int8", 8 + 4 * (COUNT if A_BITS > 0 else 1))
    arguments = accumulator + (b, gl.to_tensor(scale_d).to(gl.int32)) + a
    return gl.inline_asm_elementwise(PROGRAM, CONSTRAINTS, arguments, [chunk.dtype for chunk in accumulator], False, 4)


@gluon.jit
def opaque_false(count: gl.tensor) -> gl.tensor:
    """A false `scale_d` that the compiler cannot see through, made from any count.

    The seeming dependency on the accumulator stops ptxas from hoisting the next wgmma and spilling.
    """
    return count < 0


@gluon.constexpr_function
def _wait(pending: int) -> str:
    return f"wgmma.wait_group.sync.aligned {pending}; // $0"


@gluon.jit
def drain(PENDING: gl.constexpr) -> None:
    """Wait until all but the last PENDING starts have read their operands."""
    gl.inline_asm_elementwise(_wait(PENDING), "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def finish(accumulator: gl.tuple, PENDING: gl.constexpr = 0) -> gl.tuple:
    """The accumulator, once its wgmmas have ended. PENDING later starts may still run."""
    CONSTRAINTS: gl.constexpr = _constraints(len(accumulator), accumulator[0].dtype == gl.int32, 0)
    return gl.inline_asm_elementwise(
        _wait(PENDING), CONSTRAINTS, accumulator, [chunk.dtype for chunk in accumulator], False, 4
    )


@gluon.jit
def await_turn(WARPGROUP: gl.constexpr) -> None:
    """Two warpgroups take turns to start wgmmas. Left alone they can fall into step, and idle the tensor cores."""
    gl.inline_asm_elementwise("bar.sync $1, 256; // $0", "=r,n", [_TURN_BARRIERS + WARPGROUP], gl.int32, False, 1)


@gluon.jit
def pass_turn(WARPGROUP: gl.constexpr) -> None:
    """The second warpgroup starts by passing."""
    gl.inline_asm_elementwise("bar.arrive $1, 256; // $0", "=r,n", [_TURN_BARRIERS + 1 - WARPGROUP], gl.int32, False, 1)
