"""The gfx1250 back end. Importing it does not import Triton."""

from collections.abc import Sequence
from typing import Any

from narrowgemm.backend import Backend, GemmProblem, Plan

from ..gemm_records import A8W8Gemm, AmdGemm, Mxfp4Gemm
from ..quantize_record import MxQuantizer, Strip
from ..tiles import Config, Tile

_DECODE = (Tile(16, 64, 1, 4, 8), Tile(32, 128, 1, 4, 6), Tile(64, 128, 1, 4, 5))
_PREFILL = (Tile(128, 128, 2, 2, 4), Tile(256, 256, 2, 2, 4))


class _Gfx1250Gemm(AmdGemm):
    target = "gfx1250"

    def plan(self, problem: GemmProblem, config: Config) -> Plan:
        from ..gemm_plan import plan_gemm
        from .pipelines import decode_loop, prefill_loop

        return plan_gemm(problem, config, decode_loop if config.tile.decodes else prefill_loop, {})


class A8W8(_Gfx1250Gemm, A8W8Gemm):
    name = "gluon.gfx1250.a8w8"

    def tiles(self, problem: GemmProblem) -> Sequence[Tile]:
        return _DECODE + _PREFILL


class Mxfp4(_Gfx1250Gemm, Mxfp4Gemm):
    name = "gluon.gfx1250.mxfp4"
    activation_layouts = ("aiter_gfx1250_scales", "plain")
    weight_layouts = ("aiter_gfx1250", "aiter_gfx1250_scales", "aiter_16x16", "plain")

    def tiles(self, problem: GemmProblem) -> Sequence[Tile]:
        return _DECODE[1:] + _PREFILL  # a tile of scales covers 32 rows


class Quantizer(MxQuantizer):
    name = "gluon.gfx1250.quantize_mx"
    target = "gfx1250"
    layouts = ("plain", "aiter_gfx1250_scales")
    strips = (Strip(32, 32, 4), Strip(16, 16, 4))

    def function(self) -> Any:
        from .quantize import quantize_mx

        return quantize_mx


BACKEND = Backend((Quantizer(), A8W8(), Mxfp4()))
