"""From a problem, its traits and a config to launches."""

from dataclasses import replace
from typing import Any

import torch

from narrowgemm.backend import GemmProblem, Plan
from narrowgemm_formats import ceil_div
from narrowgemm_triton.launcher import Descriptor, Launch, Pointer

from . import operands
from .addressing import rows_between_matrices
from .configs import Config, Decode, Prefill, PrefillVariant
from .kernels.decode import decode_gemm
from .kernels.gather import Gather
from .kernels.grouped_scheduler import ExpertMap, Groups, Slots
from .kernels.prefill import prefill_gemm
from .kernels.row_order import GateOrder, GatherOrder
from .kernels.scales import Strided
from .kernels.scheduler import PREFILL_ROWS, SWIZZLE_COLUMNS, DecodeDivisors, PrefillDivisors
from .operands import TMA_ALIGNMENT, UNREAD, Source
from .ptx.division import reciprocal
from .ptx.pipeline import ATOM_ROWS
from .traits import K_TILE, WARPGROUP_ROWS, Scaling, Traits

_CACHE_LINE = 128  # bytes

Arguments = tuple[Any, ...]


def _direct_out(problem: GemmProblem, swapped: bool) -> Arguments:
    matrix, token, feature = problem.out.strides
    return Pointer("out", problem.out.dtype), (matrix, token, feature) if swapped else (matrix, feature, token)


def _tma_can_store(problem: GemmProblem) -> bool:
    out = problem.out
    return out.dtype.itemsize == 2 and 2 * out.shape[2] % TMA_ALIGNMENT == 0 and rows_between_matrices(out) is not None


