"""The arithmetic of the vector and scalar units, as a table from an opcode's stem to its types and its function."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._machine.arrays import Array
from .numbers import BYTE_VALUES, bits_of, flushed, fma, larger, smaller, to_integer

Function = Callable[..., Any]


class Operation(NamedTuple):
    """An operation that `accumulates` reads its destination as its last source."""

    result: str
    sources: tuple[str, ...]
    function: Function
    accumulates: bool = False


def _amount(value: Array, count: Array) -> Array:
    masked: Array = count.astype(value.dtype) & value.dtype.type(value.itemsize * 8 - 1)
    return masked


def left(value: Array, count: Array) -> Any:
    return value << _amount(value, count)


def right(value: Array, count: Array) -> Any:
    return value >> _amount(value, count)


def field(value: Array, offset: Array, width: Array) -> Array:
    """Sign-extended if `value` is signed."""
    size = value.itemsize * 8
    spare = (size - np.clip(width.astype(np.int64), 1, size)).astype(value.dtype)
    return np.asarray((right(value, offset) << spare >> spare) * (width != 0))


def _bits(value: Array) -> Array:
    """[..., bit], least significant first."""
    return np.unpackbits(np.ascontiguousarray(value)[..., None].view(np.uint8), axis=-1, bitorder="little")


def ones(value: Array) -> Any:
    return _bits(value).sum(axis=-1, dtype=np.uint32)


def reversed_bits(value: Array) -> Array:
    return np.asarray(np.packbits(_bits(value)[..., ::-1], axis=-1, bitorder="little").view(value.dtype)[..., 0])


def trailing_zeros(value: Array) -> Array:
    return np.where(value == 0, -1, _bits(value).argmax(axis=-1))


def leading_zeros(value: Array) -> Array:
    return np.where(value == 0, -1, _bits(value)[..., ::-1].argmax(axis=-1))


def leading_signs(value: Array) -> Array:
    return leading_zeros(np.where(value < 0, ~value, value))


def _wide(value: Array) -> Array:
    return value.astype(np.int64 if value.dtype.kind == "i" else np.uint64)


def _low24(value: Array) -> Any:
    return _wide(value << 8 >> 8)


def _pair(high: Array, low: Array) -> Any:
    return _wide(high) << 32 | low


def _permute(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0 to 7 pick a byte, 8 to 11 spread the sign of a 16-bit part, 12 gives 0 and the rest 0xFF."""
    source, result = _pair(high, low), np.zeros((1, 1), np.uint64)
    for shift in range(0, 32, 8):
        selector = _wide(selectors >> shift & 0xFF)
        byte = source >> (selector & 7) * 8 & 0xFF
        if (selector > 7).any():
            sign = (source >> (selector & 3) * 16 + 15 & 1) * 0xFF
            byte = np.where(selector < 8, byte, np.where(selector < 12, sign, _wide(selector > 12) * 0xFF))
        result = result | byte << shift
    return result


def truth_table(table: int) -> Function:
    def apply(a: Array, b: Array, c: Array) -> Array:
        result = np.zeros((1, 1), a.dtype)
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return apply


def _maximum(a: Array, b: Array) -> Array:
    return np.where(np.isnan(a) | np.isnan(b), a + b, larger(a, b))


def _minimum(a: Array, b: Array) -> Array:
    return np.where(np.isnan(a) | np.isnan(b), a + b, smaller(a, b))


def _median(a: Array, b: Array, c: Array) -> Array:
    middle = larger(smaller(a, b), smaller(larger(a, b), c))
    return np.where((a != a) | (b != b) | (c != c), smaller(smaller(a, b), c), middle)


def _saturated_sum(a: Array, b: Array) -> Any:
    return np.clip(a.astype(np.int64) + b, np.iinfo(a.dtype).min, np.iinfo(a.dtype).max)


def _chained(outer: Function, inner: Function) -> Function:
    return lambda a, b, c: outer(inner(a, b), c)


def _approximated(function: Function, kind: str) -> Function:
    """The GPU is within an ulp of these correctly rounded results. Its float32 forms have no denormals."""
    if kind == "f32":
        return lambda a: flushed(function(flushed(a).astype(np.float64)))
    return lambda a: function(a.astype(np.float64))


def _fraction(a: Array) -> Any:
    return np.minimum(a - np.floor(a), np.nextafter(a.dtype.type(1), a.dtype.type(0)))


def _divide_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    ordinary = np.isfinite(numerator) & np.isfinite(denominator) & (numerator != 0) & (denominator != 0)
    direct = numerator / denominator
    return np.where(ordinary & np.isfinite(direct) & (direct != 0), np.copysign(quotient, direct), direct)


