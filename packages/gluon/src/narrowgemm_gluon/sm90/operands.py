"""A problem's operands as kernel arguments: descriptors, scales, and the first pass that some activations need."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from narrowgemm.backend import GemmProblem, Plan, View
from narrowgemm_formats import ceil_div
from narrowgemm_triton.device.format_constants import FormatConstants, bits_of
from narrowgemm_triton.launcher import Descriptor, Launch, Pointer

from .addressing import rows_between_matrices
from .kernels import mxfp4_activations, upcast
from .kernels.scales import ScaleTensors, Strided
from .traits import K_TILE, WARPGROUP_ROWS, Traits, is_folded
from .weight_layouts import GROUPED_INT4, STRIP_ROWS

TMA_ALIGNMENT = 16  # bytes
SWIZZLE_BYTES = 128
_TMA_BOX = 256  # the most elements along one side of a transfer
_ENTRIES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # of packed scales, by their bytes
_TYPES = {
    "e4m3fn": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}

UNREAD = Pointer("w", torch.uint8)  # an aligned address, for an argument that a launch never touches


class Boxes(NamedTuple):
    """Three arguments: descriptors of a whole tile's rows and of the last tile's, and the rows between matrices."""

    whole: Descriptor
    edge: Descriptor
    matrix_rows: int


class OperandAArguments(NamedTuple):
    """Four arguments: the data's address, and the three that `kernels.operand_a.operand_a` takes."""

    pointer: Pointer
    tiles: Descriptor
    other: Descriptor | None
    matrix_rows: int


_NO_SCALES = Strided(UNREAD, 0, 0, 0)
_shared_layout = cache(gl.NVMMASharedLayout)


def descriptor(
    pointer: Pointer, shape: tuple[int, ...], strides: tuple[int, ...], block: tuple[int, ...], swizzled: bool
) -> Descriptor:
    size = pointer.dtype.itemsize
    layout = _shared_layout(min(SWIZZLE_BYTES, block[-1] * size) if swizzled else 0, 8 * size, len(block))
    return Descriptor(TensorDescriptor, pointer, shape, strides, block, layout)


