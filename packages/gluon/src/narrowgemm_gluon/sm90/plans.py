"""From a problem, its mode and a config to launches."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from narrowgemm.backend import GemmProblem, Operand, Plan, View
from narrowgemm_formats import ceil_div
from narrowgemm_triton.coding import Coding, bits_of
from narrowgemm_triton.launcher import Descriptor, Launch, Pointer

from .addressing import lines_between_matrices
from .configs import Config, Decode, Prefill, PrefillTile
from .decode import decode_gemm
from .modes import Mode
from .prefill import prefill_gemm
from .strips import STEP, STRIP
from .widen import widen_activations

_TMA_ALIGNMENT = 16
_TMA_BOX = 256  # the most elements along one side of a transfer
_WIDEN_TILE = (4, 512)
_TYPES = {
    "e4m3fn": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}

Arguments = tuple[Any, ...]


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


def _scales(name: str, operand: Operand) -> Arguments:
    """An operand with no scales passes its data, which is never read as such."""
    if operand.scale is None:
        return Pointer(name, operand.data.dtype), (0, 0, 0)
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
        *(Pointer("a", bits_of(a.data)), a.data.strides, *scales, Pointer("widened", dtype)),
        *(problem.m, problem.k, pitch, Coding.of(a.format) if a.format else Coding(a.element)),
        *(a.element != mode.right, *_WIDEN_TILE, overlap),
    )
    grid = (batch * ceil_div(problem.m, _WIDEN_TILE[0]) * ceil_div(problem.k, _WIDEN_TILE[1]),)
    launch = Launch(widen_activations, grid, arguments, {"launch_pdl": overlap})
    side = _Side("widened", data, problem.m, scales, mode.right)
    return side, Plan((launch,), {"widened": batch * problem.m * pitch * dtype.itemsize})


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


def _shared_tail(problem: GemmProblem, left: _Side, right: _Side, out: Arguments, split: bool, mode: Mode) -> Arguments:
    bias = (Pointer("bias", problem.bias.dtype), problem.bias.strides) if problem.bias else (None, None)
    # An unsplit launch never touches its scratch, so any aligned address spares it an allocation.
    scratch = Pointer("handoff" if split else "w", torch.uint8)
    return (*left.scales, *right.scales, *bias, *out, scratch, left.extent, right.extent, problem.k, mode)


def _decode(problem: GemmProblem, mode: Mode, config: Decode, left: _Side, right: _Side) -> Plan:
    tile, tiles, split = config.tile, config.tile.count(problem), config.splits > 1
    arguments = (
        *_left(problem, left, 1, tile.steps),
        *right.tiles(tile.columns, tile.steps),
        *_shared_tail(problem, left, right, _direct_out(problem, tile.swapped), split, mode),
        *(config.ahead, tile.stages),
    )
    launch = Launch(decode_gemm, (tiles, config.splits), arguments, {"num_warps": 4, "launch_pdl": config.overlap})
    scratch = {"handoff": tiles * (config.splits * 4 * STRIP * tile.columns + 8)}
    return Plan((launch,), scratch if split else {})


def _prefill(problem: GemmProblem, mode: Mode, config: Prefill, left: _Side, right: _Side) -> Plan:
    tile, split = config.tile, config.split > 0
    panels, out = tile.panels(mode), _staged_out(problem, tile)
    inner_shape = (problem.batch, max(1, problem.m - tile.tokens), problem.n)
    arguments = (
        *_left(problem, left, 2, 1),
        *right.tiles(panels[0], 1),
        *_shared_tail(problem, left, right, out, split, mode),
        right.tiles(panels[1], 1)[0] if len(panels) > 1 else None,
        replace(out[0], shape=inner_shape) if mode.pulls_back and isinstance(out[0], Descriptor) else None,
        *(tile.count(problem), config.split, tile),
    )
    launch = Launch(prefill_gemm, (config.blocks,), arguments, {"num_warps": 4, "launch_pdl": config.overlap})
    scratch = {"handoff": 2 * config.blocks * (4 * 2 * STRIP * tile.columns + 8)}
    return Plan((launch,), scratch if split else {})


def plan(problem: GemmProblem, mode: Mode, config: Config) -> Plan:
    weights, (activations, first) = _weight_side(problem), _activation_side(problem, mode, config.overlap)
    sides = (activations, weights) if config.tile.swapped else (weights, activations)
    mode = mode.for_tile(config.tile.columns, config.tile.swapped)
    if isinstance(config, Decode):
        second = _decode(problem, mode, config, *sides)
    else:
        second = _prefill(problem, mode, config, *sides)
    return Plan(first.launches + second.launches, {**first.scratch, **second.scratch})
