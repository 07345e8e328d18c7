"""The gfx1250 back end. Importing it does not import Triton."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from narrowgemm.backend import Backend, GemmProblem, Plan
from narrowgemm_triton.toolchain import triton_rejects

from ..gemm_records import A8_MX, A8W8, A16W4, GROUP, MXFP4, AmdGemm
from ..limits import CHUNK, LDS_BYTES, WORD
from ..quantize_record import MxQuantizer, Strip
from ..tiles import Config, Fitted, TileLimits, fit
from ..traits import MATRIX_K, OperandTraits, Traits

_LDS = LDS_BYTES["gfx1250"]
_DECODE_STAGES, _PREFILL_STAGES = range(3, 6), range(4, 5)
_LIMITS = (
    # Two of these share a CU, so that one's start and end hide behind the other's main loop.
    *(
        TileLimits(m, n, 512, _DECODE_STAGES, _LDS // 2, True)
        for m, n in ((16, 32), (16, 64), (32, 64), (32, 128), (64, 64), (64, 128))
    ),
    *(TileLimits(m, n, 256, _PREFILL_STAGES, _LDS, False) for m, n in ((128, 128), (128, 256), (256, 256))),
)


def _stage_bytes(traits: Traits, limits: TileLimits, k: int) -> int:
    def row_bytes(side: OperandTraits) -> int:
        scales = side.stage_words(k) * WORD if side.streams_scales else 0
        return k * side.bits // 8 + (0 if side.shuffled else CHUNK) + scales

    return limits.m * row_bytes(traits.a) + limits.n * row_bytes(traits.w)


def _waves(traits: Traits, limits: TileLimits) -> tuple[int, int] | None:
    """Along M and N, or None if this pair of formats has no such tile."""
    w, width = traits.w, limits.n // traits.halves
    if limits.m % traits.a.row_tile or width % w.row_tile:
        return None
    if traits.halves == 2 and w.shared_rows < min(width, w.block_rows):
        return None
    if limits.decodes:
        across = min(width // 16, 4)
        return 4 // across, across
    # Partial accumulators and upcasts take registers, and so does Triton 3.8's order of instructions.
    if limits.m > 128 and (traits.partial_k or traits.a.bits == 16 or triton_rejects("3.9.0")):
        return None
    return (1, 4) if traits.a.bits == 16 else (2, 2)  # each wave upcasts the weights that it multiplies


@cache
def _fitted_tiles(traits: Traits, batch_invariant: bool) -> tuple[Fitted, ...]:
    """A ragged K tile is added first, so tiles give the same bits only if they have the same K tile."""
    tiles = []
    for limits in _LIMITS:
        waves, stage_bytes = _waves(traits, limits), partial(_stage_bytes, traits, limits)
        if batch_invariant:
            longest = MATRIX_K * (2 if traits.a.bits == 4 else 1)
        elif limits.decodes:
            longest = limits.longest_k
        else:  # a row of activations in registers is at most 256 bytes, and 128 beside the largest accumulators
            longest = min(limits.longest_k, (128 if limits.n == 256 else 256) * 8 // min(traits.a.bits, 8))
            if traits.a.bits == 16 or traits.partial_k:  # a longer one would spill
                longest = MATRIX_K
        if waves and (tile := fit(limits._replace(longest_k=longest), waves, stage_bytes)):
            tiles.append(Fitted(tile, _LDS // (tile.stages * stage_bytes(tile.k))))
    return tuple(tiles)


class Gemm(AmdGemm):
    target = "gfx1250"

    def fitted_tiles(self, problem: GemmProblem, traits: Traits) -> Sequence[Fitted]:
        return _fitted_tiles(traits, problem.batch_invariant)

    def rejects_on_target(self, problem: GemmProblem, traits: Traits) -> str | None:
        if problem.target.strict and traits.a.bits < 16:
            return "Triton has no 8-bit or 4-bit matrix instruction for gfx1250-strict"
        if traits.a.block_rows > 1:
            return "it needs activations whose rows have scales of their own"
        return None

    def plan(self, problem: GemmProblem, config: Config) -> Plan:
        from ..gemm_plan import plan_gemm
        from .mainloops import decode_loop, prefill_loop

        return plan_gemm(problem, config, decode_loop if config.tile.decodes else prefill_loop, {})


class Quantizer(MxQuantizer):
    name = "gluon.gfx1250.quantize_mx"
    target = "gfx1250"
    oldest_triton = "3.9.0"  # before it, Gluon cannot reach this target's fp4 conversion
    layouts = ("plain", "aiter_gfx1250_scales")
    strips = (Strip(32, 32, 4), Strip(16, 16, 4))

    def function(self) -> Any:
        from .quantize import quantize_mx

        return quantize_mx


_MX_WEIGHTS = ("aiter_gfx1250", "aiter_gfx1250_scales", "aiter_16x16")
BACKEND = Backend(
    (
        Quantizer(),
        Gemm(A8W8, (), ("aiter_16x16",)),
        Gemm(MXFP4, ("aiter_gfx1250_scales",), _MX_WEIGHTS),
        Gemm(A8_MX, ("aiter_gfx1250_scales",), _MX_WEIGHTS),
        Gemm(GROUP, (), ("aiter_16x16",)),
        Gemm(A16W4, (), _MX_WEIGHTS),
    )
)
