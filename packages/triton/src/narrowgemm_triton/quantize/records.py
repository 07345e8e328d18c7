"""The records of the portable quantizers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from narrowgemm.backend import Plan, QuantizeKernel, QuantizeProblem
from narrowgemm_formats import ceil_div

from ..toolchain import portable_rejects

_LONGEST_RUN = 1024
_LONGEST_ROW = 32768  # 64 elements in each of 512 threads' registers
_WARP_LOAD = 256  # elements: 16 bytes of bf16 for each of 32 lanes


@dataclass(frozen=True)
class Tile:
    """`rows` by `runs` runs of `run` elements, none of which straddles two scales."""

    rows: int
    runs: int
    run: int
    warps: int

    def count(self, problem: QuantizeProblem) -> int:
        batch, rows, k = problem.x.shape
        return batch * ceil_div(rows, self.rows) * ceil_div(k, self.runs * self.run)


def _power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _tiles(problem: QuantizeProblem) -> list[Tile]:
    """The widest tile that wastes under an eighth of a row; short ones first while the card has room."""
    k = problem.x.shape[2]
    width = next((size for size in (1024, 512) if -k % size <= k // 8), 256)
    run = math.gcd(problem.format.block[1] or width, _LONGEST_RUN)
    width = max(width, run)
    tall, short = (Tile(elements // width, width // run, run, 4) for elements in (4096, 1024))
    return [tall, short] if tall.count(problem) >= 2 * problem.target.compute_units else [short, tall]


def _encoding_launch(function: Any, problem: QuantizeProblem, tile: Tile, flag: bool, overlap: bool = False) -> Any:
    from ..device.format_constants import Coding, bits_of
    from ..launcher import Launch, Pointer

    data, scale = problem.out.data, problem.out.scale
    assert scale is not None
    arguments = (
        *(Pointer("x", problem.x.dtype), problem.x.strides),
        *(Pointer("data", torch.uint8), data.strides, Pointer("scale", bits_of(scale)), scale.strides),
        *(*problem.x.shape[1:], data.shape[2]),
        *(Coding.of(problem.format, problem.rounding), tile.rows, tile.runs, tile.run, flag),
    )
    options = {"num_warps": tile.warps} | ({"launch_pdl": True} if overlap else {})
    return Launch(function, (tile.count(problem),), arguments, options)


def _one_pass(function: Any, problem: QuantizeProblem, tile: Tile) -> Plan:
    overlap = problem.target.name == "sm90"
    return Plan((_encoding_launch(function, problem, tile, overlap, overlap),))


class GroupQuantizer(QuantizeKernel[Tile]):
    name = "triton.quantize_groups"
    backend = "triton"
    rank = 1

    def rejects(self, problem: QuantizeProblem) -> str | None:
        rows, columns = problem.format.block
        if rows != 1 or columns is None or _LONGEST_RUN % columns:
            return f"it finds scales for groups within a row, of a power of two up to {_LONGEST_RUN} elements"
        return portable_rejects(problem.target.name)

    def configs(self, problem: QuantizeProblem) -> Sequence[Tile]:
        return _tiles(problem)

    def plan(self, problem: QuantizeProblem, config: Tile) -> Plan:
        from .kernels import quantize_groups

        return _one_pass(quantize_groups, problem, config)


class RowQuantizer(QuantizeKernel[Tile]):
    name = "triton.quantize_rows"
    backend = "triton"
    rank = 1

    def rejects(self, problem: QuantizeProblem) -> str | None:
        if problem.format.block != (1, None) or problem.x.shape[2] > _LONGEST_ROW:
            return f"it finds one scale for each row of up to {_LONGEST_ROW} elements"
        return portable_rejects(problem.target.name)

    def configs(self, problem: QuantizeProblem) -> Sequence[Tile]:
        batch, rows, k = problem.x.shape

        def tile(runs: int) -> Tile:
            warps = min(_power_of_two_above(ceil_div(k, runs * _WARP_LOAD)), 16)
            return Tile(1, ceil_div(k, warps * _WARP_LOAD), warps * _WARP_LOAD, warps)

        deep, wide = tile(8), tile(2)
        return list(dict.fromkeys([deep, wide] if batch * rows >= 2 * problem.target.compute_units else [wide, deep]))

    def plan(self, problem: QuantizeProblem, config: Tile) -> Plan:
        from .kernels import quantize_rows

        return _one_pass(quantize_rows, problem, config)


class GeneralQuantizer(QuantizeKernel[Tile]):
    """Any block. Dynamic scales take two more launches: maxima of runs, then of blocks."""

    name = "triton.quantize"
    backend = "triton"
    rank = 0
    features = frozenset({"static"})

    def rejects(self, problem: QuantizeProblem) -> str | None:
        return portable_rejects(problem.target.name)

    def configs(self, problem: QuantizeProblem) -> Sequence[Tile]:
        return _tiles(problem)

    def plan(self, problem: QuantizeProblem, config: Tile) -> Plan:
        from ..device.format_constants import Coding, bits_of
        from ..launcher import Launch, Pointer
        from .kernels import choose_block_scales, encode_by_scales, find_run_maxima

        encoding = _encoding_launch(encode_by_scales, problem, config, problem.static)
        if problem.static:
            return Plan((encoding,))
        (batch, rows, k), scale = problem.x.shape, problem.out.scale
        assert scale is not None
        runs, maxima = ceil_div(k, config.run), Pointer("maxima", torch.float32)
        x = (Pointer("x", problem.x.dtype), problem.x.strides)
        finding = Launch(
            find_run_maxima, (config.count(problem),), (*x, maxima, rows, k, config.rows, config.runs, config.run)
        )
        block_rows, block_columns = problem.format.block
        height = batch * rows if block_rows is None else rows
        block = (block_rows or height, block_columns // config.run if block_columns else runs)
        coding, width = Coding.of(problem.format, problem.rounding), 4096 if block_rows is None else 128
        choosing = Launch(
            choose_block_scales,
            (math.prod(scale.shape),),
            (maxima, Pointer("scale", bits_of(scale)), height, runs, *block, coding, width),
        )
        return Plan((finding, choosing, encoding), {"maxima": 4 * batch * rows * runs})
