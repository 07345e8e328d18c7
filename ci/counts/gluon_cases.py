"""The Gluon GEMMs for AMD, and the pairs of formats and layouts on which each is proved and counted."""

from typing import NamedTuple

from harness import gemm_problem
from narrowgemm import Format
from narrowgemm.backend import kernels


def record(name):
    return next(kernel for kernel in kernels() if kernel.name == name)


class Case(NamedTuple):
    target: str
    mode: str
    a: str
    w: str
    a_layout: str = "plain"
    w_layout: str = "plain"

    def __str__(self):
        return "-".join(self)

    @property
    def name(self):
        return f"gluon.{self.target}.{self.mode}"

    @property
    def kernel(self):
        return record(self.name)

    @property
    def step(self):
        """Elements of K in one trip through a main loop."""
        return 256 if self.mode == "mxfp4" else 128

    @property
    def k_multiple(self):
        return 16 * max(Format.of(name).per_byte for name in (self.a, self.w))

    @property
    def tiles(self):
        return self.kernel.tiles(self.problem(1, 1, self.step))

    def problem(self, m, n, k, **options):
        return gemm_problem(
            self.target, self.a, self.w, m, n, k, a_layout=self.a_layout, w_layout=self.w_layout, **options
        )


def _both_architectures(target):
    return [
        Case(target, "a8w8", "fp8_row", "fp8_row", w_layout="aiter_16x16"),
        Case(target, "a8w8", "fp8_row", "bf8_tensor"),
        Case(target, "a8w8", "int8_row", "int8_row", w_layout="aiter_16x16"),
        Case(target, "a8w8", "int8_tensor", "int8_row"),
        Case(target, "a8w8", "bf8_tensor", "bf8_row", w_layout="aiter_16x16"),
        Case(target, "mxfp4", "mxfp4", "mxfp4", f"aiter_{target}_scales", f"aiter_{target}"),
        Case(target, "mxfp4", "mxfp4", "mxfp4"),
    ]


_I4_FP8, _I4_BF8, _SHUFFLED_SCALES = "int4:e4m3fn:1x128", "int4:e5m2:1x128", "gfx950_group_scales"
# By the names of Composable Kernel's modes and precisions.
GROUPED = {
    "abquant fp8, blocks": ("fp8_group128", "fp8_block128", "plain", "gfx950_group"),
    "abquant bf8": ("bf8_group128", "bf8_group128"),
    "aquant fp8": ("fp8_group128", "fp8_tensor", _SHUFFLED_SCALES, "aiter_16x16"),
    "aquant bf8": ("bf8_group128", "bf8_tensor"),
    "aquant i4fp8": (_I4_FP8, "fp8_tensor", _SHUFFLED_SCALES),
    "aquant i4bf8": (_I4_BF8, "bf8_tensor"),
    "aquant i4f32fp8": ("int4_group128", "fp8_row"),
    "aquant i4f32bf8": ("int4_group128", "bf8_tensor", _SHUFFLED_SCALES),
    "bquant fp8": ("fp8_tensor", "fp8_group128", "plain", "gfx950_group"),
    "bquant bf8": ("bf8_row", "bf8_group128"),
    "bquant fp8i4": ("fp8_row", _I4_FP8, "plain", "gfx950_group"),
    "bquant bf8i4": ("bf8_tensor", _I4_BF8),
}
CASES = [
    *_both_architectures("gfx950"),
    *(Case("gfx950", "group", *operands) for operands in GROUPED.values()),
    *_both_architectures("gfx1250"),
]
