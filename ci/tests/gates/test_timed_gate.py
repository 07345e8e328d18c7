"""The timed gate's verdicts, on a stand-in GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gates.subjects import GateError, Subject
from gates.timing import REPETITIONS, Baseline, Comparison
from narrowgemm._bench.cases import Case
from narrowgemm._bench.machine import machine_for
from narrowgemm.backend import kernels
from narrowgemm_reference import MismatchError
from tests.cli import stand_in


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    with stand_in.installed(monkeypatch, tmp_path / "tuned.csv") as gpu:
        yield gpu


@pytest.fixture
def gate(gpu, tmp_path):
    kernel = next(kernel for kernel in kernels() if kernel.name == "stand_in.gemm")
    subject = Subject(kernel, Case("fp8_row", "mxfp4", 4, 32, 64))

    def run(record=False, planted=0.0, name=stand_in.NAME, meanwhile=lambda: None):
        baseline = Baseline("sm90", tmp_path)
        with machine_for("sm90") as machine:
            comparison = Comparison(subject, machine, planted)
            meanwhile()
            for _ in range(REPETITIONS):
                comparison.repetition()
            ratio = comparison.ratio()
        if record:
            baseline.record(subject, ratio, name, comparison.yardstick)
        baseline.judge(subject, ratio, name)
        return ratio

    return run


def test_unchanged_and_faster_kernels_pass(gpu, gate):
    gpu.noise = 0.02
    assert gate(record=True) == pytest.approx(10 / gpu.matmul, rel=0.02)
    assert gate() == pytest.approx(10 / gpu.matmul, rel=0.02)
    gpu.costs["guess"] = 5
    assert gate() == pytest.approx(5 / gpu.matmul, rel=0.02)


@pytest.mark.parametrize(("cost", "planted"), [(11, 0), (10, 0.1)])
def test_a_tenth_slower_fails(gpu, gate, cost, planted):
    gate(record=True)
    gpu.costs["guess"] = cost
    with pytest.raises(GateError, match=r"10\.0% slower"):
        gate(planted=planted)


def test_a_noisy_run_says_so(gpu, gate):
    gate(record=True)
    gpu.noise = 1.0
    with pytest.raises(GateError, match="too noisy"):
        gate()


def test_no_baseline_or_another_gpus_fails(gate):
    with pytest.raises(GateError, match="no baseline"):
        gate()
    gate(record=True)
    with pytest.raises(GateError, match="this GPU is another"):
        gate(name="another")


def test_the_output_that_was_timed_is_checked(gpu, gate):
    spoiled = []
    gpu.faults["guess"] = lambda work, tensors: (work(tensors), spoiled and tensors["out"][-1].zero_())
    with pytest.raises(MismatchError):
        gate(record=True, meanwhile=lambda: spoiled.append(True))


@pytest.mark.skipif(torch.version.hip is not None, reason="a gfx1250 may be here")
def test_an_absent_architecture_fails():
    command = [sys.executable, "-m", "pytest", Path(__file__).parents[2] / "gates" / "timed.py", "--arch", "gfx1250"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTEST_ADDOPTS": ""})
    assert done.returncode
    assert "gfx1250 was asked for, and this machine has" in done.stdout
