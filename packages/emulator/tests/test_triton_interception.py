"""The `emulate` block around Triton."""

import importlib.util
import inspect
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.amd.compiler import HIPBackend
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from narrowgemm_emulator import CompileError, Fault, Limits, active_target, emulate, read_only, run_assembly


@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n)
    tl.store(y + at, 2 * values, at < n)


def tensors(n=100):
    return torch.arange(float(n)), torch.zeros(n)


def test_a_fault_names_the_argument_bytes_workgroup_instruction_and_source_line(target):
    x, y = tensors()
    with emulate(target) as run:
        double[(2,)](x, y, 100, 64)
        with pytest.raises(Fault) as caught:
            double[(2,)](x[:99], y, 100, 64)
    fault, (lines, start) = caught.value, inspect.getsourcelines(double.fn)
    assert torch.equal(y, 2 * x)
    assert (fault.kind, fault.kernel, fault.workgroup) == ("out-of-bounds", "double", (1, 0, 0))
    assert (fault.argument, fault.byte_range) == ("x", range(396, 400))
    assert fault.source == f"{__file__}:{start + next(n for n, line in enumerate(lines) if 'tl.load' in line)}"
    (launch,) = run.launches
    assert fault.instruction.split()[0] in launch.assembly.split("\n")[fault.line - 1]


def test_read_only_applies_to_dtype_views(target):
    x, y = tensors()
    with emulate(target), read_only(x.view(torch.uint8)):
        double[(2,)](x, y, 100, 64)
        with pytest.raises(Fault, match="read-only"):
            double[(2,)](y, x, 100, 64)
    assert torch.equal(x, torch.arange(100.0))


def test_a_launchs_assembly_runs_alone_on_numpy_arrays(target):
    x, y = tensors()
    with emulate(target) as run:
        double[(2,)](x, torch.zeros(100), 100, 64)
    (launch,) = run.launches
    arguments = {"x": x.numpy(), "y": y.numpy(), "n": (100).to_bytes(4, "little"), "scratch": None, "profile": None}
    again = run_assembly(target, launch.assembly, arguments, grid=launch.grid, block=launch.block)
    assert torch.equal(y, 2 * x)
    assert again == launch
    with pytest.raises(ValueError, match=r"takes arguments of \[8, 8, 4, 8, 8\] bytes"):
        run_assembly(target, launch.assembly, {}, block=launch.block)
    with pytest.raises(ValueError, match=f"compiled for {target}"):
        run_assembly("gfx950" if target == "gfx1250" else "gfx1250", launch.assembly, arguments)


def test_edge_workgroups_of_a_long_problem(target):
    x, y = tensors(75600 * 64 + 4)
    with emulate(target, workgroups=[0, -1]):
        double[(75601,)](x, y, len(x), 64)
    expected = 2 * x
    expected[64:-4] = 0
    assert torch.equal(y, expected)


def hooks():
    owners = triton, triton.runtime.driver, JITFunction, Autotuner, torch.Tensor
    return [dict(vars(owner)) for owner in owners], dict(os.environ), active_target()


def test_blocks_nest_and_undo_their_hooks_after_an_error():
    x, y = tensors()
    with emulate("gfx950"):
        double[(2,)](x, y, 100, 64)
    before = hooks()
    with emulate("gfx950") as outer:
        with pytest.raises(Fault), emulate("gfx1250"):
            double[(2,)](x[:3], y, 100, 64)
        assert active_target() == "gfx950"
        double[(2,)](x, y, 100, 64)
    assert hooks() == before
    assert active_target() is None
    assert ["gfx950" in launch.assembly for launch in outer.launches] == [True]


def test_a_handle_runs_only_inside_a_block_of_its_target():
    x, y = tensors()
    with emulate("gfx950"):
        compiled = double.warmup(x, y, 100, 64, grid=(2,))
        handle = compiled[2, 1, 1]
    for launch in (lambda: handle(x, y, 100, 64, stream=0), lambda: compiled[2, 1, 1](x, y, 100, 64)):
        with pytest.raises(RuntimeError, match="can only run inside"):
            launch()
        with emulate("gfx1250"), pytest.raises(RuntimeError, match="can only run inside"):
            launch()
    assert not y.any()
    with emulate("gfx950"):
        handle(x.data_ptr(), y.data_ptr(), 100, 64)
    assert torch.equal(y, 2 * x)


