"""Gluon kernels, which reach instructions that plain Triton does not."""

import ml_dtypes
import numpy as np
import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.amd.gfx1250 import TensorDescriptor
from triton.experimental.gluon.language.amd import cdna4, gfx1250

from narrowgemm_emulator import Fault, emulate

ROWS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
FP4 = ml_dtypes.float4_e2m1fn


def fp4_values(packed):
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1).view(FP4).astype(float)


@gluon.jit
def offsets(HEIGHT: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    rows, columns = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT)), gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    return rows[:, None] * WIDTH + columns[None, :]


@gluon.jit
def copy_through_lds(x, y, n, WAITS: gl.constexpr):
    at = gl.arange(0, 1024, gl.BlockedLayout([4], [64], [4], [0]))
    staged = gl.allocate_shared_memory(gl.float32, [1024], VECTOR)
    cdna4.async_copy.buffer_load_to_shared(staged, x, at, at < n)
    cdna4.async_copy.commit_group()
    if WAITS:
        cdna4.async_copy.wait_group(0)
    gl.store(y + at, cdna4.async_copy.load_shared_relaxed(staged, at.type.layout))


def test_masked_buffer_load_to_lds_and_its_missing_wait():
    x, y = torch.arange(1.0, 993), torch.ones(1024)
    with emulate("gfx950"):
        copy_through_lds[(1,)](x, y, 992, True)
        assert y.tolist() == x.tolist() + [0] * 32
        with pytest.raises(Fault, match="not-waited"):
            copy_through_lds[(1,)](x, y, 992, False)


@gluon.jit
def transpose_tiles(source, destination, WAITS: gl.constexpr):
    row, column = gl.program_id(0) * 32, gl.program_id(1) * 32
    loaded = gl.allocate_shared_memory(source.dtype, [32, 32], source.layout)
    gfx1250.tdm.async_load(source, [row, column], loaded)
    if WAITS:
        gfx1250.tdm.async_wait(0)
    tile = loaded.load(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
    stored = gl.allocate_shared_memory(source.dtype, [32, 32], destination.layout, tile.permute(1, 0))
    gfx1250.tdm.async_store(destination, [column, row], stored)
    gfx1250.tdm.async_wait(0)


def test_padded_tensor_transfers_their_missing_wait_and_their_bounds():
    x, y = torch.arange(46.0 * 51).reshape(46, 51), torch.zeros(51, 48)[:, :45]
    padded = gl.PaddedSharedLayout.with_identity_for([[32, 4]], [32, 32], [1, 0])
    source, destination = (
        TensorDescriptor.from_tensor(*pair) for pair in ((x, [32, 32], padded), (y, [32, 32], ROWS.value))
    )
    with emulate("gfx1250"):
        with pytest.raises(Fault, match=r"unsettled.*bytes \[9308, 9436\) of source.*inner bound"):
            transpose_tiles[2, 2](source, destination, True)
        source.shape = [45, 51]
        transpose_tiles[2, 2](source, destination, True)
        assert torch.equal(y, x[:45].T)
        with pytest.raises(Fault, match="tensor transfer"):
            transpose_tiles[2, 2](source, destination, False)
        source.shape = [47, 51]
        with pytest.raises(Fault, match=r"out-of-bounds.*of source"):
            transpose_tiles[2, 2](source, destination, True)


@gluon.jit
def move_rows(x, y, sources, destinations):
    INDICES: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 8], [32, 1], [1, 4], [1, 0]))
    at = gl.arange(0, 32, INDICES)
    staged = gl.allocate_shared_memory(gl.float32, [32, 16], ROWS)
    source = gfx1250.tdm.make_tensor_descriptor(x, [50, 16], [16, 1], [32, 16], ROWS)
    gfx1250.tdm.async_gather(source, gl.load(sources + at), staged)
    gfx1250.tdm.async_wait(0)
    destination = gfx1250.tdm.make_tensor_descriptor(y, [32, 16], [16, 1], [32, 16], ROWS)
    gfx1250.tdm.async_scatter(destination, gl.load(destinations + at), staged)
    gfx1250.tdm.async_wait(0)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32], ids=str)
