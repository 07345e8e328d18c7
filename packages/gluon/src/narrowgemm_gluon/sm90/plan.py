"""From a problem, its traits and a config to launches."""

from dataclasses import replace
from typing import Any

import torch

from narrowgemm.backend import GemmProblem, Plan
from narrowgemm_formats import ceil_div
from narrowgemm_triton.launcher import Launch, Pointer

from . import operands
from .addressing import rows_between_matrices
from .configs import Config, Decode, Prefill, PrefillTile
from .kernels.decode import decode_gemm
from .kernels.prefill import prefill_gemm
from .kernels.scales import Strided
from .operands import TMA_ALIGNMENT, UNREAD, Source
from .ptx.pipeline import ATOM_ROWS
from .traits import WARPGROUP_ROWS, Traits

_CACHE_LINE = 128  # bytes

Arguments = tuple[Any, ...]


def _direct_out(problem: GemmProblem, swapped: bool) -> Arguments:
    matrix, token, feature = problem.out.strides
    return Pointer("out", problem.out.dtype), (matrix, token, feature) if swapped else (matrix, feature, token)


def _staged_out(problem: GemmProblem, tile: PrefillTile) -> Arguments:
    """A descriptor and no strides, if TMA can address the output."""
    out = problem.out
    if out.dtype.itemsize != 2 or 2 * problem.n % TMA_ALIGNMENT or rows_between_matrices(out) is None:
        return _direct_out(problem, tile.swapped)
    strides = (out.strides[0] or out.strides[1], *out.strides[1:])
    block = (1, WARPGROUP_ROWS, tile.staged_columns) if tile.swapped else (1, tile.staged_columns, WARPGROUP_ROWS)
    return operands.descriptor(Pointer("out", out.dtype), out.shape, strides, block, swizzled=True), None


def _common(
    problem: GemmProblem, traits: Traits, a: Source, b: Source, out: Arguments, workspace: Pointer
) -> Arguments:
    """The arguments that follow the operands in both kernels."""
    view = problem.epilogue.bias
    bias = Strided(Pointer("bias", view.dtype), view.strides[0], view.strides[1], ()) if view else ()
    return (operands.scale_tensors(a, b), bias, *out, workspace, a.extent, b.extent, problem.k, traits)


def _decode(problem: GemmProblem, traits: Traits, config: Decode, a: Source, b: Source, workspace: Pointer) -> Launch:
    tile, eighths = config.tile, config.tile.eighths(problem, traits)
    arguments = (
        *operands.decode_a(problem, traits, a, tile.k_tiles),
        *(replace(b.tiles(tile.columns, tile.k_tiles), box_rows=tile.columns * (eighths or 8) // 8), b.matrix_rows),
        *_common(problem, traits, a, b, _direct_out(problem, tile.swapped), workspace),
        *(eighths, config.prefetched, tile.stages),
    )
    cluster, apart = (config.splits, 1) if config.clustered else (1, config.splits)
    options = {"num_warps": 4, "launch_pdl": config.pdl}
    return Launch(decode_gemm, (tile.count(problem), apart), arguments, options, cluster)


def _prefill(problem: GemmProblem, traits: Traits, config: Prefill, a: Source, b: Source, workspace: Pointer) -> Launch:
    tile = config.tile
    arguments = (
        *operands.prefill_a(problem, traits, a, ATOM_ROWS.value),
        *b.boxes(tile.columns, ATOM_ROWS.value),
        *_common(problem, traits, a, b, _staged_out(problem, tile), workspace),
        *(tile.count(problem), config.split, tile),
    )
    return Launch(prefill_gemm, (config.blocks,), arguments, {"num_warps": 4, "launch_pdl": config.pdl})


def plan(problem: GemmProblem, traits: Traits, config: Config) -> Plan:
    """The copied activations and the split-K workspace share one scratch, since an allocation costs the host 2 µs."""
    weights = operands.weight_source(problem)
    activations, first_pass = operands.activation_source(problem, traits, config.pdl)
    a, b = (activations, weights) if config.tile.swapped else (weights, activations)
    traits = traits.for_tile(config.tile.columns, config.tile.swapped)
    copied = ceil_div(sum(first_pass.scratch.values()), _CACHE_LINE) * _CACHE_LINE
    reduced = config.workspace_bytes(problem)
    workspace = Pointer("scratch", torch.uint8, copied) if reduced else UNREAD
    if isinstance(config, Decode):
        gemm = _decode(problem, traits, config, a, b, workspace)
    else:
        gemm = _prefill(problem, traits, config, a, b, workspace)
    size = copied + reduced
    return Plan((*first_pass.launches, gemm), {"scratch": size} if size else {})
