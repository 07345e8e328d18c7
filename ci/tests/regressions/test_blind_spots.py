"""Checks that cannot fail, timings that flatter, and shapes that nobody tuned."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import narrowgemm as ng
from harness import on
from narrowgemm._bench.timing import cold_copies, race
from narrowgemm._cli import gemm as command
from narrowgemm._cli import main
from narrowgemm._ops import gemm as _gemm
from tests.regressions.operands import ones

_H100_L2_BYTES = 50 << 20


@pytest.mark.parametrize("checker", [1, 2], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    ("where", "value", "status"), [(slice(0), 0, 0), (-1, 0, 1), ((2048, 7), torch.nan, 1)], ids=["right", "row", "nan"]
)
def test_a_zeroed_last_row_or_one_nan_fails_the_command(monkeypatch, checker, where, value, status):
    def spoiled(a, w, out):
        ng.gemm(a, w, out=out)[0][where] = value

    monkeypatch.setattr(command, "gemm", spoiled)
    assert main(["gemm", "-m=4097", "-n=512", f"-v={checker}", "-warmup=0", "-repeat=1", "-timer=cpu"]) == status


def test_timed_weights_rotate_through_several_times_the_cache():
    assert cold_copies(4096 * 4096) * 4096 * 4096 >= 4 * _H100_L2_BYTES


@on("sm90")
def test_a_cold_timing_implies_no_more_than_the_memorys_bandwidth(machine):
    """A busy GPU only lowers the figure, so noise cannot fail this."""
    a, w = ones("fp8_row", 1, 4096, "cuda"), ones("fp8_row", 4096, 4096, "cuda")
    copies = [replace(w, data=w.data.clone()) for _ in range(cold_copies(w.nbytes))]
    seconds = race({"cold": [partial(ng.gemm, a, copy) for copy in copies]}, rounds=3)["cold"] / 1e6
    gpu = torch.cuda.get_device_properties(0)
    assert w.nbytes / seconds <= 2 * 1e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8


@pytest.mark.parametrize(("target", "k"), [("sm90", 4608), ("gfx950", 1152), ("gfx1250", 1152)])
def test_an_untuned_shape_gets_a_config_that_follows_m(target, k):
    """On an H100 the wide tile is slower than the narrow one at K = 768, and gains only 4% at 1536."""
    with ng.use(target):
        w = ng.prepare(ones("fp8_block128", 2944, k, "cpu"), activations="fp8_group128")
        configs = [ng.explain(ones("fp8_group128", m, k, "cpu"), w).config for m in (512, 16384)]
    small, large = (getattr(config, "tile", config) for config in configs)
    assert small != large


def test_a_repeated_call_goes_straight_to_its_launch(monkeypatch):
    a, w = ones("fp8_row", 1, 8192, "cpu"), ones("fp8_row", 1280, 8192, "cpu")
    ng.gemm(a, w)
    for step in ("check", "describe"):
        monkeypatch.setattr(_gemm.GemmCall, step, None)
    assert (ng.gemm(a, w) == 8192).all()