def _packed(convert: Function, bits: int = 16) -> Function:
    def apply(a: Array, b: Array) -> Any:
        low, high = (convert(value).astype(np.uint32) & (1 << bits) - 1 for value in (a, b))
        return low | high << bits

    return apply


def _truncated_half(value: Array) -> Any:
    half = value.astype(np.float16)
    return half.view(np.uint16) - (np.abs(half) > np.abs(value))


def byte_dot(a_kind: str, b_kind: str) -> Function:
    of_a, of_b = (BYTE_VALUES[kind][:, 0].astype(np.int64) for kind in (a_kind, b_kind))
    return lambda a, b, c: c + sum(of_a[a >> shift & 0xFF] * of_b[b >> shift & 0xFF] for shift in range(0, 32, 8))


_INTEGERS = "i16 u16 i32 u32 i64 u64"
_FLOATS = "f16 bf16 f32 f64"
_BITS = "b16 b32 b64"
# Stems whose sources and result all have the type that ends the opcode: (stems, types, sources, function).
_UNIFORM: list[tuple[str, str, int, Function]] = [
    ("mov accvgpr_read accvgpr_write accvgpr_mov", _BITS, 1, lambda a: a),
    ("not", _BITS, 1, np.invert),
    ("bfrev brev", _BITS, 1, reversed_bits),
    ("and", _BITS, 2, np.bitwise_and),
    ("or", _BITS, 2, np.bitwise_or),
    ("xor", _BITS, 2, np.bitwise_xor),
    ("xnor", _BITS, 2, lambda a, b: ~(a ^ b)),
    ("nand", _BITS, 2, lambda a, b: ~(a & b)),
    ("nor", _BITS, 2, lambda a, b: ~(a | b)),
    ("andn2 and_not1", _BITS, 2, lambda a, b: a & ~b),
    ("orn2 or_not1", _BITS, 2, lambda a, b: a | ~b),
    ("andn1 and_not0", _BITS, 2, lambda a, b: ~a & b),
    ("orn1 or_not0", _BITS, 2, lambda a, b: ~a | b),
    ("or3", _BITS, 3, lambda a, b, c: a | b | c),
    ("xor3", _BITS, 3, lambda a, b, c: a ^ b ^ c),
    ("and_or", _BITS, 3, lambda a, b, c: a & b | c),
    ("bfi", "b32", 3, lambda a, b, c: a & b | ~a & c),
    ("bfm", "b32", 2, lambda a, b: left(left(np.ones_like(a), a) - 1, b)),
    ("lshl_or", "b32", 3, lambda a, b, c: left(a, b) | c),
    ("alignbit", "b32", 3, lambda a, b, c: _pair(a, b) >> (c & 31)),
    ("alignbyte", "b32", 3, lambda a, b, c: _pair(a, b) >> (c & 3) * 8),
    ("perm", "b32", 3, _permute),
    ("add add_nc", f"{_INTEGERS} {_FLOATS}", 2, np.add),
    ("sub sub_nc", f"{_INTEGERS} {_FLOATS}", 2, np.subtract),
    ("subrev subrev_nc", f"{_INTEGERS} {_FLOATS}", 2, lambda a, b: b - a),
    ("mul mul_lo", f"{_INTEGERS} {_FLOATS}", 2, np.multiply),
    ("mul_hi", "i32 u32", 2, lambda a, b: _wide(a) * _wide(b) >> 32),
    ("mad mad_legacy", _INTEGERS, 3, lambda a, b, c: a * b + c),
    ("add3", "u32", 3, lambda a, b, c: a + b + c),
    ("xad", "u32", 3, lambda a, b, c: (a ^ b) + c),
    ("sad", "u32", 3, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c),
    ("lshl_add", "u32", 3, lambda a, b, c: left(a, b) + c),
    ("add_lshl", "u32", 3, lambda a, b, c: left(a + b, c)),
    ("add_max", "i16 u16 i32 u32", 3, _chained(larger, _saturated_sum)),
    ("add_min", "i16 u16 i32 u32", 3, _chained(smaller, _saturated_sum)),
    ("bfe", "i32 u32", 3, lambda a, b, c: field(a, b, c & 31)),
    ("max max_num", f"{_INTEGERS} {_FLOATS}", 2, larger),
    ("min min_num", f"{_INTEGERS} {_FLOATS}", 2, smaller),
    ("max3 max3_num", f"{_INTEGERS} {_FLOATS}", 3, _chained(larger, larger)),
    ("min3 min3_num", f"{_INTEGERS} {_FLOATS}", 3, _chained(smaller, smaller)),
    ("maxmin maxmin_num", f"{_INTEGERS} {_FLOATS}", 3, _chained(smaller, larger)),
    ("minmax minmax_num", f"{_INTEGERS} {_FLOATS}", 3, _chained(larger, smaller)),
    ("med3 med3_num", f"{_INTEGERS} {_FLOATS}", 3, _median),
    ("maximum", _FLOATS, 2, _maximum),
    ("minimum", _FLOATS, 2, _minimum),
    ("maximum3", _FLOATS, 3, _chained(_maximum, _maximum)),
    ("minimum3", _FLOATS, 3, _chained(_minimum, _minimum)),
    ("maximumminimum", _FLOATS, 3, _chained(_minimum, _maximum)),
    ("minimummaximum", _FLOATS, 3, _chained(_maximum, _minimum)),
    ("mul_legacy mul_dx9_zero", "f32", 2, lambda a, b: np.where((a == 0) | (b == 0), 0, a * b)),
    ("fma fmaak fmamk fma_legacy", _FLOATS, 3, fma),
    ("div_fixup", _FLOATS, 3, _divide_fixup),
    ("floor", _FLOATS, 1, np.floor),
    ("ceil", _FLOATS, 1, np.ceil),
    ("trunc", _FLOATS, 1, np.trunc),
    ("rndne", _FLOATS, 1, np.rint),
    ("fract", "f32 f64", 1, _fraction),
    ("frexp_mant", _FLOATS, 1, lambda a: np.frexp(a)[0]),
]
_APPROXIMATED: dict[str, Function] = {
    "rcp": np.reciprocal,
    "rcp_iflag": np.reciprocal,
    "sqrt": np.sqrt,
    "rsq": lambda a: 1 / np.sqrt(a),
    "exp": np.exp2,
    "log": np.log2,
    "sin": lambda a: np.sin(2 * np.pi * (a - np.rint(a))),
    "cos": lambda a: np.cos(2 * np.pi * (a - np.rint(a))),
}
# The rest: (names, result and source types, function).
_MIXED: list[tuple[str, str, Function]] = [
    ("lshl_add_u64", "u64 u64 u32 u64", lambda a, b, c: left(a, b & 7) + c),
    ("bfm_b64", "b64 u32 u32", lambda a, b: left(left(np.ones_like(_wide(a)), a) - 1, b)),
    ("bcnt_u32_b32", "u32 u32 u32", lambda a, b: ones(a) + b),
    ("ffbh_u32 clz_i32_u32 flbit_i32_b32", "i32 u32", leading_zeros),
    ("clz_i32_u64 flbit_i32_b64", "i32 u64", leading_zeros),
    ("ffbl_b32 ctz_i32_b32 ff1_i32_b32", "i32 u32", trailing_zeros),
    ("ctz_i32_b64 ff1_i32_b64", "i32 u64", trailing_zeros),
    ("ffbh_i32 cls_i32 flbit_i32", "i32 i32", leading_signs),
    ("sext_i32_i8", "i32 i32", lambda a: a.astype(np.int8)),
    ("sext_i32_i16 cvt_i32_i16", "i32 i16", lambda a: a),
    ("cvt_u32_u16", "u32 u16", lambda a: a),
    ("pack_ll_b32_b16", "b32 b32 b32", lambda a, b: a & 0xFFFF | b << 16),
    ("pack_lh_b32_b16", "b32 b32 b32", lambda a, b: a & 0xFFFF | b >> 16 << 16),
    ("pack_hl_b32_b16", "b32 b32 b32", lambda a, b: a >> 16 | b << 16),
    ("pack_hh_b32_b16", "b32 b32 b32", lambda a, b: a >> 16 | b >> 16 << 16),
    ("pack_b32_f16", "b32 f16 f16", _packed(lambda a: a.astype(np.float16).view(np.uint16))),
    ("cvt_pkrtz_f16_f32 cvt_pk_rtz_f16_f32", "b32 f32 f32", _packed(_truncated_half)),
    ("cvt_pk_u16_u32", "b32 u32 u32", _packed(lambda a: np.minimum(a, 0xFFFF))),
    ("cvt_pk_i16_i32", "b32 i32 i32", _packed(lambda a: np.clip(a, -0x8000, 0x7FFF))),
    ("cvt_pk_i16_f32", "b32 f32 f32", _packed(lambda a: to_integer(a, "i16"))),
    ("cvt_pk_u16_f32", "b32 f32 f32", _packed(lambda a: to_integer(a, "u16"))),
    ("cvt_hi_f32_f16", "f32 b32", lambda a: (a >> 16).astype(np.uint16).view(np.float16)),
    ("cvt_off_f32_i4", "f32 i32", lambda a: (a << 28 >> 28) / 16),
    ("cvt_flr_i32_f32 cvt_floor_i32_f32", "i32 f32", lambda a: to_integer(np.floor(a), "i32")),
    ("cvt_rpi_i32_f32 cvt_nearest_i32_f32", "i32 f32", lambda a: to_integer(np.floor(a.astype(float) + 0.5), "i32")),
    ("frexp_exp_i32_f32", "i32 f32", lambda a: np.frexp(a)[1]),
    ("frexp_exp_i32_f64", "i32 f64", lambda a: np.frexp(a)[1]),
    ("frexp_exp_i16_f16", "i16 f16", lambda a: np.frexp(a)[1]),
    ("dot4_i32_i8", "i32 b32 b32 i32", byte_dot("i8", "i8")),
    ("dot4_u32_u8", "u32 b32 b32 u32", byte_dot("u8", "u8")),
]


