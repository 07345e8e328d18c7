"""The functions that FlyDSL compiles: a kernel, and the host code that launches it."""

from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx

from narrowgemm_formats import Tiling

from .device.reduction import Reduction, reduce
from .device.scale_shuffle import Scales, shuffle
from .device.tracing import Value, struct
from .device.work import Addresses, Shape, Work
from .gfx950 import gemm as gfx950
from .gfx1250 import gemm as gfx1250
from .variants import HELPER_THREADS, EpilogueTraits, Variant

ARCHITECTURES = {"gfx950": gfx950, "gfx1250": gfx1250}


@struct
class Grid:
    x: fx.Int32
    y: fx.Int32
    z: fx.Int32


def _address(pointer: Value) -> Value:
    return fx.Uint64(fx.ptrtoint(pointer))


def gemm(variant: Variant) -> Any:
    architecture, config = ARCHITECTURES[variant.target], variant.config

    @flyc.kernel(name=f"narrowgemm_{variant.a}_{variant.w}_{config.m}x{config.n}x{config.k}")
    def kernel(
        a: fx.Pointer,
        a_scale: fx.Pointer,
        w: fx.Pointer,
        w_scale: fx.Pointer,
        bias: fx.Pointer,
        out: fx.Pointer,
        shape: Shape,
    ) -> None:
        architecture.gemm(Work(variant, Addresses(*map(_address, (a, a_scale, w, w_scale, bias, out))), shape))

    @flyc.jit
    def narrowgemm_gemm(
        a: fx.Pointer,
        a_scale: fx.Pointer,
        w: fx.Pointer,
        w_scale: fx.Pointer,
        bias: fx.Pointer,
        out: fx.Pointer,
        shape: Shape,
        grid: Grid,
        stream: fx.Stream,
    ) -> None:
        kernel(a, a_scale, w, w_scale, bias, out, shape).launch(
            grid=(grid.x, grid.y, grid.z), block=variant.threads, smem=architecture.lds_bytes(variant), stream=stream
        )

    return flyc.compile[architecture.hints(variant)](narrowgemm_gemm)


def reduction(epilogue: EpilogueTraits) -> Any:
    @flyc.kernel(name="narrowgemm_reduction")
    def kernel(partials: fx.Pointer, bias: fx.Pointer, out: fx.Pointer, shape: Reduction) -> None:
        reduce(epilogue, _address(partials), _address(bias), _address(out), shape)

    @flyc.jit
    def narrowgemm_reduction(
        partials: fx.Pointer, bias: fx.Pointer, out: fx.Pointer, shape: Reduction, grid: Grid, stream: fx.Stream
    ) -> None:
        kernel(partials, bias, out, shape).launch(grid=(grid.x, grid.y, grid.z), block=HELPER_THREADS, stream=stream)

    return narrowgemm_reduction


def scale_shuffle(tiling: Tiling) -> Any:
    @flyc.kernel(name="narrowgemm_scale_shuffle")
    def kernel(plain: fx.Pointer, tiled: fx.Pointer, shape: Scales) -> None:
        shuffle(tiling, _address(plain), _address(tiled), shape)

    @flyc.jit
    def narrowgemm_scale_shuffle(
        plain: fx.Pointer, tiled: fx.Pointer, shape: Scales, grid: Grid, stream: fx.Stream
    ) -> None:
        kernel(plain, tiled, shape).launch(grid=(grid.x, grid.y, grid.z), block=HELPER_THREADS, stream=stream)

    return narrowgemm_scale_shuffle