@dataclass(frozen=True)
class Source:
    """One operand as the kernels read it: `data` lies in the tensor `name`, and `extent` is its M or N."""

    name: str
    data: View
    extent: int
    scales: Strided
    zero_points: Strided | tuple[()] = ()
    packed_scales: Pointer | tuple[()] = ()

    @property
    def matrix_rows(self) -> int:
        return rows_between_matrices(self.data) or 0

    def tiles(self, rows: int, k_tiles: int) -> Descriptor:
        """A descriptor of its plain data, in which the matrices follow one another."""
        shape = (self.matrix_rows * (self.data.shape[0] - 1) + self.extent, self.data.shape[2])
        pointer = Pointer(self.name, self.data.dtype)
        return descriptor(pointer, shape, self.data.strides[1:], (rows, k_tiles * K_TILE), swizzled=True)

    def boxes(self, rows: int, declared: int, parts: int = 1) -> Boxes:
        """For 128 bytes of `rows` rows, in `parts` transfers. The kernel sees blocks of `declared` rows, and bytes."""
        whole, size = self.tiles(declared, 1), self.data.dtype.itemsize
        shape, strides = (whole.shape[0], whole.shape[1] * size), (whole.strides[0] * size, 1)
        tiles = descriptor(Pointer(self.name, torch.uint8), shape, strides, (declared, SWIZZLE_BYTES), swizzled=True)
        last = self.extent % rows or rows
        return Boxes(replace(tiles, box_rows=rows // parts), replace(tiles, box_rows=last), self.matrix_rows)


def _strided(name: str, view: View | None) -> Strided:
    if view is None:
        return _NO_SCALES
    return Strided(Pointer(name, bits_of(view)), *view.strides)


def weight_source(problem: GemmProblem) -> Source:
    """Its `scales` are those that threads load: with packed block scales, only a float32 for each row."""
    w = problem.w
    source = Source("w", w.data, problem.n, _strided("w_scale", w.scale))
    if w.element == "e2m1" or w.layout in GROUPED_INT4:
        source = replace(source, scales=_NO_SCALES, packed_scales=Pointer("w_scale", torch.uint8))
    if w.zero_point is not None:
        source = replace(source, zero_points=_strided("w_zero_point", w.zero_point))
    if w.global_scale is not None:
        return replace(source, scales=_strided("w_global_scale", w.global_scale))
    if w.element == "e2m1" and w.scale is not None:
        factors = Pointer("w_scale", torch.int32, offset=(w.scale.shape[1] - 1) * w.scale.shape[2])
        return replace(source, scales=Strided(factors, w.scale.strides[0] // 4, 1, 0))
    return source


def _pitch(problem: GemmProblem) -> int:
    """Elements from one row of the copied activations to the next."""
    return ceil_div(problem.k, TMA_ALIGNMENT) * TMA_ALIGNMENT


def _narrows(problem: GemmProblem, traits: Traits) -> bool:
    return problem.a.format == "mxfp4" and traits.b_type == "e5m2"


def _row_factors(problem: GemmProblem) -> Strided:
    """Of narrowed MXFP4 activations, which they follow in the scratch."""
    batch, rows, _ = problem.a.data.shape
    return Strided(Pointer("scratch", torch.int32, batch * rows * _pitch(problem)), rows * (batch > 1), 1, 0)


def activation_source(problem: GemmProblem, traits: Traits, pdl: bool) -> tuple[Source, Plan]:
    """The activations, and the first pass if they need one. That copies every row of `a` to the start of "scratch"."""
    a, scales = problem.a, _strided("a_scale", problem.a.scale)
    batch, rows, _ = a.data.shape
    if a.element == traits.b_type and rows_between_matrices(a.data) is not None:
        return Source("a", a.data, rows, scales), Plan(())
    dtype, pitch = _TYPES[traits.b_type], _pitch(problem)
    data = View(dtype, (batch, rows, problem.k), (rows * pitch * (batch > 1), pitch, 1))
    size = batch * rows * pitch * dtype.itemsize
    if _narrows(problem, traits):
        factors = _row_factors(problem)
        narrowed = (_strided("a", a.data), scales, Pointer("scratch", dtype), factors.pointer, rows, problem.k, pitch)
        launch = Launch(mxfp4_activations.narrow_rows, (batch * rows,), narrowed, {"launch_pdl": pdl})
        return Source("scratch", data, rows, factors), Plan((launch,), {"scratch": size + 4 * batch * rows})
    arguments = (
        *(Pointer("a", bits_of(a.data)), a.data.strides, scales, Pointer("scratch", dtype)),
        *(rows, problem.k, pitch, FormatConstants.of(a.format) if a.format else FormatConstants(a.element)),
        *(a.element != traits.b_type, is_folded(a.format)),
    )
    grid = (batch * ceil_div(rows, upcast.ROWS.value) * ceil_div(problem.k, upcast.COLUMNS.value),)
    launch = Launch(upcast.upcast_activations, grid, arguments, {"launch_pdl": pdl})
    source = Source(
        "scratch", data, rows, _strided("a_global_scale", a.global_scale) if is_folded(a.format) else scales
    )
    return source, Plan((launch,), {"scratch": size})


def last_pass(problem: GemmProblem, traits: Traits, pdl: bool) -> tuple[Launch, ...]:
    """What follows the GEMM: for narrowed MXFP4 activations, the rows that were too wide for that."""
    if not _narrows(problem, traits):
        return ()
    a, w, bias = problem.a, problem.w, problem.epilogue.bias
    tensors = mxfp4_activations.Tensors(
        data=_strided("a", a.data),
        scales=_strided("a_scale", a.scale),
        words=Strided(Pointer("w", torch.int32), w.data.strides[0] // 4, w.data.shape[2] // 4, 1),
        offsets=_strided("w_scale", w.scale),
        bias=Strided(Pointer("bias", bias.dtype), bias.strides[0], bias.strides[1], ()) if bias else (),
        out=Strided(Pointer("out", problem.out.dtype), *problem.out.strides),
    )
    sizes = (problem.batch, problem.m, problem.n, problem.k)
    arguments = (tensors, _row_factors(problem), *sizes, problem.epilogue.activation)
    programs = min(problem.target.compute_units, problem.batch * ceil_div(problem.m, STRIP_ROWS) * w.data.shape[1])
    return (Launch(mxfp4_activations.recompute_wide_rows, (programs,), arguments, {"launch_pdl": pdl}),)


def _packed_a(problem: GemmProblem, traits: Traits, strips: int, k_tiles: int) -> OperandAArguments:
    batch, strip_count, strip_bytes = problem.w.data.shape
    shape, strides = (batch * strip_count, strip_bytes // 4 // _TMA_BOX, _TMA_BOX), (strip_bytes // 4, _TMA_BOX, 1)
    words = descriptor(Pointer("w", torch.int32), shape, strides, (strips, 4 * k_tiles, _TMA_BOX), swizzled=False)
    scales = None
    if (packed := traits.packed_scales).count and problem.w.scale is not None:
        # MXFP4's last line of entries has its row factors.
        lines, rows = problem.w.scale.shape[1], strip_count * STRIP_ROWS
        shape, strides = (batch, lines - (packed.stored_as == "e8m0"), rows), (lines * rows, rows, 1)
        block = (1, k_tiles * packed.count, strips * STRIP_ROWS)
        scales = descriptor(Pointer("w_scale", _ENTRIES[packed.size]), shape, strides, block, swizzled=False)
    return OperandAArguments(Pointer("w", torch.uint8), words, scales, strip_count * (batch > 1))


def decode_a(problem: GemmProblem, traits: Traits, a: Source, k_tiles: int) -> OperandAArguments:
    if traits.packed:
        return _packed_a(problem, traits, 1, k_tiles)
    return OperandAArguments(Pointer(a.name, torch.uint8), a.tiles(WARPGROUP_ROWS, k_tiles), None, a.matrix_rows)


def prefill_a(problem: GemmProblem, traits: Traits, a: Source, atom_rows: int) -> OperandAArguments:
    """An A that wgmma reads as it is goes into the pipeline's atoms, which have `atom_rows` rows."""
    if traits.packed:
        return _packed_a(problem, traits, 2, 1)
    boxes = a.boxes(2 * WARPGROUP_ROWS, atom_rows if traits.a_is_direct else 2 * WARPGROUP_ROWS)
    return OperandAArguments(Pointer(a.name, torch.uint8), *boxes)


def scale_tensors(a: Source, b: Source) -> ScaleTensors:
    return ScaleTensors(a.scales, b.scales, a.zero_points, a.packed_scales)
