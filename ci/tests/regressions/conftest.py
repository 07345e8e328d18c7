"""A case runs on the kernel that dispatch picks, and in the exhaustive suite on each other kernel that accepts it."""

from contextlib import suppress

import pytest

import narrowgemm as ng
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import GemmKernel, QuantizeKernel, journal, kernels, pin

ROUTES = ["chosen", pytest.param("others", marks=pytest.mark.exhaustive)]


def _gpu_kernels(kind):
    return [kernel for kernel in kernels() if isinstance(kernel, kind) and kernel.backend != "reference"]


@pytest.fixture(params=ROUTES)
def gemms(request, machine):
    """`gemms(a, w)` yields `w` as each kernel reads it. That kernel is pinned meanwhile, and must be what runs."""

    def each(a, w):
        chosen = ng.explain(a, ng.prepare(w, activations=getattr(a, "format", None) or a.dtype)).kernel
        accepting = []
        for kernel in _gpu_kernels(GemmKernel):
            with suppress(ValueError), pin(kernel.name):
                ng.explain(a, w)
                accepting += [kernel] * ((kernel.name == chosen) == (request.param == "chosen"))
        if not accepting:
            pytest.skip(f"only {chosen} accepts it")
        for kernel in accepting:
            with pin(kernel.name), journal() as ran:
                yield in_layout(w, kernel.weight_layouts[0])
            assert {choice.kernel for choice in ran if isinstance(choice.kernel, GemmKernel)} == {kernel}

    generators = []
    yield lambda a, w: generators.append(each(a, w)) or generators[-1]
    for generator in reversed(generators):
        generator.close()  # a failure leaves one suspended, with its kernel pinned


@pytest.fixture(params=ROUTES)
def quantized(request, machine):
    """`quantized(x, format)` lists what each kernel makes of `x`."""

    def each(x, format, **options):
        with journal() as ran:
            results = [ng.quantize(x, format, **options)]
        (chosen,) = ran
        assert chosen.kernel.backend != "reference"
        if request.param == "chosen":
            return results
        others = [kernel for kernel in _gpu_kernels(QuantizeKernel) if kernel is not chosen.kernel]
        for kernel in others:
            if kernel.rejects(chosen.problem) is None:
                with pin(kernel.name):
                    results.append(ng.quantize(x, format, **options))
        return results

    return each