def test_autotuning_checks_every_config_and_keeps_no_choice(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    configs = [triton.Config({"BLOCK": block}) for block in (32, 128)]
    tuned = triton.autotune(configs, key=["n"], cache_results=True)(double)
    before, (x, y) = dict(vars(tuned)), tensors()
    with emulate("gfx950") as run:
        for _ in range(2):
            tuned[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, y, 100)
    assert torch.equal(y, 2 * x)
    assert [launch.grid[0] for launch in run.launches] == [4, 1, 4, 4]
    assert vars(tuned) == before | {"nargs": None, "cache": {}}
    assert not list(tmp_path.rglob("*.autotune.json"))


@triton.jit
def gather_rows(table, out, pair, scale):
    row = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    at = tl.arange(0, 16)
    tl.store(out + tl.program_id(0) * 16 + at, tl.load(row + at) * scale + tl.load(pair[0]) + pair[1])


def test_pointer_tables_tuples_and_registered_addresses(target):
    early, late, out = torch.arange(16.0), -torch.arange(16.0), torch.zeros(2, 16)
    address, pair = early.data_ptr(), (torch.ones(1), 1 << 20)
    with emulate(target) as run:
        table = torch.tensor([address, late.data_ptr()])
        with pytest.raises(Fault, match="in no tensor"):
            gather_rows[(2,)](table, out, pair, 0.5)
        run.register(early)
        gather_rows[(2,)](table, out, pair, 0.5)
        with pytest.raises(Fault, match=f"reads 4 bytes at {address + 64:#x}"):
            gather_rows[(2,)](table + 4, out.clone(), pair, 0.5)
    assert torch.equal(out, torch.stack([early, late]) * 0.5 + 1 + (1 << 20))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_launch_inside_a_compiled_graph():
    @torch.library.custom_op("emulator_tests::double", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x)
        double[(2,)](x, y, 100, 64)
        return y

    doubled.register_fake(torch.empty_like)
    with emulate("gfx950") as run:
        result = torch.compile(lambda x: doubled(x) + 1, backend="aot_eager", fullgraph=True)(torch.arange(100.0))
    assert torch.equal(result, 2 * torch.arange(100.0) + 1)
    assert len(run.launches) == 1


@pytest.mark.parametrize(
    ("misbehave", "error", "message"),
    [
        (lambda: time.sleep(600), CompileError, "took over 0.5 s"),
        (lambda: os._exit(1), CompileError, "crashed"),
        (lambda: os.write(2, b"error: no libcall available\n"), CompileError, "no libcall available"),
        (lambda: 1 / 0, ZeroDivisionError, "by zero"),
    ],
    ids=["hangs", "crashes", "prints an error", "raises"],
)
def test_a_bad_compile_fails_every_time(misbehave, error, message, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, (x, y), first_stage = triton.jit(double.fn), tensors(), HIPBackend.make_ttir

    def troubled_stage(*arguments):
        misbehave()
        return first_stage(*arguments)

    limits = Limits(compile_seconds=0.5) if "took over" in message else None
    with monkeypatch.context() as patch, emulate("gfx950", limits=limits):
        patch.setattr(HIPBackend, "make_ttir", staticmethod(troubled_stage))
        for _ in range(2):
            with pytest.raises(error, match=message):
                kernel[(2,)](x, y, 100, 64)
    with emulate("gfx950"):
        kernel[(2,)](x, y, 100, 64)
    assert torch.equal(y, 2 * x)


def test_a_tensor_that_is_not_on_the_cpu_is_refused():
    with emulate("gfx950"), pytest.raises(ValueError, match="on meta; the emulator takes CPU tensors"):
        double[(2,)](torch.empty(100, device="meta"), torch.zeros(100), 100, 64)


def test_a_second_thread_cannot_open_a_block():
    with emulate("gfx950"), ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="another thread"):
        pool.submit(emulate("gfx1250").__enter__).result()


def test_the_interpreter_cannot_stand_in_unnoticed(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
        emulate("gfx950").__enter__()
    assert active_target() is None


def test_missing_compilers_are_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"\[triton\] or \[flydsl\]"):
        emulate("gfx950").__enter__()
