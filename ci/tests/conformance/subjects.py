"""Each GEMM kernel on each target, as parameters, and operands in the layouts that it reads."""

from functools import cache
from typing import NamedTuple

import pytest
import torch

from harness import MACHINES, checked_gemm, guarded_operand, random_operand
from harness.usages import COMMON_PAIRS, NoCompilerError, gemm_usages, gpu_kernels, kind_of
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import GemmKernel
from narrowgemm_formats import Format

N, K = 136, 544
_DECODE_ROWS, _PREFILL_ROWS = 19, 333


class Subject(NamedTuple):
    kernel: GemmKernel
    usage: object
    m: int
    device: str

    def plain(self, make=random_operand, a_batch=(), w_batch=(), n=N, k=K):
        return make(kind_of(self.usage.a), (*a_batch, self.m, k)), make(self.usage.w, (*w_batch, n, k))

    def placed(self, operand, layout="plain", arrangement="dense"):
        """On the device, with poison all round it."""
        operand = operand if isinstance(operand, torch.Tensor) else in_layout(operand, layout)
        return guarded_operand(operand.to(self.device), arrangement if layout == "plain" else "dense")

    def run(self, a, w, bias=None, *, arrangement="dense", **options):
        """The checked result, on the CPU. Most tests give float32 and have a bias, so that they share one compile."""
        if bias is None and "bias" in self.kernel.features and options.get("out_dtype") != torch.int32:
            bias = torch.zeros(w.shape[:-1])
        options = {name: self.placed(value) if torch.is_tensor(value) else value for name, value in options.items()}
        operands = self.placed(a, self.usage.a_layout, arrangement), self.placed(w, self.usage.w_layout)
        options = {"out_dtype": torch.float32, "bias": None if bias is None else self.placed(bias)} | options
        return checked_gemm(self.kernel.name, *operands, **options).cpu()


def _is_telling(usage):
    format = Format.of(usage.w)
    rare = format.zero_point or format.global_scale or format.name == "int4:float32:1x32"
    return (usage.a, usage.w) in COMMON_PAIRS or (rare and usage.a == "bfloat16")


@cache
def _usages(kernel, target, schedule, gated):
    """Its best layouts for its first pair of formats, and for each other pair that is common or has rare parts."""
    found = {}
    try:
        for usage in gemm_usages(kernel, target, [schedule], [gated]):
            if not found or _is_telling(usage):
                found.setdefault((usage.a, usage.w), usage)
    except NoCompilerError:  # the gates fail for that
        return []
    return list(found.values())


def each_kernel(*, schedule="dense", gated=False, needs=(), where=lambda usage: True, exhaustive=False):
    """Parameters `machine` and `subject`. Emulated, only each kernel's first pair of formats at decode is a default."""
    parameters = []
    for machine in MACHINES.args[1]:
        target, device = machine.values[0]
        for kernel in (kernel for kernel in gpu_kernels(GemmKernel) if kernel.features >= set(needs)):
            for index, usage in enumerate(filter(where, _usages(kernel, target, schedule, gated))):
                for m in (_DECODE_ROWS, _PREFILL_ROWS):
                    default = not index and (device == "cuda" or (m == _DECODE_ROWS and not exhaustive))
                    marks = [*machine.marks, *[pytest.mark.exhaustive] * (not default)]
                    subject, name = Subject(kernel, usage, m, device), f"{machine.id}-{kernel.name}-{usage}-{m}"
                    parameters.append(pytest.param(*machine.values, subject, marks=marks, id=name))
    return pytest.mark.parametrize(("machine", "subject"), parameters, indirect=["machine"])
