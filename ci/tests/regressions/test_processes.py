"""Eight fresh processes at once."""

import multiprocessing
import os

import pytest
import torch

import narrowgemm as ng
from harness import MACHINES, on
from tests.regressions.operands import ones, with_unit_scales

pytestmark = pytest.mark.exhaustive
PROCESSES = 8


def _serve(work, machine, barrier, results):
    with machine.running():
        barrier.wait(300)
        results.put(work(machine))


def in_each_process(work, machine):
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(PROCESSES), context.SimpleQueue()
    workers = [context.Process(target=_serve, args=(work, machine, barrier, results)) for _ in range(PROCESSES)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * PROCESSES
    return [results.get() for _ in workers]


def first_call(machine):
    w = ng.prepare(ones("fp8_block128", 128, 128, machine.device), activations="fp8_group128")
    return ng.gemm(ones("fp8_group128", 4, 128, machine.device), w).unique().tolist()


def exact_runs(machine):
    torch.manual_seed(os.getpid())
    x, weight = (torch.randint(-1, 2, (rows, 3072), device="cuda").half() for rows in (16384, 7168))
    a, w = (with_unit_scales(values.to(torch.float8_e4m3fn), "fp8_row") for values in (x, weight))
    expected = x @ weight.T  # sums this small are exact in fp16
    return sum(bool((ng.gemm(a, w, out_dtype=torch.float32) == expected).all()) for _ in range(10))


@MACHINES
def test_workers_fill_one_cold_cache_together(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert in_each_process(first_call, machine) == [[128]] * PROCESSES
    assert any(tmp_path.iterdir())


@on("sm90")
def test_a_full_gpu_of_pipelines_is_exact_in_every_run(machine):
    assert in_each_process(exact_runs, machine) == [10] * PROCESSES
