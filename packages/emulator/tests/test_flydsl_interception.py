"""The `emulate` block around FlyDSL."""

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
import pytest
import torch
from flydsl.compiler import jit_argument, jit_function
from flydsl.compiler.backends.rocm import RocmBackend
from flydsl.compiler.diagnostics import DSLCompileError
from flydsl.expr import rocdl
from flydsl.expr.typing import T

from narrowgemm_emulator import CompileError, Fault, Limits, Unsupported, emulate, read_only
from narrowgemm_emulator._hosts import flydsl_host


@flyc.kernel
def reverse_kernel(x: fx.Tensor, y: fx.Tensor):
    at = fx.block_idx.x * 64 + fx.thread_idx.x
    y[fx.grid_dim.x * 64 - 1 - at] = x[at]


@flyc.kernel
def power_kernel(y: fx.Tensor):
    at = fx.block_idx.x * 64 + fx.thread_idx.y * 16 + fx.thread_idx.x
    y[at] = fx.math.exp2(y[at])


@flyc.jit
def reversed_powers(x: fx.Tensor, y: fx.Tensor, n: fx.Int32):
    reverse_kernel(x, y).launch(grid=((n + 63) // 64, 1, 1), block=(64, 1, 1))
    power_kernel(y).launch(grid=((n + 63) // 64, 1, 1), block=(16, 4, 1))


def tensors():
    return torch.arange(192.0) % 50 - 20, torch.zeros(192)


def test_a_launcher_with_two_kernels_a_run_time_grid_and_device_libraries(target):
    x, y = tensors()
    with emulate(target) as run, read_only(x):
        reversed_powers(x, y, 192)
        with pytest.raises(Fault) as caught:
            reversed_powers(x[:190], y.clone(), 190)
    assert torch.equal(y, x.flip(0).exp2())
    assert [(launch.grid, launch.block) for launch in run.launches] == [
        ((3, 1, 1), (64, 1, 1)),
        ((3, 1, 1), (16, 4, 1)),
    ]
    assert (caught.value.argument, caught.value.byte_range) == ("x", range(760, 764))
    assert caught.value.source.startswith(f"{__file__}:")


def test_compile_makes_its_first_launch_and_its_handle_needs_the_block(target):
    x, y = tensors()
    with emulate(target):
        handle = flyc.compile(reversed_powers, x, y, 192)
    assert torch.equal(y, x.flip(0).exp2())
    with pytest.raises(RuntimeError, match="can only run inside"):
        handle(-x, y, 192)
    with emulate(target):
        handle(-x, y, 192)
    assert torch.equal(y, (-x).flip(0).exp2())


@flyc.kernel
def rows_kernel(x: fx.Pointer, y: fx.Pointer, x_bytes: fx.Int32, y_bytes: fx.Int32):
    source = rocdl.get_buffer_rsrc(rocdl.make_buffer_ptr(x, num_records_bytes=x_bytes))
    destination = rocdl.get_buffer_rsrc(rocdl.make_buffer_ptr(y, num_records_bytes=y_bytes))
    offset, zero = (fx.Int32(fx.thread_idx.x) * 16).ir_value(), fx.Int32(0).ir_value()
    row = rocdl.raw_ptr_buffer_load(T.vec(4, T.i32), source, offset, zero)
    rocdl.raw_ptr_buffer_store(row, destination, offset, zero)


@flyc.jit
def copy_rows(x: fx.Pointer, y: fx.Pointer, x_bytes: fx.Int32, y_bytes: fx.Int32, stream: fx.Stream):
    rows_kernel(x, y, x_bytes, y_bytes).launch(grid=(1, 1, 1), block=(64, 1, 1), stream=stream)


def pointer(address):
    return flyc.from_c_void_p(fx.Uint8, address)


@pytest.mark.parametrize("unsized", ["x", "y"])
def test_an_unsized_descriptor_faults_only_at_a_ragged_edge(target, unsized):
    def copy(rows, **sizes):
        x, y = torch.randint(1, 99, (rows, 4), dtype=torch.int32), torch.zeros(rows, 4, dtype=torch.int32)
        limits = [sizes.get(name, rows * 16) for name in "xy"]
        copy_rows(pointer(x.data_ptr()), pointer(y.data_ptr()), *limits, fx.Stream(None))
        return torch.equal(x, y)

    with emulate(target):
        assert copy(37)
        assert copy(64, **{unsized: 1 << 30})
        with pytest.raises(Fault) as caught:
            copy(37, **{unsized: 1 << 30})
    assert (caught.value.argument, caught.value.byte_range) == (unsized, range(37 * 16, 38 * 16))


def test_a_raw_pointer_stands_for_the_view_that_gave_it():
    whole, y = torch.ones(1024, dtype=torch.uint8), torch.zeros(1024, dtype=torch.uint8)
    early = y.data_ptr()
    with emulate("gfx950") as run:
        short, long = pointer(whole[:512].data_ptr()), pointer(whole.data_ptr())
        with pytest.raises(ValueError, match=r"y is the address .* run.register"):
            copy_rows(long, pointer(early), 1024, 1024, fx.Stream(None))
        run.register(y)
        with pytest.raises(Fault, match="spans 512 bytes"):
            copy_rows(short, pointer(early), 1024, 1024, fx.Stream(None))
        copy_rows(long, pointer(early), 1024, 1024, fx.Stream(None))
    assert torch.equal(y, whole)


@flyc.kernel
def tanh_kernel(y: fx.Tensor):
    y[fx.thread_idx.x] = fx.math.tanh(y[fx.thread_idx.x])


@flyc.jit
def tanh(y: fx.Tensor):
    tanh_kernel(y).launch(grid=(1, 1, 1), block=(64, 1, 1))


def test_an_error_that_llvm_only_prints_fails_the_compile():
    with emulate("gfx950"), pytest.raises(CompileError, match="no libcall available for ftanh"):
        tanh(torch.ones(64))


def test_triton_is_named_when_its_device_libraries_are_needed(monkeypatch, tmp_path):
    monkeypatch.setattr(flydsl_host, "_toolkit", lambda: f' toolkit="{tmp_path}"')
    with emulate("gfx950"), pytest.raises(DSLCompileError, match=r"\[triton\] extra"):
        reversed_powers(*tensors(), 192)


def test_a_compile_has_a_time_limit():
    with emulate("gfx950", limits=Limits(compile_seconds=1e-6)), pytest.raises(CompileError, match="took over"):
        tanh(torch.ones(64))


def test_the_hooks_are_undone_after_an_error():
    owners = jit_function, jit_function.MlirCompiler, jit_argument.PointerJitArg, RocmBackend
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(ZeroDivisionError), emulate("gfx950"):
        _ = 1 / 0
    assert [dict(vars(owner)) for owner in owners] == before


def test_another_version_is_refused_at_its_first_launch(monkeypatch):
    monkeypatch.setattr(flydsl, "__version__", "0.6.0")
    with emulate("gfx950"), pytest.raises(Unsupported, match=r"flydsl is 0\.6\.0"):
        reversed_powers(*tensors(), 192)
