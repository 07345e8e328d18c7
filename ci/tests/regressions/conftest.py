"""A case runs on the kernel that dispatch picks, and in the exhaustive suite on each other kernel that accepts it."""

from contextlib import suppress

import pytest

import narrowgemm as ng
from harness.usages import gpu_kernels
from narrowgemm.backend import GemmKernel, QuantizeKernel, journal, pin

ROUTES = ["chosen", pytest.param("others", marks=pytest.mark.exhaustive)]


@pytest.fixture(params=ROUTES)
def gemms(request, machine):
    """`gemms(a, w)` yields `w` as each kernel reads it. That kernel is pinned meanwhile, and must be what runs."""

    def each(a, w):
        activations = getattr(a, "format", None) or a.dtype
        chosen = ng.explain(a, ng.prepare(w, activations=activations)).kernel
        accepting = []
        for kernel in gpu_kernels(GemmKernel):
            with suppress(ValueError), pin(kernel.name):
                ng.explain(a, w)
                accepting += [kernel] * ((kernel.name == chosen) == (request.param == "chosen"))
        if not accepting:
            pytest.skip(f"only {chosen} accepts it")
        for kernel in accepting:
            with pin(kernel.name), journal() as ran:
                yield ng.prepare(w, activations=activations)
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
        others = [kernel for kernel in gpu_kernels(QuantizeKernel) if kernel is not chosen.kernel]
        for kernel in others:
            if kernel.declines(chosen.problem) is None:
                with pin(kernel.name):
                    results.append(ng.quantize(x, format, **options))
        return results

    return each