def _by_width(kind: str) -> Iterator[tuple[str, Operation]]:
    """Shifts, which the vector unit spells with its operands reversed."""
    count = "u16" if bits_of(kind) == 16 else "u32"
    for stem, shift in [("ashr", right)] if kind[0] == "i" else [("lshl", left), ("lshr", right)]:
        yield f"{stem}_{kind}", Operation(kind, (kind, count), shift)
        yield f"{stem}rev_{kind}", Operation(kind, (count, kind), lambda a, b, shift=shift: shift(b, a))


def _by_sign(s: str) -> Iterator[tuple[str, Operation]]:
    """Products of narrow integers. `s` is "i" or "u"."""
    word, pair = f"{s}32", (f"{s}32", f"{s}32")
    yield f"mul_{word}_{s}24", Operation(word, pair, lambda a, b: _low24(a) * _low24(b))
    yield f"mul_hi_{word}_{s}24", Operation(word, pair, lambda a, b: _low24(a) * _low24(b) >> 32)
    yield f"mad_{word}_{s}24", Operation(word, (*pair, word), lambda a, b, c: _low24(a) * _low24(b) + c)
    yield f"mad_{word}_{s}16", Operation(word, (f"{s}16", f"{s}16", word), lambda a, b, c: _wide(a) * _wide(b) + c)
    yield f"mad_nc_{s}64_{word}", Operation(f"{s}64", (*pair, f"{s}64"), lambda a, b, c: _wide(a) * _wide(b) + c)
    limits = np.iinfo(f"{s}1")
    saturate = _packed(lambda a: np.clip(a, limits.min, limits.max), 8)
    yield f"ashr_pk_{s}8_i32", Operation("b16", ("i32",) * 3, lambda a, b, c: saturate(right(a, c), right(b, c)))


