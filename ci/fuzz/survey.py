"""Asking a kernel's record which formats, layouts and configs it has on an architecture."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import product

import torch

from harness import gemm_problem, quantize_problem
from narrowgemm._dispatch.registry import find_layout
from narrowgemm.backend import GemmKernel
from narrowgemm_formats import FORMATS, Format

from .cases import FLOATS
from .checking import CannotFuzzError
from .configs import is_split, tile_of

# Besides the named formats: narrow scales, the other MX element, and a block that no tuned kernel takes.
_FORMATS = (*FORMATS, "int4:e4m3fn:1x128", "e5m2:e8m0:1x32", "e4m3fn:bfloat16:1x128", "int8:float16:2x48")
_LONG_K = 1 << 16  # long enough for every config to be split


def declines_for_compiler(reason):
    return bool(reason and re.search("is installed|could not be imported", reason))


def _held(kinds, layouts):
    return [
        (kind, layout)
        for kind, layout in product(kinds, layouts)
        if (layout == "plain" if kind in FLOATS else not find_layout(layout).rejects(Format.of(kind), (256, 256)))
    ]


def _gemm_probes(kernel, arch):
    """Each key is what `gemm_traits` takes, and comes with a problem and the sizes at which to try it."""
    activations, weights = (
        _held((*_FORMATS, *FLOATS), kernel.activation_layouts),
        _held(_FORMATS, kernel.weight_layouts),
    )
    for (a, a_layout), (w, w_layout) in product(activations, weights):
        kind, options = getattr(torch, a) if a in FLOATS else a, {"a_layout": a_layout, "w_layout": w_layout}
        problem = gemm_problem(arch, kind, w, 4097, 256, _LONG_K, fast_accum=True, **options)
        yield (a, a_layout, w, w_layout), problem, (replace(problem, m=m) for m in (257, 4097))


def _quantizer_probes(kernel, arch):
    for x, (format, layout) in product(FLOATS, _held(_FORMATS, kernel.layouts)):
        problem = quantize_problem(arch, format, 256, 256, dtype=getattr(torch, x), layout=layout)
        lengths = [*range(256, 4096, 256), *range(4096, 32769, 1024)]
        yield (x, format, layout), problem, (replace(problem, x=problem.x._replace(shape=(1, 256, k))) for k in lengths)


def survey(kernel, arch):
    """For each tile: the keys that reach it unsplit, and those that reach it split. Empty for another's kernel."""
    found, reasons = defaultdict(lambda: {False: {}, True: {}}), set()
    for key, problem, resized in (_gemm_probes if isinstance(kernel, GemmKernel) else _quantizer_probes)(kernel, arch):
        reason = kernel.declines(problem)
        if declines_for_compiler(reason):
            raise CannotFuzzError(f"{kernel.name} declines for its compiler: {reason}")
        reasons.add(reason)
        for config in () if reason else (config for probe in resized for config in kernel.configs(probe)):
            found[tile_of(config)][is_split(config)][key] = None
    if not found and len(reasons) > 1:  # a record checks the target first, so another's kernel has one reason
        raise CannotFuzzError(f"{kernel.name} accepts none of the fuzzer's problems: {'; '.join(sorted(reasons))}")
    return {tile: found[tile] for tile in sorted(found, key=str)}