def test_tensor_gather_and_scatter(dtype):
    x, y = torch.arange(1.0, 801).reshape(50, 16), torch.ones(32, 16)
    sources, destinations = torch.arange(32) * 7 % 60, torch.arange(32) * 5 % 32
    with emulate("gfx1250"):
        move_rows[(1,)](x, y, sources.to(dtype), destinations.to(dtype))
    assert torch.equal(y[destinations], torch.cat([x, torch.zeros(10, 16)])[sources])


@gluon.jit
def produce(x, staged, full, empty, steps):
    source = gfx1250.tdm.make_tensor_descriptor(x, [steps * 8, 32], [32, 1], [8, 32], ROWS)
    for step in range(steps):
        gfx1250.mbarrier.wait(empty, (step + 1) % 2)
        gfx1250.tdm.async_load(source, [step * 8, 0], staged, mbarrier=full)


@gluon.jit
def consume(y, staged, full, empty, steps, RELEASES_EARLY: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], [2, 16], [4, 1], [1, 0])
    total = gl.zeros([8, 32], gl.float32, LAYOUT)
    for step in range(steps):
        gfx1250.mbarrier.wait(full, step % 2)
        if RELEASES_EARLY:
            gfx1250.mbarrier.arrive(empty)
        total += staged.load(LAYOUT)
        if not RELEASES_EARLY:
            gfx1250.mbarrier.arrive(empty)
    gl.store(y + gl.program_id(0) * 32 + gl.arange(0, 32, gl.SliceLayout(0, LAYOUT)), gl.sum(total, 0))


@gluon.jit
def specialized_sum(x, y, steps, RELEASES_EARLY: gl.constexpr):
    staged = gl.allocate_shared_memory(gl.float32, [8, 32], ROWS)
    full = gl.allocate_shared_memory(gl.int64, [1], gfx1250.mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [1], gfx1250.mbarrier.MBarrierLayout())
    gfx1250.mbarrier.init(full, 4)
    gfx1250.mbarrier.init(empty, 128)
    own = x + gl.program_id(0) * steps * 256
    gl.warp_specialize(
        [(consume, (y, staged, full, empty, steps, RELEASES_EARLY)), (produce, (own, staged, full, empty, steps))], [4]
    )


def test_warp_specialization_and_a_buffer_released_too_early():
    x, y = (torch.arange(3 * 88 * 32.0) % 97).reshape(3, 88, 32), torch.zeros(3, 32)
    with emulate("gfx1250") as run:
        specialized_sum[(3,)](x, y, 11, False)
        assert torch.equal(y, x.sum(1))
        with pytest.raises(Fault, match="lds-race"):
            specialized_sum[(3,)](x, y, 11, True)
    assert "s_barrier_join" in run.launches[0].counts.opcodes


