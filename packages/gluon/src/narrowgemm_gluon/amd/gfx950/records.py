"""The gfx950 back end. Importing it does not import Triton."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from narrowgemm.backend import Backend, GemmProblem, Plan
from narrowgemm.backend.amd_time import Work
from narrowgemm_formats import ceil_div

from ..gemm_records import A8_MX, A8W8, A16W4, GROUP, MXFP4, AmdGemm
from ..limits import CHUNK, LDS_BYTES, WORD
from ..quantize_record import MxQuantizer, Strip
from ..tiles import Config, Fitted, TileLimits, fit
from ..traits import MATRIX_K, OperandTraits, Traits, traits_of
from .group_layouts import GROUP_LAYOUTS

_LDS = LDS_BYTES["gfx950"]
_UPCAST_RATE = 77e3  # weights per microsecond and CU: two vector instructions each, on 64 lanes a clock at 2.4 GHz
_DECODE_STAGES, _PREFILL_STAGES = range(3, 5), range(2, 3)
_LIMITS = (
    *(TileLimits(m, n, 512, _DECODE_STAGES, _LDS, True) for m, n in ((16, 32), (16, 64), (32, 64))),
    # Two of these share a CU, so that one's start and end hide behind the other's main loop.
    *(TileLimits(m, n, 512, _DECODE_STAGES, _LDS // 2, True) for m, n in ((16, 64), (32, 64), (16, 128), (32, 128))),
    TileLimits(64, 64, 256, _DECODE_STAGES, _LDS, True),
    *(
        TileLimits(m, n, 256, _PREFILL_STAGES, _LDS, False)
        for m, n in ((64, 128), (128, 128), (128, 192), (128, 256), (256, 128), (256, 256))
    ),
)


def _stage_bytes(traits: Traits, limits: TileLimits, threads: int, k: int) -> int:
    """Every thread loads into every buffer, so none is smaller than that."""

    def pipelines(side: OperandTraits, extent: int, rows: int) -> int:
        scales = max(rows * side.stage_words(k), threads) * WORD if side.streams_scales else 0
        return extent // rows * (max(rows * k * side.bits // 8, threads * CHUNK) + scales)

    rows = limits.m if limits.decodes else limits.m // 2
    return pipelines(traits.a, limits.m, rows) + pipelines(traits.w, limits.n, traits.block_width(limits.n))


def _waves(traits: Traits, limits: TileLimits) -> tuple[int, int] | None:
    """Along M and N, or None if this pair of formats has no such tile."""
    width, area = traits.block_width(limits.n), limits.m * limits.n
    rows = limits.m if limits.decodes else limits.m // 2
    if rows % traits.a.row_tile or width % traits.w.row_tile:
        return None
    if limits.decodes:
        across = min(width // 16, 4)
        return 4 // across, across
    if traits.a.bits == 16:  # each wave upcasts the weights that it multiplies, so no two share any
        down, fits = 1, limits.m <= 128 and area <= (64 if traits.partial_k == 32 else 128) * 256
    elif traits.partial_k:  # the partial accumulators take registers; each row of a wave's tile costs a multiplication
        down, fits = 4 if rows >= 64 and (traits.a.scales_partials or not traits.w.upcast) else 2, limits.n <= 128
    else:
        down, fits = 2, True
    return (down, 8 // down) if fits and width >= 16 * 8 // down else None


@cache
def _fitted_tiles(traits: Traits) -> tuple[Fitted, ...]:
    tiles = {}
    for limits in _LIMITS:
        waves = _waves(traits, limits)
        if waves is None:
            continue
        stage_bytes = partial(_stage_bytes, traits, limits, 64 * waves[0] * waves[1])
        crowded = traits.a.bits == 16 or (traits.partial_k and limits.m * limits.n > 128 * 128)
        shortened = limits._replace(longest_k=MATRIX_K) if crowded and not limits.decodes else limits
        if tile := fit(shortened, waves, stage_bytes):
            tiles[tile] = Fitted(tile, _LDS // (tile.stages * stage_bytes(tile.k)))
    return tuple(tiles.values())


class Gemm(AmdGemm):
    target = "gfx950"

    def fitted_tiles(self, problem: GemmProblem, traits: Traits) -> Sequence[Fitted]:
        return _fitted_tiles(traits)

    def modelled_times(self, problem: GemmProblem) -> dict[Config, float]:
        """With what the fitted model leaves out: each row of tiles upcasts the weights, and decodes their scales."""
        times, traits, work = super().modelled_times(problem), traits_of(problem), Work.of(problem)
        if traits.a.bits == 16 and traits.partial_k:
            for config in times:
                rounds = ceil_div(work.tiles(config.tile.m, config.tile.n) * config.splits, work.compute_units)
                times[config] += rounds * config.tile.n * work.k / config.splits / _UPCAST_RATE
        return times

    def plan(self, problem: GemmProblem, config: Config) -> Plan:
        from ..gemm_plan import plan_gemm
        from .mainloops import decode_loop, prefill_loop

        # The epilogue and the group scales work on the accumulators, which vector instructions cannot reach in AGPRs.
        options = {"llvm_fn_attrs": "amdgpu-agpr-alloc=0"}
        return plan_gemm(problem, config, decode_loop if config.tile.decodes else prefill_loop, options)


class Quantizer(MxQuantizer):
    name = "gluon.gfx950.quantize_mx"
    target = "gfx950"
    layouts = ("plain", "aiter_gfx950_scales")
    strips = (Strip(32, 8, 4), Strip(8, 8, 1))

    def function(self) -> Any:
        from .quantize import quantize_mx

        return quantize_mx


_MX_WEIGHTS = ("aiter_gfx950", "aiter_gfx950_scales", "aiter_16x16")
_GROUP_WEIGHTS = ("gfx950_group", "gfx950_group_scales", "aiter_16x16")
BACKEND = Backend(
    (
        Quantizer(),
        Gemm(A8W8, (), ("aiter_16x16",)),
        Gemm(MXFP4, ("aiter_gfx950_scales",), _MX_WEIGHTS),
        Gemm(A8_MX, ("aiter_gfx950_scales",), _MX_WEIGHTS),
        Gemm(GROUP, ("gfx950_group_scales",), _GROUP_WEIGHTS),
        Gemm(A16W4, (), (*_MX_WEIGHTS[:2], *_GROUP_WEIGHTS)),
    ),
    GROUP_LAYOUTS,
)