def _by_float(kind: str) -> Iterator[tuple[str, Operation]]:
    for stem, function in _APPROXIMATED.items():
        yield f"{stem}_{kind}", Operation(kind, (kind,), _approximated(function, kind))
    yield f"tanh_{kind}", Operation(kind, (kind,), lambda a: np.tanh(a.astype(np.float64)))
    yield f"fmac_{kind}", Operation(kind, (kind,) * 3, fma, accumulates=True)
    exponent = "i16" if kind == "f16" else "i32"
    yield f"ldexp_{kind}", Operation(kind, (kind, exponent), lambda a, b: np.ldexp(a.astype(np.float64), b))
    for other in _FLOATS.split():
        yield f"cvt_{kind}_{other}", Operation(kind, (other,), lambda a: a)
    for integer in ("i16", "u16") if kind == "f16" else ("i32", "u32"):
        yield f"cvt_{kind}_{integer}", Operation(kind, (integer,), lambda a: a.astype(np.float64))
        yield f"cvt_{integer}_{kind}", Operation(integer, (kind,), lambda a, to=integer: to_integer(a, to))


def _table() -> Iterator[tuple[str, Operation]]:
    for stems, kinds, count, function in _UNIFORM:
        for kind in kinds.split():
            yield from ((f"{stem}_{kind}", Operation(kind, (kind,) * count, function)) for stem in stems.split())
    for names, types, function in _MIXED:
        result, *sources = types.split()
        yield from ((name, Operation(result, tuple(sources), function)) for name in names.split())
    for expand, kinds in ((_by_width, f"{_BITS} i16 i32 i64"), (_by_sign, "i u"), (_by_float, _FLOATS)):
        for kind in kinds.split():
            yield from expand(kind)
    for byte in range(4):
        yield f"cvt_f32_ubyte{byte}", Operation("f32", ("u32",), lambda a, shift=8 * byte: a >> shift & 0xFF)
    yield "dot4c_i32_i8", Operation("i32", ("b32", "b32", "i32"), byte_dot("i8", "i8"), accumulates=True)


OPERATIONS = dict(_table())

COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}
COMPARISONS |= {
    f"n{name}": lambda a, b, test=COMPARISONS[name]: ~test(a, b) for name in ("eq", "lt", "le", "gt", "ge", "lg")
}
