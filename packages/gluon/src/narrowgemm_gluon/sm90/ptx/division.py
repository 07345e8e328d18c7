"""Division by a number that the host knows, in four instructions. The GPU's own takes a chain of about thirty."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_QUOTIENT = gl.constexpr("""{
    .reg .b32 shift, multiplier, doubled;
    mov.b64 {shift, multiplier}, $2;
    shl.b32 doubled, $1, 1;
    mul.hi.u32 doubled, doubled, multiplier;
    shr.u32 shift, shift, 1;
    shr.u32 $0, doubled, shift;
}""")


def reciprocal(divisor: int) -> int:
    """A 32-bit multiplier above a shift. It is always odd and fills 64 bits, so Triton compiles alike for all."""
    shift = (divisor - 1).bit_length()
    return -(-(1 << 31 + shift) // divisor) << 32 | shift << 1 | 1


@gluon.jit
def quotient(dividend: gl.tensor, reciprocal: gl.tensor) -> gl.tensor:
    """Exact for any int32 that is not negative."""
    return gl.inline_asm_elementwise(_QUOTIENT, "=r,r,l", [dividend, reciprocal], gl.int32, True, 1)
