"""From a problem, its mode and a config to launches."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from narrowgemm.backend import GemmProblem, Operand, Plan, View
from narrowgemm_formats import ceil_div
from narrowgemm_triton.device.format_constants import Coding, bits_of
from narrowgemm_triton.launcher import Descriptor, Launch, Pointer

from . import widen
from .addressing import lines_between_matrices
from .configs import Config, Decode, Prefill, PrefillTile
from .decode import decode_gemm
from .modes import Mode
from .prefill import prefill_gemm
from .strips import STEP, STRIP

_TMA_ALIGNMENT = 16
_TMA_BOX = 256  # the most elements along one side of a transfer
_LINE = 128  # bytes, in the L2 and in a swizzled buffer
_ATOM_LINES = 8
_TYPES = {
    "e4m3fn": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}

Arguments = tuple[Any, ...]

_UNREAD = Pointer("w", torch.uint8)  # an aligned address, for an argument that a launch never touches
_NO_SCALES = (_UNREAD, (0, 0, 0))


def _descriptor(
    pointer: Pointer, shape: tuple[int, ...], strides: tuple[int, ...], block: tuple[int, ...], swizzled: bool
) -> Descriptor:
    size = pointer.dtype.itemsize
    layout = gl.NVMMASharedLayout(min(128, block[-1] * size) if swizzled else 0, 8 * size, len(block))
    return Descriptor(TensorDescriptor, pointer, shape, strides, block, layout)


@dataclass(frozen=True)
class _Side:
    """One operand as the kernels read it. `extent` is its M or N."""

    name: str
    data: View
    extent: int
    scales: Arguments
    element: str

    def tiles(self, lines: int, steps: int) -> tuple[Descriptor, int]:
        """A descriptor of its plain data, and the lines between matrices."""
        between = lines_between_matrices(self.data) or 0
        shape = (between * (self.data.shape[0] - 1) + self.extent, self.data.shape[2])
        pointer = Pointer(self.name, self.data.dtype)
        return _descriptor(pointer, shape, self.data.strides[1:], (lines, steps * STEP), swizzled=True), between

    def boxes(self, lines: int, declared: int) -> Arguments:
        """Descriptors of 128 bytes of a whole tile's lines and of the last tile's, and the lines between matrices.

        The kernel sees blocks of `declared` lines, and bytes.
        """
        whole, between = self.tiles(declared, 1)
        size = self.data.dtype.itemsize
        shape, strides = (whole.shape[0], whole.shape[1] * size), (whole.strides[0] * size, 1)
        tiles = _descriptor(Pointer(self.name, torch.uint8), shape, strides, (declared, _LINE), swizzled=True)
        return replace(tiles, box_rows=lines), replace(tiles, box_rows=self.extent % lines or lines), between


def _scales(name: str, operand: Operand) -> Arguments:
    if operand.scale is None:
        return _NO_SCALES
    return Pointer(f"{name}_scale", bits_of(operand.scale)), operand.scale.strides


def _weight_side(problem: GemmProblem) -> _Side:
    w = problem.w
    scales = _scales("w", w)
    if w.element == "e2m1" and w.scale is not None:
        factors = Pointer("w_scale", torch.int32, offset=(w.scale.shape[1] - 1) * w.scale.shape[2])
        scales = (factors, (w.scale.strides[0] // 4, 1, 0))
    return _Side("w", w.data, problem.n, scales, w.element)


def _activation_side(problem: GemmProblem, mode: Mode, overlap: bool) -> tuple[_Side, Plan]:
    """The activations, and the first pass if they need one."""
    a, scales = problem.a, _scales("a", problem.a)
    if a.element == mode.right and lines_between_matrices(a.data) is not None:
        return _Side("a", a.data, problem.m, scales, a.element), Plan(())
    dtype, batch = _TYPES[mode.right], a.data.shape[0]
    pitch = ceil_div(problem.k, _TMA_ALIGNMENT) * _TMA_ALIGNMENT
    data = View(dtype, (batch, problem.m, problem.k), (problem.m * pitch * (batch > 1), pitch, 1))
    arguments = (
        *(Pointer("a", bits_of(a.data)), a.data.strides, *scales, Pointer("scratch", dtype)),
        *(problem.m, problem.k, pitch, Coding.of(a.format) if a.format else Coding(a.element)),
        a.element != mode.right,
    )
    grid = (batch * ceil_div(problem.m, widen.ROWS.value) * ceil_div(problem.k, widen.COLUMNS.value),)
    launch = Launch(widen.widen_activations, grid, arguments, {"launch_pdl": overlap})
    side = _Side("scratch", data, problem.m, _NO_SCALES if mode.columns.place == "none" else scales, mode.right)
    return side, Plan((launch,), {"scratch": batch * problem.m * pitch * dtype.itemsize})


def _left(problem: GemmProblem, side: _Side, strips: int, steps: int) -> Arguments:
    data = Pointer(side.name, torch.uint8)
    if side.element not in ("e2m1", "int4"):
        tiles, between = side.tiles(strips * STRIP, steps)
        return data, tiles, None, between
    batch, strip_count, strip_bytes = side.data.shape
    shape, strides = (batch * strip_count, strip_bytes // 4 // _TMA_BOX, _TMA_BOX), (strip_bytes // 4, _TMA_BOX, 1)
    words = _descriptor(Pointer("w", torch.int32), shape, strides, (strips, 4 * steps, _TMA_BOX), swizzled=False)
    offsets = None
    if side.element == "e2m1":
        all_steps, rows = ceil_div(problem.k, STEP), strip_count * STRIP
        shape, strides = (batch, all_steps, rows), ((all_steps + 1) * rows, rows, 1)
        offsets = _descriptor(
            Pointer("w_scale", torch.int32), shape, strides, (1, steps, strips * STRIP), swizzled=False
        )
    return data, words, offsets, strip_count * (batch > 1)


def _direct_out(problem: GemmProblem, swapped: bool) -> Arguments:
    matrix, token, feature = problem.out.strides
    return Pointer("out", problem.out.dtype), (matrix, token, feature) if swapped else (matrix, feature, token)


def _staged_out(problem: GemmProblem, tile: PrefillTile) -> Arguments:
    out = problem.out
    if out.dtype.itemsize != 2 or 2 * problem.n % _TMA_ALIGNMENT or lines_between_matrices(out) is None:
        return _direct_out(problem, tile.swapped)
    strides = (out.strides[0] or out.strides[1], *out.strides[1:])
    block = (1, STRIP, tile.staged) if tile.swapped else (1, tile.staged, STRIP)
    return _descriptor(Pointer("out", out.dtype), out.shape, strides, block, swizzled=True), None


def _shared_tail(
    problem: GemmProblem, left: _Side, right: _Side, out: Arguments, parts: Pointer, mode: Mode
) -> Arguments:
    bias = (
        (Pointer("bias", problem.epilogue.bias.dtype), problem.epilogue.bias.strides)
        if problem.epilogue.bias
        else (None, None)
    )
    return (*left.scales, *right.scales, *bias, *out, parts, left.extent, right.extent, problem.k, mode)


def _decode(problem: GemmProblem, mode: Mode, config: Decode, left: _Side, right: _Side, parts: Pointer) -> Launch:
    tile, eighths = config.tile, config.tile.eighths(problem, mode)
    columns, between = right.tiles(tile.columns, tile.steps)
    arguments = (
        *_left(problem, left, 1, tile.steps),
        *(replace(columns, box_rows=tile.columns * (eighths or 8) // 8), between),
        *_shared_tail(problem, left, right, _direct_out(problem, tile.swapped), parts, mode),
        *(eighths, config.ahead, tile.stages),
    )
    cluster, apart = (config.splits, 1) if config.clustered else (1, config.splits)
    options = {"num_warps": 4, "launch_pdl": config.overlap}
    return Launch(decode_gemm, (tile.count(problem), apart), arguments, options, cluster)


def _prefill(problem: GemmProblem, mode: Mode, config: Prefill, left: _Side, right: _Side, parts: Pointer) -> Launch:
    tile, rows = config.tile, _left(problem, left, 2, 1)
    if not mode.packed:
        rows = (rows[0], *left.boxes(2 * STRIP, _ATOM_LINES if mode.left_is_direct else 2 * STRIP))
    arguments = (
        *rows,
        *right.boxes(tile.columns, _ATOM_LINES),
        *_shared_tail(problem, left, right, _staged_out(problem, tile), parts, mode),
        *(tile.count(problem), config.split, tile),
    )
    return Launch(prefill_gemm, (config.blocks,), arguments, {"num_warps": 4, "launch_pdl": config.overlap})


def plan(problem: GemmProblem, mode: Mode, config: Config) -> Plan:
    """The copied activations and the parts of K share one scratch, since an allocation costs the host 2 µs."""
    weights, (activations, first) = _weight_side(problem), _activation_side(problem, mode, config.overlap)
    left, right = (activations, weights) if config.tile.swapped else (weights, activations)
    mode = mode.for_tile(config.tile.columns, config.tile.swapped)
    copied, handed_over = ceil_div(sum(first.scratch.values()), _LINE) * _LINE, config.handoff_bytes(problem)
    parts = Pointer("scratch", torch.uint8, copied) if handed_over else _UNREAD
    if isinstance(config, Decode):
        second = _decode(problem, mode, config, left, right, parts)
    else:
        second = _prefill(problem, mode, config, left, right, parts)
    size = copied + handed_over
    return Plan((*first.launches, second), {"scratch": size} if size else {})