def _staged_out(problem: GemmProblem, variant: PrefillVariant) -> Descriptor | None:
    """A grouped kernel's is the ragged one of `epilogue.store_staged`, which starts before the output."""
    if not variant.staged:
        return None
    out, sides = problem.out, (variant.tile.staged_columns, WARPGROUP_ROWS)
    (matrices, tokens, features), pitch = out.shape, out.strides[1]
    height, width = sides[::-1] if variant.tile.swapped else sides
    block = (1, height, width // (2 if variant.gate else 1))
    if variant.grouped:
        ends = (matrices - 1) * (rows_between_matrices(out) or 0) + tokens + 1
        before = Pointer("out", out.dtype, -height * pitch * out.dtype.itemsize)
        return operands.descriptor(before, (ends, height, features), (pitch, pitch, 1), block, True)
    return operands.descriptor(Pointer("out", out.dtype), out.shape, (out.strides[0] or pitch, pitch, 1), block, True)


def _gate_order(problem: GemmProblem) -> GateOrder | tuple[()]:
    gate = problem.epilogue.gate
    return () if gate is None else GateOrder(2, 1) if gate.interleaved else GateOrder(1, problem.n // 2)


def _sizes(problem: GemmProblem, traits: Traits) -> tuple[int, int]:
    """The rows and the columns, as the kernels have them."""
    return (problem.m, problem.n) if traits.swapped else (problem.n, problem.m)


def _common(problem: GemmProblem, traits: Traits, a: Source, b: Source, workspace: Pointer) -> Arguments:
    """The arguments that follow the operands in both kernels."""
    view = problem.epilogue.bias
    bias = Strided(Pointer("bias", view.dtype), view.strides[0], view.strides[1], ()) if view else ()
    out, sizes = _direct_out(problem, traits.swapped), _sizes(problem, traits)
    return (operands.scale_tensors(a, b), bias, _gate_order(problem), *out, workspace, *sizes, problem.k, traits)


def _slots(problem: GemmProblem) -> Arguments:
    """The slots and the expert map, each `()` if there is none."""
    if (slots := problem.scheduler.slots) is None:
        return (), ()
    table = (
        ExpertMap(Pointer("expert_map", slots.expert_map.dtype), slots.expert_map.shape[0]) if slots.expert_map else ()
    )
    return Slots(Pointer("ids", slots.ids.dtype), slots.per_row, problem.batch), table


def _decode(problem: GemmProblem, traits: Traits, config: Decode, a: Source, b: Source, workspace: Pointer) -> Launch:
    tile, eighths = config.tile, config.tile.eighths(problem, traits)
    tokens = 1 if problem.scheduler.slots else tile.columns * (eighths or 8) // 8
    cluster, apart = (config.splits, 1) if config.clustered else (1, config.splits)
    rows, columns = _sizes(problem, traits)
    counts = (ceil_div(columns, tile.columns), ceil_div(rows, WARPGROUP_ROWS), config.splits, cluster)
    arguments = (
        *operands.decode_a(problem, traits, a, tile.k_tiles),
        *(replace(b.tiles(tile.columns, tile.k_tiles), box_rows=tokens), b.matrix_rows),
        *_common(problem, traits, a, b, workspace),
        *(eighths, config.prefetched, *_slots(problem), DecodeDivisors(*map(reciprocal, counts))),
        *(problem.epilogue.gate, tile.stages),
    )
    options = {"num_warps": 4, "launch_pdl": config.pdl}
    return Launch(decode_gemm, (tile.count(problem), apart), arguments, options, cluster)


def _variant(problem: GemmProblem, traits: Traits, config: Prefill) -> PrefillVariant:
    scheduler, tile = problem.scheduler, config.tile
    grouped = scheduler.offsets is not None or scheduler.counts is not None
    by_token = traits.columns.place == "epilogue" and traits.columns.block > 0
    sends = grouped and by_token and tile.token_scales
    factor_traits = replace(traits, columns=Scaling()) if sends else None if by_token or tile.swapped else traits
    return PrefillVariant(
        tile,
        config.cluster,
        gate=problem.epilogue.gate,
        staged=_tma_can_store(problem) and tile.staging_buffers > 0,
        grouped=grouped,
        masked=scheduler.counts is not None,
        # A GEMM that gathers directly follows the sort, whose offsets it would only misread.
        guesses=scheduler.gather is None and not tile.swapped,
        zero_rest=scheduler.zero_rest,
        producer_warps=4 if scheduler.gather and tile.blocks_per_sm == 1 else 1,
        copies=bool(scheduler.gather) or sends or traits.stages_token_scales,
        sends_token_scales=sends,
        factor_traits=factor_traits if grouped else None,
    )


def _schedule(problem: GemmProblem, traits: Traits, config: Prefill) -> Arguments:
    """The fields of a `Schedule` after its sizes. They take a cluster for one block."""
    tile, cluster = config.tile, config.cluster
    iterations, k_tiles = tile.iterations(problem), ceil_div(problem.k, K_TILE)
    grouped = problem.scheduler.offsets or problem.scheduler.counts
    if config.multicast and (grouped or not tile.pairs_up(problem) or config.blocks % 2 or config.split % 2):
        raise ValueError(f"{config} needs a dense GEMM, and even numbers of blocks, split tiles and tiles down it")
    if grouped:
        return iterations, 0, 0, k_tiles, 0, 0, ()
    rows, columns = _sizes(problem, traits)
    across, down = ceil_div(columns, tile.columns), ceil_div(rows, cluster * PREFILL_ROWS.value)
    group = SWIZZLE_COLUMNS.value // tile.columns
    counts = (config.blocks // cluster, iterations, across * down, group * down, group, (across - 1) % group + 1)
    by = PrefillDivisors(*map(reciprocal, counts))
    return iterations, config.split // cluster, problem.batch * across * down, k_tiles, across, down, by


def _prefill(problem: GemmProblem, traits: Traits, config: Prefill, a: Source, b: Source, workspace: Pointer) -> Launch:
    traits = replace(traits, stages_token_scales=config.tile.token_scales and traits.scales_each_token)
    tile, scheduler, variant = config.tile, problem.scheduler, _variant(problem, traits, config)
    groups: Groups | tuple[()] = ()
    gather: Gather | tuple[()] = ()
    if index := scheduler.offsets or scheduler.counts:
        groups = Groups(Pointer("counts" if variant.masked else "offsets", index.dtype), problem.batch)
    if scheduler.gather:
        tokens = a if tile.swapped else b
        rows, size = Pointer("gather", scheduler.gather.dtype), tokens.data.dtype.itemsize
        # Only the first pass leaves a row that ends inside 16 bytes, and it fills them up with zeros.
        gather = Gather(
            rows, Pointer(tokens.name, torch.uint8), tokens.data.strides[1] * size, ceil_div(problem.k * size, 16) * 16
        )
    arguments = (
        *b.boxes(tile.columns, ATOM_ROWS.value, config.cluster),
        *operands.prefill_a(problem, traits, a, ATOM_ROWS.value),
        *(_staged_out(problem, variant), rows_between_matrices(problem.out) or 0),
        *_common(problem, traits, a, b, workspace),
        *_schedule(problem, traits, config),
        *(groups, gather, variant),
    )
    options = {"num_warps": 4, "launch_pdl": config.pdl, "maxnreg": variant.launch_registers}
    return Launch(prefill_gemm, (config.blocks // config.cluster,), arguments, options, config.cluster)


def plan(problem: GemmProblem, traits: Traits, config: Config) -> Plan:
    """The copied activations and the split-K workspace share one scratch, since an allocation costs the host 2 µs."""
    weights = operands.weight_source(problem)
    activations, first_pass = operands.activation_source(problem, traits, config.pdl)
    if problem.w.format != "mxfp4":  # whose row factors are packed in the data's order
        weights = replace(weights, scales=weights.scales._replace(order=_gate_order(problem)))
    if weights.zero_points:
        weights = replace(weights, zero_points=weights.zero_points._replace(order=_gate_order(problem)))
    if problem.scheduler.gather:
        order = GatherOrder(Pointer("gather", problem.scheduler.gather.dtype))
        activations = replace(activations, scales=activations.scales._replace(order=order))
    a, b = (activations, weights) if config.tile.swapped else (weights, activations)
    traits = traits.for_tile(config.tile.columns, config.tile.swapped)
    traits = replace(traits, gated_columns=traits.swapped and problem.epilogue.gate is not None)
    copied = ceil_div(sum(first_pass.scratch.values()), _CACHE_LINE) * _CACHE_LINE
    reduced = config.workspace_bytes(problem)
    workspace = Pointer("scratch", torch.uint8, copied) if reduced else UNREAD
    if isinstance(config, Decode):
        gemm = _decode(problem, traits, config, a, b, workspace)
    else:
        gemm = _prefill(problem, traits, config, a, b, workspace)
    size = copied + reduced
    last_pass = operands.last_pass(problem, traits, config.pdl)
    return Plan((*first_pass.launches, gemm, *last_pass), {"scratch": size} if size else {})
