"""A problem's operands as kernel arguments: descriptors, scales, and the first pass that some activations need."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from narrowgemm.backend import GemmProblem, Operand, Plan, View
from narrowgemm_formats import ceil_div
from narrowgemm_triton.device.format_constants import Coding, bits_of
from narrowgemm_triton.launcher import Descriptor, Launch, Pointer

from .addressing import rows_between_matrices
from .kernels import upcast
from .kernels.scales import ScaleTensors, Strided
from .traits import K_TILE, WARPGROUP_ROWS, Traits
from .weight_layouts import PACKED_K, STRIP_ROWS

TMA_ALIGNMENT = 16  # bytes
SWIZZLE_BYTES = 128
_TMA_BOX = 256  # the most elements along one side of a transfer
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


def descriptor(
    pointer: Pointer, shape: tuple[int, ...], strides: tuple[int, ...], block: tuple[int, ...], swizzled: bool
) -> Descriptor:
    size = pointer.dtype.itemsize
    layout = gl.NVMMASharedLayout(min(SWIZZLE_BYTES, block[-1] * size) if swizzled else 0, 8 * size, len(block))
    return Descriptor(TensorDescriptor, pointer, shape, strides, block, layout)


@dataclass(frozen=True)
class Source:
    """One operand as the kernels read it: `data` lies in the tensor `name`, and `extent` is its M or N."""

    name: str
    data: View
    extent: int
    scales: Strided

    @property
    def matrix_rows(self) -> int:
        return rows_between_matrices(self.data) or 0

    def tiles(self, rows: int, k_tiles: int) -> Descriptor:
        """A descriptor of its plain data, in which the matrices follow one another."""
        shape = (self.matrix_rows * (self.data.shape[0] - 1) + self.extent, self.data.shape[2])
        pointer = Pointer(self.name, self.data.dtype)
        return descriptor(pointer, shape, self.data.strides[1:], (rows, k_tiles * K_TILE), swizzled=True)

    def boxes(self, rows: int, declared: int) -> Boxes:
        """For transfers of 128 bytes of `rows` rows. The kernel sees blocks of `declared` rows, and bytes."""
        whole, size = self.tiles(declared, 1), self.data.dtype.itemsize
        shape, strides = (whole.shape[0], whole.shape[1] * size), (whole.strides[0] * size, 1)
        tiles = descriptor(Pointer(self.name, torch.uint8), shape, strides, (declared, SWIZZLE_BYTES), swizzled=True)
        last = self.extent % rows or rows
        return Boxes(replace(tiles, box_rows=rows), replace(tiles, box_rows=last), self.matrix_rows)


def _scales(name: str, operand: Operand) -> Strided:
    if operand.scale is None:
        return _NO_SCALES
    return Strided(Pointer(f"{name}_scale", bits_of(operand.scale)), *operand.scale.strides)


def weight_source(problem: GemmProblem) -> Source:
    w = problem.w
    scales = _scales("w", w)
    if w.element == "e2m1" and w.scale is not None:
        factors = Pointer("w_scale", torch.int32, offset=(w.scale.shape[1] - 1) * w.scale.shape[2])
        scales = Strided(factors, w.scale.strides[0] // 4, 1, 0)
    return Source("w", w.data, problem.n, scales)


def activation_source(problem: GemmProblem, traits: Traits, pdl: bool) -> tuple[Source, Plan]:
    """The activations, and the first pass if they need one. That copies every row of `a` to the start of "scratch"."""
    a, scales = problem.a, _scales("a", problem.a)
    batch, rows, _ = a.data.shape
    if a.element == traits.b_type and rows_between_matrices(a.data) is not None:
        return Source("a", a.data, rows, scales), Plan(())
    dtype, pitch = _TYPES[traits.b_type], ceil_div(problem.k, TMA_ALIGNMENT) * TMA_ALIGNMENT
    data = View(dtype, (batch, rows, problem.k), (rows * pitch * (batch > 1), pitch, 1))
    arguments = (
        *(Pointer("a", bits_of(a.data)), a.data.strides, scales, Pointer("scratch", dtype)),
        *(rows, problem.k, pitch, Coding.of(a.format) if a.format else Coding(a.element)),
        a.element != traits.b_type,
    )
    grid = (batch * ceil_div(rows, upcast.ROWS.value) * ceil_div(problem.k, upcast.COLUMNS.value),)
    launch = Launch(upcast.upcast_activations, grid, arguments, {"launch_pdl": pdl})
    source = Source("scratch", data, rows, _NO_SCALES if traits.columns.place == "none" else scales)
    return source, Plan((launch,), {"scratch": batch * rows * pitch * dtype.itemsize})


def _packed_a(problem: GemmProblem, traits: Traits, strips: int, k_tiles: int) -> OperandAArguments:
    batch, strip_count, strip_bytes = problem.w.data.shape
    shape, strides = (batch * strip_count, strip_bytes // 4 // _TMA_BOX, _TMA_BOX), (strip_bytes // 4, _TMA_BOX, 1)
    words = descriptor(Pointer("w", torch.int32), shape, strides, (strips, 4 * k_tiles, _TMA_BOX), swizzled=False)
    scales = None
    if traits.packed_scale_words:
        units, rows = ceil_div(problem.k, PACKED_K), strip_count * STRIP_ROWS
        shape, strides, block = (batch, units, rows), ((units + 1) * rows, rows, 1), (1, k_tiles, strips * STRIP_ROWS)
        scales = descriptor(Pointer("w_scale", torch.int32), shape, strides, block, swizzled=False)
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
    return ScaleTensors(a.scales, b.scales)
