"""Asking each registered kernel's record how it can be called on an architecture."""

import re
from functools import cache
from itertools import product
from typing import NamedTuple

import torch

import narrowgemm as ng
from narrowgemm._dispatch.registry import find_layout
from narrowgemm.backend import kernels
from narrowgemm_formats import FORMATS, Format

from .problems import SCHEDULES, gemm_problem

FLOATS = ("bfloat16", "float16", "float32")
GATE = ng.Gate("silu")
EXPERTS = 4

# Besides the named formats: narrow scales, short groups, zero points, and a block that no tuned kernel takes.
KNOWN_FORMATS = (
    *FORMATS,
    *("int4:e4m3fn:1x128", "e5m2:e8m0:1x32", "e4m3fn:bfloat16:1x128", "int8:float16:2x48"),
    *("int4:float32:1x32", "int4:float32:1x64", "int4:float32:1x128:zero_point", "int4:float32:1x32:zero_point"),
    "int8:float32:1xall:zero_point",
)
COMMON_PAIRS = (
    ("fp8_row", "fp8_row"),
    ("fp8_group128", "fp8_block128"),
    ("int8_row", "int8_row"),
    ("bfloat16", "mxfp4"),
    ("mxfp8", "mxfp4"),
    ("fp8_row", "mxfp4"),
    ("bfloat16", "int4_group128"),
    ("fp8_row", "int4_group128"),
    ("mxfp4", "mxfp4"),
)
_ACTIVATIONS = (*(name for name in KNOWN_FORMATS if not Format.of(name).zero_point), *FLOATS)
_PAIRS = tuple(dict.fromkeys([*COMMON_PAIRS, *product(_ACTIVATIONS, KNOWN_FORMATS)]))


class NoCompilerError(Exception):
    """A kernel declines only for want of its compiler, so nothing can be said of it."""


def kind_of(name):
    """A float type's dtype, or a format's name."""
    return getattr(torch, name) if name in FLOATS else name


def gpu_kernels(kind=object):
    return [kernel for kernel in kernels() if isinstance(kernel, kind) and kernel.backend != "reference"]


def accepts(kernel, problem):
    reason = kernel.declines(problem)
    if reason and re.search("is installed|could not be imported", reason):
        raise NoCompilerError(f"{kernel.name} declines for its compiler: {reason}")
    return reason is None


def holds(layout, kind, shape=(512, 512)):
    return layout == "plain" if kind in FLOATS else not find_layout(layout).rejects(Format.of(kind), shape)


class Usage(NamedTuple):
    """One way to call a GEMM kernel."""

    a: str
    w: str
    schedule: str = "dense"
    gated: bool = False
    a_layout: str = "plain"
    w_layout: str = "plain"

    def problem(self, arch, m=256, n=512, k=4096, **options):
        named = {name: getattr(self, name) for name in ("schedule", "a_layout", "w_layout")}
        usual = {"experts": 1 if self.schedule == "dense" else EXPERTS, "gate": GATE if self.gated else None}
        return gemm_problem(arch, kind_of(self.a), self.w, m, n, k, **named, **usual | options)

    def __str__(self):
        parts = (self.a, self.w, self.schedule, "gated" * self.gated, self.a_layout, self.w_layout)
        return "-".join(part for part in parts if part not in ("", "dense", "plain"))


_problem = cache(Usage.problem)


def gemm_usages(kernel, arch, schedules=SCHEDULES, gates=(False, True)):
    """Yields those that it accepts: common formats and its best layouts first. None if it is another target's."""
    for schedule, gated in product(schedules, gates):
        if not _problem(Usage(*COMMON_PAIRS[0], schedule, gated), arch).features <= kernel.features:
            continue
        for a, w in _PAIRS:
            layouts = kernel.layouts_for(_problem(plain := Usage(a, w, schedule, gated), arch))
            for a_layout, w_layout in product(layouts["a"], layouts["w"]):
                usage = plain._replace(a_layout=a_layout, w_layout=w_layout)
                if holds(a_layout, a) and holds(w_layout, w) and accepts(kernel, _problem(usage, arch)):
                    yield usage
