"""Everyday Triton kernels give torch's answer."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from narrowgemm_emulator import Fault, emulate


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    at, inside = tl.program_id(0) * n + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    values = tl.load(x + at, inside, -float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(y + at, powers / tl.sum(powers), inside)


def test_softmax(target):
    x, y = torch.randn(5, 781) * 4, torch.zeros(5, 781)
    with emulate(target):
        softmax[(5,)](x, y, 781, 1024)
    torch.testing.assert_close(y, x.softmax(1), rtol=1e-5, atol=0)


@triton.jit
def layer_norm(x, weight, y, n, epsilon, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    values = tl.load(x + at, inside, 0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values) / n, 0)
    scale = 1 / tl.sqrt(tl.sum(centred * centred) / n + epsilon)
    tl.store(y + at, (centred * scale).to(y.dtype.element_ty) * tl.load(weight + columns, inside), inside)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_layer_norm(target, dtype):
    x, weight, y = torch.randn(4, 1008).to(dtype), torch.randn(1008).to(dtype), torch.zeros(4, 1008, dtype=dtype)
    with emulate(target):
        layer_norm[(4,)](x, weight, y, 1008, 1e-5, 1024)
    torch.testing.assert_close(y, torch.nn.functional.layer_norm(x.float(), [1008]).to(dtype) * weight)


@triton.jit
def scan_and_sort(x, sums, ordered, best, histogram):
    at = tl.arange(0, 512)
    values = tl.load(x + at)
    tl.store(sums + at, tl.cumsum(values))
    tl.store(ordered + at, tl.sort(values))
    tl.store(best, tl.argmax(values, 0))
    tl.store(histogram + tl.arange(0, 64), tl.histogram(values & 63, 64))


def test_scan_sort_argmax_and_histogram(target):
    x = torch.randint(-9999, 9999, (512,), dtype=torch.int32)
    sums, ordered, best, histogram = (torch.zeros(n, dtype=torch.int32) for n in (512, 512, 1, 64))
    with emulate(target):
        scan_and_sort[(1,)](x, sums, ordered, best, histogram)
    assert sums.tolist() == x.cumsum(0).tolist()
    assert ordered.tolist() == sorted(x.tolist())
    assert best == x.argmax()
    assert histogram.tolist() == torch.bincount(x & 63, minlength=64).tolist()


@triton.jit
def atomics(x, keys, sums, halves, peaks, bits, counter, tickets):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    values, key = tl.load(x + at), tl.load(keys + at)
    tl.atomic_add(sums + key, values)
    tl.atomic_add(halves + key, values.to(tl.float16))
    tl.atomic_max(peaks + key, values)
    tl.atomic_xor(bits + key, at.to(tl.int64) << 30)
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))


def test_atomics(target):
    x, keys = torch.randint(-8, 9, (1024,)).float(), torch.randint(0, 16, (1024,))
    sums, halves, peaks = torch.zeros(16), torch.zeros(16).half(), torch.full((16,), -99.0)
    bits, counter, tickets = torch.zeros(16).long(), torch.zeros(1).int(), torch.zeros(4).int()
    with emulate(target):
        atomics[(4,)](x, keys, sums, halves, peaks, bits, counter, tickets)
    expected_bits = [0] * 16
    for at, key in enumerate(keys.tolist()):
        expected_bits[key] ^= at << 30
    assert sums.tolist() == halves.tolist() == torch.zeros(16).index_add(0, keys, x).tolist()
    assert peaks.tolist() == [x[keys == key].max() for key in range(16)]
    assert bits.tolist() == expected_bits
    assert (counter.item(), sorted(tickets.tolist())) == (4, [0, 1, 2, 3])


@triton.jit
def locked_sum(x, total, lock):
    at = tl.arange(0, 256)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + at, tl.load(total + at) + tl.load(x + tl.program_id(0) * 256 + at))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_workgroups_take_turns_under_a_lock(target):
    x, total = torch.randint(0, 99, (5, 256)), torch.zeros(256).long()
    with emulate(target):
        locked_sum[(5,)](x, total, torch.zeros(1).int())
    assert torch.equal(total, x.sum(0))


@triton.jit
def relay(totals, flags, POLICY: tl.constexpr):
    turn, at = tl.program_id(0), tl.arange(0, 256)
    total = at
    if turn > 0:
        while tl.load(flags + turn - 1, cache_modifier=".cv", volatile=True) == 0:
            pass
        total += tl.load(totals + (turn - 1) * 256 + at)
    tl.store(totals + turn * 256 + at, total)
    tl.debug_barrier()
    tl.store(flags + turn, 1, cache_modifier=POLICY)


def test_workgroups_hand_over_through_a_flag(target):
    totals = torch.zeros(4, 256).int()
    with emulate(target):
        relay[(4,)](totals, torch.zeros(4).int(), ".wt")
        assert totals.tolist() == [[turn * at for at in range(256)] for turn in range(1, 5)]
        with pytest.raises(Fault, match="global-race"):
            relay[(4,)](totals, torch.zeros(4).int(), "")


@triton.jit
def divide(a, b, quotients, remainders):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    x, y = tl.load(a + at), tl.load(b + at)
    tl.store(quotients + at, x // y)
    tl.store(remainders + at, x % tl.load(b + tl.program_id(0)))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_integer_division(target, dtype):
    info = torch.iinfo(dtype)
    a, b = (torch.randint(info.min + 1, info.max, (4096,)) >> torch.randint(0, info.bits, (4096,)) for _ in "ab")
    a, b = a.to(dtype), torch.where(b == 0, 1, b).to(dtype)
    quotients, remainders = torch.zeros_like(a), torch.zeros_like(a)
    with emulate(target):
        divide[(16,)](a, b, quotients, remainders)
    assert torch.equal(quotients, torch.div(a, b, rounding_mode="trunc"))
    assert torch.equal(remainders, torch.fmod(a, b[:16].repeat_interleave(256)))


@triton.jit
def divide_and_root(a, b, quotients, roots):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    x, y = tl.load(a + at), tl.load(b + at)
    if x.dtype == tl.float32:
        tl.store(quotients + at, tl.div_rn(x, y))
        tl.store(roots + at, tl.sqrt_rn(x))
    else:
        tl.store(quotients + at, x / y)
        tl.store(roots + at, tl.sqrt(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_float_division_and_root_round_correctly_on_any_bits(target, dtype):
    info = torch.finfo(dtype)
    edges = torch.tensor([0, -0.0, 1, info.max, info.tiny, info.tiny / 64, -torch.inf, torch.nan], dtype=dtype)
    a, b = (torch.randint(0, 256, (65536 * dtype.itemsize,), dtype=torch.uint8).view(dtype) for _ in "ab")
    a[:64], b[:64] = torch.cartesian_prod(edges, edges).T
    quotients, roots = torch.zeros_like(a), torch.zeros_like(a)
    with emulate(target):
        divide_and_root[(256,)](a, b, quotients, roots)
    torch.testing.assert_close(quotients, a / b, rtol=0, atol=0, equal_nan=True)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(roots.numpy(), np.sqrt(a.numpy()))


@triton.jit
def functions(x, y):
    at = tl.arange(0, 256)
    value = tl.load(x + at)
    results = (
        tl.log(tl.abs(value)),
        tl.sin(value),
        tl.cos(value),
        tl.erf(value),
        tl.rsqrt(tl.abs(value)),
        tl.sigmoid(value),
        libdevice.tanh(value),
        tl.floor(value),
        tl.clamp(value, -1, 2),
    )
    for row in tl.static_range(len(results)):
        tl.store(y + row * 256 + at, results[row])


def test_math_functions(target):
    x, y = torch.randn(256) * 5, torch.zeros(9, 256)
    with emulate(target):
        functions[(1,)](x, y)
    expected = [x.abs().log(), x.sin(), x.cos(), x.erf(), x.abs().rsqrt(), x.sigmoid(), x.tanh(), x.floor()]
    torch.testing.assert_close(y, torch.stack([*expected, x.clamp(-1, 2)]), rtol=2e-6, atol=1e-7)


@triton.jit
def cast(x, y):
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(y + at, tl.load(x + at).to(y.dtype.element_ty))


@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_casts_of_every_16_bit_value(target, wide, narrow):
    x = torch.arange(65536).short().view(torch.float16 if wide == torch.float16 else torch.bfloat16).to(wide)
    x = torch.where(x.isinf(), 0, x)
    codes, back = torch.zeros(65536, dtype=narrow), torch.zeros_like(x)
    with emulate(target):
        cast[(32,)](x, codes)
        cast[(32,)](codes, back)
    largest = torch.finfo(narrow).max
    expected = x.float().clamp(-largest, largest).to(narrow)
    assert torch.equal(codes.view(torch.uint8)[~x.isnan()], expected.view(torch.uint8)[~x.isnan()])
    torch.testing.assert_close(back, expected.to(wide), rtol=0, atol=0, equal_nan=True)


@triton.jit
def recurrence(x, y, steps):
    at = tl.arange(0, 1024 * 64)
    older, newer = tl.load(x + at), tl.load(y + at)
    for _ in range(steps):
        older, newer = newer, older + newer
    tl.store(y + at, newer)


def test_a_kernel_that_spills(target):
    x, y = torch.randint(0, 99, (2, 1024 * 64), dtype=torch.int32)
    expected = 2 * x + 3 * y
    with emulate(target) as run:
        recurrence[(1,)](x, y, 3, num_warps=16 if target == "gfx950" else 32, waves_per_eu=8)
    assert torch.equal(y, expected)
    assert any(re.match("scratch_load", opcode) for opcode in run.launches[0].counts.opcodes)


@triton.jit
def coordinates(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    place = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.store(out + place, tl.num_programs(2) * 1000 + z * 100 + y * 10 + x)


def test_three_dimensional_grid(target):
    out = torch.zeros(4, 3, 5, dtype=torch.int32)
    with emulate(target):
        coordinates[5, 3, 4](out)
    assert out.tolist() == [[[4000 + z * 100 + y * 10 + x for x in range(5)] for y in range(3)] for z in range(4)]


@triton.jit
def collatz(starts, lengths):
    value, length = tl.load(starts + tl.program_id(0)), 0
    while value != 1:
        if value % 2 == 0:
            value //= 2
        else:
            value = 3 * value + 1
        length += 1
    tl.store(lengths + tl.program_id(0), length)


def test_workgroups_that_branch_apart(target):
    starts, lengths = torch.tensor([1, 2, 3, 6, 7, 27, 97]), torch.zeros(7, dtype=torch.int32)
    with emulate(target):
        collatz[(7,)](starts, lengths)
    assert lengths.tolist() == [0, 1, 7, 8, 16, 111, 118]


@triton.jit
def double_tiles(source, y, rows, columns, batches: tl.constexpr):
    if batches:
        destination = tl.make_tensor_descriptor(y, [batches, rows, columns], [rows * columns, columns, 1], [2, 16, 32])
        at = [0, tl.program_id(0) * 16, tl.program_id(1) * 32]
    else:
        destination = tl.make_tensor_descriptor(y, [rows, columns], [columns, 1], [16, 32])
        at = [tl.program_id(0) * 16, tl.program_id(1) * 32]
    destination.store(at, source.load(at) * 2)


@pytest.mark.parametrize("batches", [0, 2])
def test_host_and_device_descriptors_at_ragged_edges(target, batches):
    leading = [batches] * bool(batches)
    x, y = torch.randn(*leading, 37, 64), torch.zeros(*leading, 37, 48)
    with emulate(target) as run:
        double_tiles[3, 2](TensorDescriptor(x, y.shape, x.stride(), [*leading, 16, 32]), y, 37, 48, batches)
    assert torch.equal(y, 2 * x[..., :48])
    assert ("tensor_load_to_lds" in run.launches[0].counts.opcodes) == (target == "gfx1250")
