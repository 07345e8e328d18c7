"""Plain Triton kernels hold no hand-written layout, so they calibrate the emulator's."""

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from narrowgemm_emulator import emulate
from narrowgemm_emulator._isa import local, matrix


@triton.jit
def matmul(a, b, c, m, n, k, a_row, a_col, b_row, b_col, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), c.dtype.element_ty)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        x = tl.load(a + rows * a_row + inner[None, :] * a_col, (rows < m) & (inner[None, :] < k), 0.0)
        y = tl.load(b + inner[:, None] * b_row + columns * b_col, (columns < n) & (inner[:, None] < k), 0.0)
        total = tl.dot(x, y, total, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def scaled_matmul(a, a_scales, b, b_scales, c, m, k, A: tl.constexpr, B: tl.constexpr):
    A_PER: tl.constexpr = 2 if A == "e2m1" else 1
    B_PER: tl.constexpr = 2 if B == "e2m1" else 1
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 128):
        blocks = start // 32 + tl.arange(0, 4)[None, :]
        x = tl.load(a + (rows * k + start) // A_PER + tl.arange(0, 128 // A_PER)[None, :], rows < m, 0)
        y = tl.load(b + (columns[None, :] * k + start) // B_PER + tl.arange(0, 128 // B_PER)[:, None])
        x_scales = None if A == "bf16" else tl.load(a_scales + rows * (k // 32) + blocks, rows < m, 127)
        y_scales = tl.load(b_scales + columns[:, None] * (k // 32) + blocks)
        total = tl.dot_scaled(x, x_scales, A, y, y_scales, B, total)
    tl.store(c + rows * 64 + columns[None, :], total, rows < m)


def opcodes(run):
    return " ".join(opcode for launch in run.launches for opcode in launch.counts.opcodes)


def small_integers(shape, dtype, seed):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def run_matmul(target, dtype, b_transposed, depth=128, **options):
    """Small integers, so that every sum is exact."""
    m, n, k = 70, 80, 272
    a = small_integers((m, k), dtype, 0)
    b = small_integers((n, k), dtype, 1).T if b_transposed else small_integers((k, n), dtype, 1)
    c = torch.zeros(m, n, dtype=torch.int32 if dtype == torch.int8 else torch.float32)
    with emulate(target) as run:
        matmul[2, 2](a, b, c, m, n, k, *a.stride(), *b.stride(), 64, depth, **options)
    return torch.equal(c.double(), a.double() @ b.double()), opcodes(run)


def random_operand(random, name, rows, k):
    """The bytes, their scales and the values that they stand for."""
    if name == "bf16":
        values = random.integers(-8, 9, (rows, k))
        return torch.from_numpy(values).bfloat16(), None, values
    if name == "e2m1":
        codes = random.integers(0, 16, (rows, k), np.uint8)
        data, values = codes[:, ::2] | codes[:, 1::2] << 4, codes.view(ml_dtypes.float4_e2m1fn)
    else:
        values = random.integers(-8, 9, (rows, k)).astype(
            ml_dtypes.float8_e4m3fn if name == "e4m3" else ml_dtypes.float8_e5m2
        )
        data = values.view(np.uint8)
    scales = random.integers(125, 130, (rows, k // 32), np.uint8)
    scaled = values.astype(float) * np.exp2(scales - 127.0).repeat(32, axis=1)
    return torch.from_numpy(data), torch.from_numpy(scales), scaled


def run_scaled(target, a_format, b_format, **options):
    random, m, k = np.random.default_rng(0), 100, 384
    *a, a_values = random_operand(random, a_format, m, k)
    *b, b_values = random_operand(random, b_format, 64, k)
    c = torch.zeros(m, 64)
    with emulate(target) as run:
        scaled_matmul[(2,)](*a, *b, c, m, k, a_format, b_format, **options)
    return np.array_equal(c.numpy(), a_values @ b_values.T), opcodes(run)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8], ids=lambda dtype: str(dtype)[6:]
)
def test_matmul_is_exact(target, dtype):
    exact, executed = run_matmul(target, dtype, b_transposed=True)
    assert exact
    assert "v_mfma" in executed or "v_wmma" in executed


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "dtype", "depth", "side"),
    [
        (target, dtype, depth, side)
        for dtype in (torch.float32, torch.bfloat16, torch.float8_e5m2, torch.int8)
        for depth in (16, 32, 64, 128)
        for target, side in (("gfx950", 16), ("gfx950", 32), ("gfx1250", 16))
        if target == "gfx950" or depth * dtype.itemsize >= 64
    ],
    ids=str,
)
def test_every_instruction_shape_is_exact(target, dtype, depth, side):
    assert run_matmul(target, dtype, False, depth, matrix_instr_nonkdim=side)[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2], ids=["16 bits", "8 bits"])
def test_transposing_load_is_exact_and_pinned(target, dtype, monkeypatch, fresh_decoding):
    exact, executed = run_matmul(target, dtype, b_transposed=False)
    (name,) = [name for name in local.TRANSPOSES if name in executed]
    assert exact
    bits, size, source_lane = local.TRANSPOSES[name]
    monkeypatch.setitem(local.TRANSPOSES, name, (bits, size, lambda lane, element: source_lane(lane, element ^ 1)))
    fresh_decoding()
    assert not run_matmul(target, dtype, b_transposed=False)[0]


@pytest.mark.parametrize("formats", ["e4m3 e2m1", "e2m1 e2m1", "e5m2 e4m3", "bf16 e2m1"])
def test_scaled_matmul_is_exact(target, formats):
    exact, executed = run_scaled(target, *formats.split())
    assert exact
    assert ("v_cvt_scale" if "bf16" in formats else "ma_scale_f32") in executed


def test_scaled_matmul_is_exact_on_the_16_row_mfma():
    exact, executed = run_scaled("gfx950", "e4m3", "e2m1", matrix_instr_nonkdim=16)
    assert exact
    assert "v_mfma_scale_f32_16x16x128_f8f6f4" in executed


def reversing(function, axis):
    return lambda *arguments: np.flip(function(*arguments), axis)


MUTATIONS = {
    "chunks of 8 bytes": {"CHUNK_BYTES": 8},
    "chunks of 32 bytes": {"CHUNK_BYTES": 32},
    "rows reversed": {"operand_rows": lambda *args, rows=matrix.operand_rows: rows(*args)[:, ::-1].copy()},
    "result registers reversed": {"result_registers": reversing(matrix.result_registers, 0)},
    "scale blocks reversed": {name: reversing(getattr(matrix, name), 2) for name in ("mfma_scales", "wmma_scales")},
    "nibbles swapped": {
        "byte_values": lambda data, kind, values=matrix.byte_values: values(
            data << 4 | data >> 4 if kind == "fp4" else data, kind
        )
    },
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_wrong_matrix_layout_is_noticed(target, mutation, monkeypatch):
    for name, value in MUTATIONS[mutation].items():
        monkeypatch.setattr(matrix, name, value)
    assert not run_scaled(target, "e4m3", "e2m1")[0]
