"""Device code from a pipeline's stage in LDS to the accumulators, for every pair of formats on both targets."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4, gfx1250
from triton.experimental.gluon.language.amd.cdna4.async_copy import load_shared_relaxed

from narrowgemm_triton.device.elements import decode

from .compiler import compute_here, pick_bytes
from .int4 import int4_to_e4m3
from .operands import E8M0_ONE, Operand, fold_exponent, row_scales
from .traits import OperandTraits

_TYPES = {
    "e4m3": gl.float8e4nv,
    "e4m3fn": gl.float8e4nv,
    "e5m2": gl.float8e5,
    "int8": gl.int8,
    "e2m1": gl.uint8,
    "int4": gl.int32,
    "bfloat16": gl.bfloat16,
    "float16": gl.float16,
}


class Stage(NamedTuple):
    """Some rows of one K tile in LDS, which starts `k` elements into the workgroup's part of K.

    `data` is as `data_rows` gives it. `scales` is None, or [rows, words] in int32, or [rows, MX blocks] in
    uint8; it covers at least the K tile, from a multiple of its own length. Where the rows share their scales it may
    have one row. `remaining` counts the elements from `k` on, and is None if no scale in the stage lies past them.
    """

    data: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    k: gl.tensor
    remaining: gl.tensor


class Fragment(NamedTuple):
    """In registers: elements, the e8m0 scales of the matrix instruction, and a factor for its result, or None."""

    elements: gl.tensor
    exponents: gl.tensor
    factor: gl.tensor


@gluon.constexpr_function
def stored_type(traits: OperandTraits) -> gl.dtype:
    """int4 is read in words, and e2m1 in bytes."""
    return _TYPES[traits.element]


@gluon.constexpr_function
def _register_type(traits: OperandTraits) -> gl.dtype:
    return _TYPES[traits.matrix_type]


@gluon.constexpr_function
def _scale_bits_type(traits: OperandTraits) -> gl.dtype:
    return {1: gl.uint8, 2: gl.int16, 4: gl.int32}[traits.scale_bytes]


@gluon.constexpr_function
def accumulator_type(traits: OperandTraits) -> gl.dtype:
    return gl.int32 if traits.element == "int8" else gl.float32


@gluon.constexpr_function
def _is_wmma(layout: object) -> bool:
    return isinstance(layout, gl.amd.AMDWMMALayout)


@gluon.constexpr_function
def _exponent_layout(layout: gl.DotOperandLayout, rows: int, blocks: int) -> gl.DistributedLinearLayout:
    find = gfx1250.get_wmma_scale_layout if _is_wmma(layout.parent) else cdna4.get_mfma_scale_layout
    return find(layout, [rows, blocks])


@gluon.constexpr_function
def _by_rows(layout: gl.DistributedLinearLayout, index: int, packing: int) -> gl.DistributedLinearLayout:
    """From an operand's layout, that of the same as [rows, K / packing]."""

    def packed(bases: list[list[int]]) -> list[list[int]]:
        return [[basis[index], basis[1 - index] // packing] for basis in bases]

    registers = [basis for basis in packed(layout.reg_bases) if any(basis)]
    lanes, waves = packed(layout.lane_bases), packed(layout.warp_bases)
    return gl.DistributedLinearLayout(registers, lanes, waves, [], packed([layout.shape])[0])


@gluon.constexpr_function
def _in_runs(layout: gl.DistributedLinearLayout, run: int) -> gl.DistributedLinearLayout:
    """From a layout of [rows, columns], that of the same as [rows, columns / run, run]."""

    def split(bases: list[list[int]]) -> list[list[int]]:
        return [[row, *divmod(column, run)] for row, column in bases]

    shape = [layout.shape[0], layout.shape[1] // run, run]
    return gl.DistributedLinearLayout(
        split(layout.reg_bases), split(layout.lane_bases), split(layout.warp_bases), [], shape
    )


@gluon.jit
def _read_bytes(
    stage: Stage, FIRST: gl.constexpr, COUNT: gl.constexpr, K: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """`COUNT` of the K tile's MX scales, from a stage that holds bytes."""
    codes = load_shared_relaxed(stage.scales.slice(FIRST, COUNT, 1), LAYOUT)
    if 32 * stage.scales.shape[1] > K:  # it holds the scales of two K tiles
        codes = gl.where(
            stage.k & K == 0, codes, load_shared_relaxed(stage.scales.slice(FIRST + K // 32, COUNT, 1), LAYOUT)
        )
    return codes


@gluon.jit
def _own_bytes(scales: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tensor:
    """[rows, words] to [rows, bytes]. Each lane reads whole words, and picks those bytes that `LAYOUT` gives it."""
    ROWS: gl.constexpr = scales.shape[0]
    WORDS: gl.constexpr = scales.shape[1]
    words = load_shared_relaxed(scales, gl.SliceLayout(2, LAYOUT))[:, :, None]
    byte = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    words, byte = gl.broadcast(words, byte)
    if WORDS == 1:
        codes = words >> 8 * byte
    else:  # one instruction picks from two words, and leaves the bytes side by side as the matrix instruction wants
        first, second = gl.split(words.reshape(ROWS, WORDS // 2, 2, 4).permute(0, 1, 3, 2))
        byte = gl.split(byte.reshape(ROWS, WORDS // 2, 2, 4).permute(0, 1, 3, 2))[0]
        pairs = pick_bytes(second, first, byte * 0x0101 + 0x0400)
        codes = gl.join(pairs, pairs >> 8).permute(0, 1, 3, 2)
    return codes.to(gl.uint8).reshape(ROWS, 4 * WORDS)


@gluon.jit
def _mx_codes(stage: Stage, K: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """[rows, K / 32] in a linear layout."""
    if stage.scales.dtype == gl.uint8:
        codes = _read_bytes(stage, 0, K // 32, K, LAYOUT)
    else:
        codes = gl.convert_layout(_own_bytes(stage.scales, _in_runs(LAYOUT, 4)), LAYOUT, assert_trivial=True)
    if stage.remaining is not None:  # a layout's padding may hold NaN, which zeros would not cancel
        codes = gl.where((32 * gl.arange(0, K // 32, gl.SliceLayout(0, LAYOUT)) < stage.remaining)[None, :], codes, 0)
    return codes


@gluon.jit
def _group_scales(
    stage: Stage, GROUP: gl.constexpr, K: gl.constexpr, TRAITS: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """In float32, for each row in a layout of one dimension: the scale of one group of the K tile."""
    COLUMN: gl.constexpr = gl.to_linear_layout(LAYOUT, [stage.scales.shape[0]])
    if stage.scales.dtype == gl.uint8:
        codes = _read_bytes(stage, GROUP, 1, K, _as_column(COLUMN))
    else:
        word = stage.scales.slice(GROUP * TRAITS.group // TRAITS.word_k, 1, 1)
        place = (stage.k & (TRAITS.word_k - 1) & -K) // TRAITS.group + GROUP
        codes = load_shared_relaxed(word, _as_column(COLUMN)) >> (place * 8 * TRAITS.scale_bytes & 31)
        codes = codes.to(_scale_bits_type(TRAITS))
    if stage.remaining is not None and TRAITS.scale_bytes < 4:  # as for MX scales
        codes = gl.where(GROUP * TRAITS.group < stage.remaining, codes, 0).to(codes.dtype)
    return gl.convert_layout(decode(codes, TRAITS.scale).reshape(codes.shape[0]), LAYOUT, assert_trivial=True)


@gluon.constexpr_function
def _as_column(layout: gl.DistributedLinearLayout) -> gl.DistributedLinearLayout:
    registers, lanes, waves = (
        [[*basis, 0] for basis in bases] for bases in (layout.reg_bases, layout.lane_bases, layout.warp_bases)
    )
    return gl.DistributedLinearLayout(registers, lanes, waves, [], [*layout.shape, 1])


@gluon.jit
def data_rows(
    tile: gl.shared_memory_descriptor, FIRST: gl.constexpr, ROWS: gl.constexpr, TRAITS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Of [rows, K tile] in `stored_type`. Weights that need no upcast are transposed, which a slice could not be."""
    return tile.permute((1, 0)).slice(FIRST, ROWS, 1) if TRAITS.index and not TRAITS.upcast else tile.slice(FIRST, ROWS)


@gluon.jit
def _elements(
    stage: Stage, ROWS: gl.constexpr, K: gl.constexpr, TRAITS: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """As the matrix instruction takes them. An upcast is exact."""
    if not TRAITS.upcast:
        return load_shared_relaxed(stage.data, LAYOUT)
    else:
        OPERAND: gl.constexpr = gl.to_linear_layout(LAYOUT, [K, ROWS] if TRAITS.index else [ROWS, K])
        if TRAITS.element == "int4":
            values = int4_to_e4m3(load_shared_relaxed(stage.data, _by_rows(OPERAND, TRAITS.index, 8)))
            values = values.to(gl.float8e4nv, bitcast=True).to(_register_type(TRAITS))
        else:
            VALUES: gl.constexpr = _by_rows(OPERAND, TRAITS.index, 1)
            if TRAITS.scaling == "mx":
                codes = _mx_codes(stage, K, _by_rows(OPERAND, TRAITS.index, 32))
                codes = gl.convert_layout(codes, gl.SliceLayout(2, _in_runs(VALUES, 32)), assert_trivial=True)
                codes = codes[:, :, None].broadcast_to(ROWS, K // 32, 32).reshape(ROWS, K)
                codes = gl.convert_layout(codes, VALUES, assert_trivial=True)
            else:
                codes = gl.full((ROWS, K), E8M0_ONE, gl.uint8, VALUES)
            pairs = load_shared_relaxed(stage.data, _by_rows(OPERAND, TRAITS.index, 2))
            if _is_wmma(LAYOUT.parent):
                values = gfx1250.scaled_upcast(pairs, codes, _register_type(TRAITS), 1)
            else:
                values = cdna4.scaled_upcast(pairs, codes, _register_type(TRAITS), 1)
        return gl.convert_layout(values.permute(1, 0) if TRAITS.index else values, LAYOUT, assert_trivial=True)


@gluon.jit
def row_exponents(operand: Operand, FIRST: gl.constexpr, ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """What `read_fragments` needs of an operand whose scales cover whole rows, loaded once. Empty for any other."""
    codes: gl.tuple = ()
    if operand.TRAITS.scaling == "folded row":
        rows = FIRST + gl.arange(0, ROWS, gl.SliceLayout(1, _exponent_layout(LAYOUT, ROWS, 4)))
        codes = (fold_exponent(row_scales(operand, rows))[0],)
    return codes


@gluon.jit
def _for_every_block(codes: gl.tensor, ROWS: gl.constexpr, K: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    BLOCKS: gl.constexpr = _exponent_layout(LAYOUT, ROWS, K // 32)
    codes = gl.convert_layout(codes.to(gl.uint8), gl.SliceLayout(1, BLOCKS), assert_trivial=True)
    return codes[:, None].broadcast_to(ROWS, K // 32)


@gluon.jit
def read_fragments(
    stage: Stage, folded_rows: gl.tuple, ROWS: gl.constexpr, K: gl.constexpr, TRAITS: gl.constexpr,
    PARTIAL_K: gl.constexpr, LAYOUT: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """A fragment for each partial accumulator of the K tile, or one for all of it."""
    LENGTH: gl.constexpr = PARTIAL_K if PARTIAL_K else K
    whole = _elements(stage, ROWS, K, TRAITS, LAYOUT)
    fragments: gl.tuple = ()
    for i in gl.static_range(K // LENGTH):
        fragments += (_fragment(stage, whole, folded_rows, i, LENGTH, ROWS, K, TRAITS),)
    return fragments


@gluon.jit
def _fragment(
    stage: Stage, elements: gl.tensor, folded_rows: gl.tuple, INDEX: gl.constexpr, LENGTH: gl.constexpr,
    ROWS: gl.constexpr, K: gl.constexpr, TRAITS: gl.constexpr,
) -> Fragment:  # fmt: skip
    LAYOUT: gl.constexpr = elements.type.layout
    if LENGTH < K and TRAITS.index:
        elements = gl.amd.slice(elements, [LENGTH, ROWS], [INDEX * LENGTH, 0])
    elif LENGTH < K:
        elements = gl.amd.slice(elements, [ROWS, LENGTH], [0, INDEX * LENGTH])
    exponents, factor = None, None
    if TRAITS.scaling == "mx" and TRAITS.matrix_type != "bfloat16":
        exponents = _mx_codes(stage, K, _exponent_layout(LAYOUT, ROWS, K // 32))
    elif TRAITS.scaling == "folded row":
        exponents = _for_every_block(folded_rows[0], ROWS, LENGTH, LAYOUT)
    elif TRAITS.scales_partials:
        # A lane gives the instruction one row of weights, but holds the accumulators of several.
        factor = _group_scales(stage, INDEX, K, TRAITS, gl.SliceLayout(1 - TRAITS.index, LAYOUT.parent))
        if TRAITS.scaling == "folded group":
            fed = _group_scales(stage, INDEX, K, TRAITS, gl.SliceLayout(1, _exponent_layout(LAYOUT, ROWS, 4)))
            exponents, factor = _for_every_block(fold_exponent(fed)[0], ROWS, LENGTH, LAYOUT), fold_exponent(factor)[1]
        factor = gl.expand_dims(factor, 1 - TRAITS.index)
    return Fragment(elements, exponents, factor)


@gluon.jit
def _mma(a: Fragment, w: Fragment, accumulator: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    A: gl.constexpr = TRAITS.a.matrix_type
    W: gl.constexpr = TRAITS.w.matrix_type
    WMMA: gl.constexpr = _is_wmma(accumulator.type.layout)
    if A == "int8" or TRAITS.a.bits == 16 or (WMMA and TRAITS.a.scaling == "row" and not TRAITS.scaled_wmma_only):
        if WMMA:
            accumulator = gfx1250.wmma(a.elements, w.elements, accumulator)
        else:
            accumulator = cdna4.mfma(a.elements, w.elements, accumulator)
    elif WMMA:
        accumulator = gfx1250.wmma_scaled(a.elements, a.exponents, A, w.elements, w.exponents, W, accumulator)
    else:
        accumulator = cdna4.mfma_scaled(a.elements, a.exponents, A, w.elements, w.exponents, W, accumulator)
    return accumulator


@gluon.jit
def multiply(a: gl.tuple, w: gl.tuple, accumulator: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    """Add one K tile, each operand as `read_fragments` gives it."""
    if TRAITS.partial_k:
        for i in gl.static_range(len(a)):
            partial = _mma(a[i], w[i], gl.zeros_like(accumulator), TRAITS)
            factor = (
                w[i].factor
                if a[i].factor is None
                else a[i].factor
                if w[i].factor is None
                else a[i].factor * w[i].factor
            )
            accumulator = gl.fma(partial, factor.broadcast_to(accumulator.shape), accumulator)
        if not _is_wmma(accumulator.type.layout):
            compute_here(accumulator)  # or the compiler would hold the partial accumulators of several turns
    else:
        accumulator = _mma(a[0], w[0], accumulator, TRAITS)
    return accumulator
