"""The gfx950 back end. Importing it does not import Triton."""

from collections.abc import Sequence
from typing import Any

from narrowgemm.backend import Backend, GemmProblem, Plan
from narrowgemm_formats import Format

from ..gemm_records import FP8, A8W8Gemm, AmdGemm, Mxfp4Gemm
from ..quantize_record import MxQuantizer, Strip
from ..tiles import Config, Tile
from .group_layouts import GROUP, GROUP_LAYOUTS

_DECODE = (Tile(16, 64, 1, 4, 6), Tile(32, 64, 1, 4, 6), Tile(64, 128, 1, 4, 3))
_PREFILL = (Tile(128, 128, 2, 4, 2), Tile(256, 256, 2, 4, 2))


class _Gfx950Gemm(AmdGemm):
    target = "gfx950"

    def plan(self, problem: GemmProblem, config: Config) -> Plan:
        from ..gemm_plan import plan_gemm
        from .pipelines import decode_loop, prefill_loop

        # The epilogue and the group scales work on the sums, which vector instructions cannot reach in AGPRs.
        options = {"llvm_fn_attrs": "amdgpu-agpr-alloc=0"}
        return plan_gemm(problem, config, decode_loop if config.tile.decodes else prefill_loop, options)


class A8W8(_Gfx950Gemm, A8W8Gemm):
    name = "gluon.gfx950.a8w8"

    def tiles(self, problem: GemmProblem) -> Sequence[Tile]:
        return _DECODE + _PREFILL


class Mxfp4(_Gfx950Gemm, Mxfp4Gemm):
    name = "gluon.gfx950.mxfp4"
    activation_layouts = ("aiter_gfx950_scales", "plain")
    weight_layouts = ("aiter_gfx950", "aiter_gfx950_scales", "aiter_16x16", "plain")

    def tiles(self, problem: GemmProblem) -> Sequence[Tile]:
        return _DECODE[1:] + _PREFILL  # a tile of scales covers 32 rows


class Grouped(_Gfx950Gemm):
    name = "gluon.gfx950.group"
    activation_layouts = ("gfx950_group_scales", "plain")
    weight_layouts = ("gfx950_group", "gfx950_group_scales", "aiter_16x16", "plain")

    def rejects_formats(self, a: Format, w: Format) -> str | None:
        if any(format.element not in (*FP8, "int4") for format in (a, w)):
            return "it multiplies fp8, bf8 and int4"
        blocks = {a.block, w.block} - {(1, None), (None, None)}
        if not blocks or not blocks <= {(1, GROUP), (GROUP, GROUP)}:
            return f"it needs blocks of 1 or {GROUP} rows by {GROUP} on one side, and those or whole rows on the other"
        return None

    def tiles(self, problem: GemmProblem) -> Sequence[Tile]:
        # Each wave decodes all the int4 that it multiplies, so the waves divide that operand most finely.
        # At 256 by 256, each step's own sums and the scales no longer fit in registers.
        waves_m = 4 if problem.a.element == "int4" else 2
        return (*_DECODE, *(Tile(m, 128, waves_m, 8 // waves_m, 2) for m in (128, 256)))


class Quantizer(MxQuantizer):
    name = "gluon.gfx950.quantize_mx"
    target = "gfx950"
    layouts = ("plain", "aiter_gfx950_scales")
    strips = (Strip(32, 8, 4), Strip(8, 8, 1))

    def function(self) -> Any:
        from .quantize import quantize_mx

        return quantize_mx


BACKEND = Backend((Quantizer(), A8W8(), Mxfp4(), Grouped()), GROUP_LAYOUTS)
