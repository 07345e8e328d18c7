"""Checks that cannot fail, timings that flatter, and shapes that nobody tuned."""

from pathlib import Path

import pytest
import torch

import narrowgemm as ng
from narrowgemm._bench.cases import Case
from narrowgemm._bench.machine import Machine
from narrowgemm._bench.timing import cold_copies
from narrowgemm._bench.workloads import Workloads
from narrowgemm._cli import gemm as command
from narrowgemm._cli import main
from narrowgemm._ops import gemm as _gemm
from tests.regressions.operands import ones


@pytest.mark.parametrize("checker", [1, 2], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    ("where", "value", "status"), [(slice(0), 0, 0), (-1, 0, 1), ((2048, 7), torch.nan, 1)], ids=["right", "row", "nan"]
)
def test_a_zeroed_last_row_or_one_nan_fails_the_command(monkeypatch, checker, where, value, status):
    def spoiled(a, w, out):
        ng.gemm(a, w, out=out)[0][where] = value

    monkeypatch.setattr(command, "gemm", spoiled)
    assert main(["gemm", "-m=4097", "-n=512", f"-v={checker}", "-warmup=0", "-repeat=1", "-timer=cpu"]) == status


@pytest.mark.parametrize(("hip", "cache_bytes"), [(None, 60 << 20), ("7.2", 256 << 20)], ids=["H200", "MI355X"])
def test_timed_weights_rotate_through_several_times_the_cache(monkeypatch, hip, cache_bytes):
    monkeypatch.setattr(torch.version, "hip", hip)
    for nbytes in (2880 * 2880 // 2, 4096 * 4096, 1 << 31):
        assert cold_copies(nbytes) * nbytes >= 4 * cache_bytes


def test_what_is_timed_is_gaussian():
    machine = Machine("the CPU", torch.device("cpu"), 1 << 32, timed=False)
    workload = Workloads(machine).of(Case("bfloat16", "fp8_row", 64, 64, 512))
    for values in (workload.a.float(), ng.dequantize(workload.weight.plain)):
        assert (values == values.round()).float().mean() < 0.05
        assert float((values**4).mean() / (values**2).mean() ** 2) == pytest.approx(3, abs=0.2)


def test_every_listed_fault_has_its_test():
    folder = Path(__file__).parent
    rows = [line.split("|")[3] for line in (folder / "README.md").read_text().splitlines() if "| `test_" in line]
    defined = "".join(path.read_text() for path in folder.parent.rglob("test_*.py"))
    assert len(rows) == 36
    assert [name for row in rows for name in row.split("`")[1::2] if f"def {name}(" not in defined] == []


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
