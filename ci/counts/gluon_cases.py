"""The Gluon GEMMs for AMD, and the pairs of formats and layouts on which each is proved and counted."""

from typing import NamedTuple

import torch

from harness import gemm_problem, guarded_operand, random_operand
from narrowgemm import Format
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import kernels


def record(name):
    return next(kernel for kernel in kernels() if kernel.name == name)


class Case(NamedTuple):
    """`a` is a format or a float dtype."""

    target: str
    mode: str
    a: str | torch.dtype
    w: str
    a_layout: str = "plain"
    w_layout: str = "plain"

    def __str__(self):
        return "-".join(map(str, self)).replace("torch.", "")

    @property
    def name(self):
        return f"gluon.{self.target}.{self.mode}"

    @property
    def pair(self):
        return f"{self.a} x {self.w}".replace("torch.", "")

    @property
    def kernel(self):
        return record(self.name)

    @property
    def k_multiple(self):
        return 16 * max(Format.of(name).per_byte for name in (self.a, self.w) if isinstance(name, str))

    def tiles(self, n=4096, **options):
        """Smallest first."""
        return self.kernel.tiles(self.problem(64, n, 4096, **options))

    def problem(self, m, n, k, **options):
        return gemm_problem(
            self.target, self.a, self.w, m, n, k, a_layout=self.a_layout, w_layout=self.w_layout, **options
        )

    def operands(self, m, n, k, device="cpu", a_batch=(), w_batch=()):
        """With poison all round them."""
        a, w = random_operand(self.a, (*a_batch, m, k), device), random_operand(self.w, (*w_batch, n, k), device)
        a = in_layout(a, self.a_layout) if isinstance(self.a, str) else a
        return guarded_operand(a), guarded_operand(in_layout(w, self.w_layout))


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
_GROUPED_ON_GFX1250 = [
    ("fp8_group128", "fp8_block128", "plain", "aiter_16x16"),
    ("bf8_group128", "bf8_group128"),
    ("fp8_row", _I4_FP8, "plain", "aiter_16x16"),
]


def _cases(target):
    mx, mx_scales = f"aiter_{target}", f"aiter_{target}_scales"
    groups = "gfx950_group" if target == "gfx950" else "aiter_16x16"
    return [
        Case(target, "a8w8", "fp8_row", "fp8_row", w_layout="aiter_16x16"),
        Case(target, "a8w8", "fp8_row", "bf8_tensor"),
        Case(target, "a8w8", "int8_row", "int8_row", w_layout="aiter_16x16"),
        Case(target, "a8w8", "int8_tensor", "int8_row"),
        Case(target, "a8w8", "bf8_tensor", "bf8_row", w_layout="aiter_16x16"),
        Case(target, "mxfp4", "mxfp4", "mxfp4", mx_scales, mx),
        Case(target, "mxfp4", "mxfp4", "mxfp4"),
        Case(target, "a8_mx", "mxfp8", "mxfp4", w_layout=mx),
        Case(target, "a8_mx", "fp8_tensor", "mxfp4", w_layout=mx),
        Case(target, "a8_mx", "mxfp8", "mxfp8", mx_scales, mx),
        *(Case(target, "group", *pair) for pair in (GROUPED.values() if target == "gfx950" else _GROUPED_ON_GFX1250)),
        Case(target, "a16w4", torch.bfloat16, "mxfp4", w_layout=mx),
        Case(target, "a16w4", torch.float16, "mxfp4", w_layout=mx),
        Case(target, "a16w4", torch.bfloat16, "int4_group128", w_layout=groups),
        Case(target, "a16w4", torch.float16, "int4:float16:1x64"),
        Case(target, "a16w4", torch.bfloat16, "int4:bfloat16:1x32", w_layout=groups),
    ]


CASES = [*_cases("gfx950"), *_cases("gfx1250")]


def first_case(target, mode):
    return next(case for case in CASES if (case.target, case.mode) == (target, mode))


# As `moe` gives them: A8W4, A4W4, block fp8 and A16W4.
EXPERTS = [
    first_case(target, mode)._replace(a_layout="plain")
    for target in ("gfx950", "gfx1250")
    for mode in ("a8_mx", "mxfp4", "group", "a16w4")
]