@gluon.jit
def downcast(x, scales, codes, LANES: gl.constexpr, FORMAT: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 32], [LANES, 1], [4, 1], [1, 0])
    SCALES: gl.constexpr = gl.BlockedLayout([1, 1], [LANES, 1], [4, 1], [1, 0])
    values = gl.load(x + gl.program_id(0) * 8192 + offsets(256, 32, LAYOUT))
    exponents = gl.load(scales + gl.program_id(0) * 256 + offsets(256, 1, SCALES))
    if LANES == 64:
        narrow = cdna4.scaled_downcast(values, exponents, FORMAT, axis=1)
    else:
        narrow = gfx1250.scaled_downcast(values, exponents, FORMAT, axis=1)
    at = gl.program_id(0) * narrow.numel + offsets(256, narrow.shape[1], narrow.type.layout)
    gl.store(codes + at, narrow.to(gl.uint8, bitcast=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_hardware_fp4_conversion_of_every_bfloat16(target, dtype):
    x = torch.arange(65536).short().view(torch.bfloat16).nan_to_num(0, torch.inf, -torch.inf).reshape(-1, 32)
    exponents = (x[:, 0].view(torch.int16) >> 7 & 255) + torch.arange(2048) % 7 - 3
    scales, codes = exponents.clamp(0, 254).to(torch.uint8), torch.zeros(2048, 16, dtype=torch.uint8)
    with emulate(target) as run:
        downcast[(8,)](x.to(dtype), scales, codes, 64 if target == "gfx950" else 32, "e2m1")
    assert any("_fp4_" in opcode for opcode in run.launches[0].counts.opcodes)
    quotients = x.double().numpy() / np.exp2(scales.numpy() - 127.0)[:, None]
    even_first = np.array([0, 1, 2, 4, 0.5, 1.5, 3, 6])
    nearest = even_first[np.abs(np.minimum(np.abs(quotients), 8)[..., None] - even_first).argmin(axis=-1)]
    values = fp4_values(codes.numpy())
    np.testing.assert_array_equal(np.abs(values), nearest)
    np.testing.assert_array_equal(np.signbit(values), np.signbit(quotients))


@gluon.jit
def upcast(codes, scales, y, LANES: gl.constexpr, PER_LANE: gl.constexpr, ACROSS: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, PER_LANE], [LANES // ACROSS, ACROSS], [4, 1], [0, 1])
    packed = gl.load(codes + offsets(256, 64, LAYOUT))
    if LANES == 64:
        SCALES: gl.constexpr = cdna4.get_scaled_upcast_fp4_scale_layout(packed, 32, gl.bfloat16, 1)
        wide = cdna4.scaled_upcast(packed, gl.load(scales + offsets(256, 4, SCALES)), gl.bfloat16, 1)
    else:
        SCALES: gl.constexpr = gfx1250.get_scaled_upcast_fp4_scale_layout(packed, 32, gl.bfloat16, 1)
        wide = gfx1250.scaled_upcast(packed, gl.load(scales + offsets(256, 4, SCALES)), gl.bfloat16, 1)
    gl.store(y + offsets(256, 128, wide.type.layout), wide)


@pytest.mark.parametrize(("per_lane", "across"), [(64, 1), (8, 2), (16, 2)])
def test_hardware_fp4_expansion(target, per_lane, across):
    random = np.random.default_rng(0)
    codes, scales = random.integers(0, 256, (256, 64), np.uint8), random.integers(100, 150, (256, 4), np.uint8)
    y, lanes = torch.zeros(256, 128, dtype=torch.bfloat16), 64 if target == "gfx950" else 32
    with emulate(target):
        upcast[(1,)](torch.from_numpy(codes), torch.from_numpy(scales), y, lanes, per_lane, across)
    np.testing.assert_array_equal(y.double(), fp4_values(codes) * np.exp2(scales - 127.0).repeat(32, axis=1))


@gluon.jit
def fp4_product(a, a_scales, b, b_scales, c, SIDE: gl.constexpr, BLOCK: gl.constexpr):
    RESULT: gl.constexpr = gl.amd.AMDWMMALayout(3, True, [[0, 1], [1, 0]], [], [SIDE, 16, 128])
    PACKED: gl.constexpr = gl.amd.AMDWMMALayout(3, True, [[0, 1], [1, 0]], [], [SIDE, 16, 64])
    A: gl.constexpr = gl.DotOperandLayout(0, PACKED, 16)
    B: gl.constexpr = gl.DotOperandLayout(1, PACKED, 16)
    BLOCKS: gl.constexpr = 256 // BLOCK
    x_scales = gl.load(a_scales + offsets(128, BLOCKS, gfx1250.get_wmma_scale_layout(A, [128, BLOCKS], BLOCK)))
    y_scales = gl.load(b_scales + offsets(128, BLOCKS, gfx1250.get_wmma_scale_layout(B, [128, BLOCKS], BLOCK)))
    x, y = gl.load(a + offsets(128, 128, A)), gl.load(b + offsets(128, 128, B))
    total = gfx1250.wmma_scaled(x, x_scales, "e2m1", y, y_scales, "e2m1", gl.zeros([128, 128], gl.float32, RESULT))
    gl.store(c + offsets(128, 128, RESULT), total)


@pytest.mark.parametrize(("side", "block"), [(32, 32), (16, 16)])
def test_the_32_row_wmma_and_blocks_of_16(side, block):
    random, c = np.random.default_rng(0), torch.zeros(128, 128)
    a, b = random.integers(0, 256, (2, 128, 128), np.uint8)
    a_scales, b_scales = random.integers(126, 129, (2, 128, 256 // block), np.uint8)
    with emulate("gfx1250") as run:
        fp4_product[(1,)](*map(torch.from_numpy, (a, a_scales, b.T.copy(), b_scales)), c, side, block)
    x, y = (fp4_values(m) * np.exp2(s - 127.0).repeat(block, axis=1) for m, s in ((a, a_scales), (b, b_scales)))
    np.testing.assert_array_equal(c, x @ y.T)
    assert ("scale_f32_32x16x128_f4" if side == 32 else "v_wmma_scale16") in run.launches[0].assembly
