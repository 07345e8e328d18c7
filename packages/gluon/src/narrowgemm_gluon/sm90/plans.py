"""From a problem and a config to the launches of the fp8 x MXFP4 pipelines."""

from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from narrowgemm.backend import GemmProblem, Plan
from narrowgemm_formats import ceil_div
from narrowgemm_triton.launcher import Descriptor, Launch, Pointer

from .align import align_rows
from .configs import Config, Decode, Prefill
from .decode import fp8_mxfp4_decode
from .epilogue import STAGED_TOKENS
from .mxfp4_layout import STEP, STEP_WORDS, STRIP
from .prefill import fp8_mxfp4_prefill

_TMA_ALIGNMENT = 16
_TMA_BOX = 256  # the most elements along one side of a transfer
_ALIGN_RUN = 1024


def _descriptor(
    pointer: Pointer, shape: tuple[int, ...], strides: tuple[int, ...], block: tuple[int, ...], swizzle: int = 0
) -> Descriptor:
    layout = gl.NVMMASharedLayout(swizzle, 8 * pointer.dtype.itemsize, len(block))
    return Descriptor(TensorDescriptor, pointer, shape, strides, block, layout)


def _aligned_pitch(problem: GemmProblem) -> int | None:
    """The row pitch of the activations' aligned copy, or None if TMA can read them where they are."""
    data = problem.a.data
    in_place = data.rows_aligned and data.strides[1] >= problem.k
    return None if in_place else ceil_div(problem.k, _TMA_ALIGNMENT) * _TMA_ALIGNMENT


def _tokens(problem: GemmProblem, tokens: int, steps: int) -> Descriptor:
    pitch = _aligned_pitch(problem)
    pointer = Pointer("aligned" if pitch else "a", torch.float8_e4m3fn)
    strides = (pitch or problem.a.data.strides[1], 1)
    return _descriptor(pointer, (problem.m, problem.k), strides, (tokens, steps * STEP), swizzle=128)


def _direct_out(problem: GemmProblem) -> tuple[Any, ...]:
    return Pointer("out", problem.out.dtype), *problem.out.strides[1:]


def _staged_out(problem: GemmProblem) -> tuple[Any, ...]:
    out = problem.out
    if out.dtype.itemsize != 2 or not out.rows_aligned or 2 * problem.n % _TMA_ALIGNMENT or out.strides[1] < problem.n:
        return _direct_out(problem)
    block = (STAGED_TOKENS.value, STRIP)
    return _descriptor(Pointer("out", out.dtype), out.shape[1:], out.strides[1:], block, swizzle=128), None, None


def _common_arguments(
    problem: GemmProblem, x: Descriptor, strips: int, out: tuple[Any, ...], split: bool
) -> tuple[Any, ...]:
    assert problem.a.scale is not None
    all_strips, all_steps, steps = ceil_div(problem.n, STRIP), ceil_div(problem.k, STEP), x.block[1] // STEP
    words, boxes = Pointer("w", torch.int32), STEP_WORDS // _TMA_BOX
    bias = (Pointer("bias", problem.bias.dtype), problem.bias.strides[1]) if problem.bias else (None, 0)
    return (
        x,
        _descriptor(
            words,
            (all_strips, all_steps * boxes, _TMA_BOX),
            (all_steps * STEP_WORDS, _TMA_BOX, 1),
            (strips, steps * boxes, _TMA_BOX),
        ),
        _descriptor(
            Pointer("w_scale", torch.int32),
            (all_strips, all_steps, STRIP),
            ((all_steps + 1) * STRIP, STRIP, 1),
            (strips, steps, STRIP),
        ),
        *(words, Pointer("w_scale", torch.float32), Pointer("a_scale", torch.float32), problem.a.scale.strides[1]),
        *(*bias, problem.activation, *out),
        # An unsplit launch never touches these, so any aligned address spares it two allocations.
        *(Pointer("parts" if split else "w", torch.float32), Pointer("counters" if split else "w", torch.int64)),
        *(problem.m, problem.n, all_steps),
    )


def _decode(problem: GemmProblem, config: Decode) -> tuple[Launch, dict[str, int]]:
    tiles, split = config.tiles(problem), config.splits > 1
    x = _tokens(problem, config.tokens, config.steps)
    arguments = _common_arguments(problem, x, config.strips, _direct_out(problem), split)
    launch = Launch(
        fp8_mxfp4_decode,
        (tiles, config.splits),
        (*arguments, config.ahead, int(config.early), config.stages),
        {"num_warps": config.warps, "launch_pdl": config.overlap},
    )
    part_bytes = 4 * config.strips * STRIP * config.tokens
    return launch, {"parts": tiles * config.splits * part_bytes, "counters": 8 * tiles} if split else {}


def _prefill(problem: GemmProblem, config: Prefill) -> tuple[Launch, dict[str, int]]:
    tile = config.tile
    head = 1 << (tile.tokens.bit_length() - 1)
    tail = _tokens(problem, tile.tokens - head, 1) if tile.tokens > head else None
    arguments = _common_arguments(problem, _tokens(problem, head, 1), 2, _staged_out(problem), config.split > 0)
    launch = Launch(
        fp8_mxfp4_prefill,
        (config.blocks,),
        (*arguments, config.split, tail, tile),
        {"num_warps": 4, "launch_pdl": config.overlap},
    )
    part_bytes = 4 * 2 * STRIP * tile.tokens
    return launch, {"parts": 2 * config.blocks * part_bytes, "counters": 16 * config.blocks} if config.split else {}


def plan(problem: GemmProblem, config: Config) -> Plan:
    launch, scratch = _decode(problem, config) if isinstance(config, Decode) else _prefill(problem, config)
    pitch = _aligned_pitch(problem)
    if pitch is None:
        return Plan((launch,), scratch)
    source, aligned = Pointer("a", torch.uint8), Pointer("aligned", torch.uint8)
    arguments = (source, problem.a.data.strides[1:], aligned, problem.k, pitch, _ALIGN_RUN)
    aligning = Launch(align_rows, (problem.m * ceil_div(pitch, _ALIGN_RUN),), arguments)
    return Plan((aligning, launch), scratch | {"aligned": problem.m * pitch})
