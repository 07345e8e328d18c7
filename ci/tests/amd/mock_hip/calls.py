"""`python calls.py ARCHITECTURE FOLDER KERNEL...` calls `gemm` on the mock GPUs, and fails at the first fault."""

# ruff: noqa: E402
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from gpu import Launched, MockGpus

architecture, folder, *names = sys.argv[1:]
gpus = MockGpus(architecture, Path(folder))
gpus.asic_revision.value = 1

import narrowgemm as ng
from harness import exact_operand
from narrowgemm._dispatch.running import ReadyProgram
from narrowgemm._dispatch.settings import current_settings
from narrowgemm._ops.gemm import gemm_call
from narrowgemm._ops.library import program_of
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import Target, journal, kernels, pin

FORMATS = {"a8w4": ("mxfp8", "mxfp4"), "a8w8": ("fp8_row", "fp8_row"), "gemm": ("int8_row", "int8_row")}


def operands(kernel, m=5):
    a_format, w_format = FORMATS[kernel.name.rpartition(".")[2]]
    a, w = exact_operand(a_format, (m, 1024)), exact_operand(w_format, (32, 1024))
    return a, in_layout(w, kernel.weight_layouts[0]), ng.dequantize(a) @ ng.dequantize(w).T


def learn_assembly(kernel, config):
    """The mock cannot read a code object, so it is given the same kernels' assembly."""
    a, w, _ = operands(kernel)
    with ng.use(target=gpus.target), pin(kernel.name, config):
        [step] = program_of(gemm_call(a, w, out_dtype=torch.float32), a.device, current_settings()).steps
    launches = step.choice.plan.launches
    texts = [
        item.assembly() if kernel.backend == "flydsl" else item.compile(gpus.target).asm["amdgcn"] for item in launches
    ]
    gpus.kernels[:] = texts


def call(kernel, config, device=0):
    """The launches that one call makes on new tensors, whose result is checked."""
    a, w, expected = operands(kernel)
    gpus.launched.clear()
    with gpus.tensors_on(device), pin(kernel.name, config), journal() as ran:
        y = ng.gemm(a, w, out_dtype=torch.float32)
    assert torch.equal(y, expected)
    assert [(choice.kernel, choice.problem.target) for choice in ran] == [(kernel, Target(gpus.target, 256, True))]
    return gpus.launched


def check(kernel):
    config = None
    if kernel.backend == "flydsl":  # two launches, with scratch between them
        from narrowgemm_flydsl.configs import shipped

        config = replace(shipped(kernel.pair)[0], splits=2)
    learn_assembly(kernel, config)
    count, loads = len(gpus.kernels), gpus.loads.value
    assert call(kernel, config) == [Launched(0, gpus.streams[0])] * count
    assert gpus.loads.value == loads + count

    gpus.streams[0] += 64
    with patch.object(ReadyProgram, "_on_tensors", side_effect=AssertionError("a repeated call took the slow path")):
        assert call(kernel, config) == [Launched(0, gpus.streams[0])] * count
    assert gpus.loads.value == loads + count

    assert call(kernel, config, device=1) == [Launched(1, gpus.streams[1])] * count
    assert (gpus.loads.value, gpus.current_device.value) == (loads + 2 * count, 0)

    for step, device in (("load", 2), ("launch", 0), ("launch", 1)):
        with gpus.failing(step), pytest.raises(RuntimeError, match="hipErrorMock"):
            call(kernel, config, device)
    assert call(kernel, config) == [Launched(0, gpus.streams[0])] * count


for name in names:
    check(next(kernel for kernel in kernels() if kernel.name == name))
    print(name)
