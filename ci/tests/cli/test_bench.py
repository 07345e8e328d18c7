"""`narrowgemm bench` on a stand-in GPU and in the emulator."""

import csv
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from narrowgemm.compat import aiter

BENCH = "bench -a fp8_row -w mxfp4 -n 32 -k 64"


def results(path):
    return list(csv.DictReader(path.open()))


def test_it_times_dispatchs_config_beside_the_peers(gpu, command, tmp_path):
    status, out, _ = command(f"{BENCH} -m 1 7 --output", tmp_path / "times.csv")
    assert (status, out.count("stand_in.gemm"), "stand-in GPU" in out) == (0, 2, True)
    found = [
        (row["m"], row["config"], row["microseconds"], row["bf16 matmul"], row["ratio"])
        for row in results(tmp_path / "times.csv")
    ]
    assert found == [(m, "guess", "10.0", "25.0", "2.5") for m in "17"]


def test_it_times_a_tuned_row(gpu, command, tmp_path):
    command("tune -a fp8_row -w mxfp4 -n 32 -k 64 -m 7")
    command(f"{BENCH} -m 7 --no-peers --output", tmp_path / "times.csv")
    [row] = results(tmp_path / "times.csv")
    assert (row["config"], row["microseconds"], "ratio" in row) == ("fast", "8.0", False)


def test_a_quantizer_is_timed_beside_a_copy(gpu, command):
    status, out, _ = command("bench --quantize -a mxfp4 -m 8 -k 64")
    assert (status, "stand_in.quantize" in out, "copy" in out.splitlines()[0]) == (0, True, True)


@pytest.mark.parametrize("right", [True, False])
def test_an_installed_peer_is_timed_only_if_it_computes_the_product(gpu, command, monkeypatch, right):
    multiply = aiter.gemm_a8w8 if right else lambda *operands, dtype: -aiter.gemm_a8w8(*operands)
    monkeypatch.setitem(sys.modules, "aiter", SimpleNamespace(gemm_a8w8=multiply, __spec__=ModuleSpec("aiter", None)))
    status, out, errors = command("bench -a int8_row -w int8_row -m 4 -n 32 -k 64")
    assert (status, "AITER" in out, "AITER refuses it: 4 of 4 rows are off" in errors) == (0, right, not right)


@pytest.mark.parametrize("mode", ["fp8_row -w fp8_row", "fp8_group128 -w fp8_block128", "mxfp4 -w mxfp4"])
def test_aiters_preshuffled_gemms_are_called_with_its_layouts(gpu, command, monkeypatch, mode):
    """Our AITER front takes what AITER takes, so it stands in for it."""
    modules = {"aiter": aiter, "aiter.ops.shuffle": aiter}
    modules["aiter.utility.fp4_utils"] = SimpleNamespace(e8m0_shuffle=aiter.shuffle_scale)
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    status, out, errors = command(f"bench -a {mode} -m 4 -n 128 -k 256")
    assert (status, "AITER preshuffled" in out, "AITER preshuffled refuses" in errors) == (0, True, False)


@pytest.mark.parametrize(
    "flags", ["-a fp8_row -w mxfp4 -m 3", "-a int4_group128 -w int4_group128 -m 32 --top-k 1"], ids=["grouped", "layer"]
)
def test_right_experts_are_not_called_wrong(gpu, command, flags):
    """Each timed call has a routing of its own, and 4-bit activations magnify any rounding in the check."""
    status, _, errors = command(f"bench {flags} -n 32 -k 64 --experts 9 --no-peers --target SM90 --backend Gluon")
    assert status == 0, errors


def test_a_wrong_result_gets_no_time(gpu, command):
    gpu.faults["guess"] = lambda work, tensors: (work(tensors), tensors["out"][6:].zero_())
    status, out, errors = command(f"{BENCH} -m 1 7")
    assert (status, out.count("stand_in.gemm"), "M=7" in errors) == (1, 1, True)


def test_it_overwrites_no_file(gpu, command, tmp_path):
    shapes = tmp_path / "shapes.csv"
    shapes.write_text("m\n4\n")
    status, _, errors = command(f"{BENCH} --output", shapes, shapes)
    assert (status, "does not exist" in errors, shapes.read_text()) == (2, True, "m\n4\n")


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("flags", "kernel"),
    [("", "flydsl.gfx950.a4w4"), ("--backend gluon", "gluon.gfx950.mxfp4"), ("--no-preshuffle", "gluon.gfx950.mxfp4")],
)
def test_flags_switch_the_kernel_and_the_emulator_prints_no_time(command, flags, kernel):
    status, out, _ = command(f"bench -a mxfp4 -w mxfp4 -m 3 -n 32 -k 256 --target gfx950 {flags}")
    assert (status, kernel in out, "microseconds" in out) == (0, True, False)
