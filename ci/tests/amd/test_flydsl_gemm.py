"""The FlyDSL GEMMs are right in every config, at every edge, and with every epilogue."""

import itertools
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import narrowgemm as ng
from harness import checked_gemm, exact_operand, gemm_problem, guarded_operand, on, random_operand
from narrowgemm._dispatch.settings import Settings
from narrowgemm._ops.library import forget_calls
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import journal
from narrowgemm_flydsl import planning
from narrowgemm_flydsl.configs import shipped
from narrowgemm_flydsl.records import BACKEND
from narrowgemm_formats import LAYOUTS

KERNELS = {kernel.name: kernel for kernel in BACKEND.kernels}
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
GOLDEN = Path(__file__).parents[2] / "golden"
ONE_PER_TARGET = "flydsl.gfx950.a8w4", "flydsl.gfx1250.a8w8"
M, N, K = 35, 136, 800


def case(kernel, *values, exhaustive=False):
    """Parameters `machine`, `kernel` and any others."""
    [machine] = on(kernel.pair.target).args[1]
    marks = [*machine.marks, *[pytest.mark.exhaustive] * exhaustive]
    return pytest.param(*machine.values, kernel, *values, marks=marks, id="-".join(map(str, (kernel.name, *values))))


def sampled(names, options, count, applies=lambda kernel: True):
    """Every kernel with each of `options(kernel)`, of which a seeded `count` on each target run by default."""
    cases = []
    for target, kernels in itertools.groupby(filter(applies, KERNELS.values()), lambda kernel: kernel.pair.target):
        every = [(kernel, *option) for kernel in kernels for option in options(kernel)]
        chosen = random.Random(f"{target} {names} {count}").sample(every, count)
        cases += [case(*values, exhaustive=values not in chosen) for values in every]
    return pytest.mark.parametrize(("machine", "kernel", *names), cases, indirect=["machine"])


def each(*names, in_ci=KERNELS):
    cases = [case(KERNELS[name], exhaustive=name not in in_ci) for name in names or KERNELS]
    return pytest.mark.parametrize(("machine", "kernel"), cases, indirect=["machine"])


def configs(kernel):
    return [(config,) for config in shipped(kernel.pair)]


def smallest(kernel, splits=1):
    return replace(shipped(kernel.pair)[0], splits=splits)


def partitioned(kernel):
    return [config for config in shipped(kernel.pair) if config.waves_k > 1]


def in_poisoned_layout(q, layout):
    """AITER leaves the padding of scales uninitialized, so here it holds the NaN byte."""
    tiling, packed = LAYOUTS[layout].scale, in_layout(q, layout)
    if tiling is None:
        return guarded_operand(packed)
    scale = replace(tiling, fill=255).shuffle(q.scale)
    return guarded_operand(ng.QTensor.from_parts(packed.data, scale, q.format, layout=layout, shape=q.shape))


def for_kernel(kernel, a, w):
    return in_poisoned_layout(a, kernel.pair.a_layout), in_poisoned_layout(w, kernel.pair.w_layout)


def plain_operands(machine, kernel, m=M, n=N, k=K, make=random_operand):
    return make(kernel.pair.a, (m, k), machine.device), make(kernel.pair.w, (n, k), machine.device)


def check_shape(machine, kernel, config, m, n, k, out_dtype=torch.float32):
    a, w = for_kernel(kernel, *plain_operands(machine, kernel, m, n, k))
    checked_gemm(kernel.name, a, w, config=config, out_dtype=out_dtype)


def k_step(kernel):
    return 16 if kernel.pair.w == "fp8_row" else 32


@pytest.mark.older_amd
@sampled(["config"], configs, 2)
def test_both_sides_of_every_edge(machine, kernel, config):
    m, n, k, step = config.m, config.n, config.k, k_step(kernel)
    for shape in ((1, n + 8, k - step), (m - 1, n - 1, k + step), (m, n, k), (m + 1, n + 1, (config.buffers + 1) * k)):
        check_shape(machine, kernel, config, *shape)
    check_shape(machine, kernel, config, m + 1, n - 8, 2 * k, torch.bfloat16)


@sampled(["config"], configs, 1)
def test_every_k_tail_and_every_depth_of_the_pipeline(machine, kernel, config):
    depths = range(2 * config.buffers * config.waves_k + 2)
    for tiles, tail in zip(itertools.cycle(range(3)), range(k_step(kernel), config.k, k_step(kernel))):
        check_shape(machine, kernel, config, 19, 40, tiles * config.k + tail)
    for tiles in depths[1:]:
        check_shape(machine, kernel, config, 19, 40, tiles * config.k)
    check_shape(machine, kernel, config, 19, 40, depths[-1] * config.k + k_step(kernel))


@sampled(["config"], configs, 1)
def test_splits_are_exact_on_small_integers_even_when_they_outnumber_the_tiles(machine, kernel, config):
    for splits, k in ((2, 4 * config.k + 96), (4, 7 * config.k), (16, 5 * config.k + 32), (8, config.k)):
        a, w = plain_operands(machine, kernel, 5, config.n + 3, k, exact_operand)
        split = replace(config, splits=splits)
        y = checked_gemm(kernel.name, *for_kernel(kernel, a, w), config=split, out_dtype=torch.float32)
        assert torch.equal(y.double(), ng.dequantize(a).double() @ ng.dequantize(w).double().T)


@each(in_ci=ONE_PER_TARGET)
def test_tiles_are_dealt_to_workgroups_once_each(machine, kernel):
    config = smallest(kernel)
    check_shape(machine, kernel, config, 6 * config.m + 1, 3 * config.n, config.k)


def epilogues(kernel):
    biases = itertools.cycle([*FLOATS, None, torch.bfloat16])
    largest = max(shipped(kernel.pair), key=lambda config: config.m * config.n)
    for config in (smallest(kernel), smallest(kernel, splits=2), largest, *partitioned(kernel)[:1]):
        for out_dtype, activation in itertools.product(FLOATS, (None, "relu", "silu", "gelu_tanh")):
            yield config, out_dtype, activation, next(biases)


@sampled(["config", "out_dtype", "activation", "bias_dtype"], epilogues, 2)
def test_epilogues_keep_a_nan_to_its_row_and_column(machine, kernel, config, out_dtype, activation, bias_dtype):
    a, w = plain_operands(machine, kernel)
    for operand, row in ((a, 3), (w, 7)):
        if operand.format.scale == "e8m0":
            operand.scale.sub_(4)[row, 2] = 255
        else:
            operand.scale.mul_(0.06)[row] = float("nan")
    bias = bias_dtype and guarded_operand(torch.randn(N).to(machine.device, bias_dtype), "stepped")
    options = {"bias": bias, "activation": activation, "out_dtype": out_dtype}
    y = checked_gemm(kernel.name, *for_kernel(kernel, a, w), config=config, **options).cpu()
    assert torch.equal(y.isnan(), (torch.arange(M) == 3)[:, None] | (torch.arange(N) == 7))


@pytest.mark.older_amd
@each()
def test_matches_the_peers_golden_product(machine, kernel):
    golden = {name: torch.from_numpy(array) for name, array in np.load(GOLDEN / "gemm.npz").items()}
    a, w = (
        ng.QTensor.from_parts(golden[name], golden[f"{name}_scale"], format).to(machine.device)
        for format, side in ((kernel.pair.a, "a"), (kernel.pair.w, "w"))
        for name in [f"{format.name.removesuffix('_row')}_{side}"]
    )
    name = {"a8w8": "fp8", "a8w4": "a8w4_mx"}.get(short := kernel.name.split(".")[-1], short)
    bias = golden["bias"].flatten().to(machine.device) if name == "fp8" else None
    y = checked_gemm(kernel.name, *for_kernel(kernel, a, w), bias=bias, out_dtype=torch.float32)
    expected = golden[f"{name}_out"]
    torch.testing.assert_close(y.cpu(), expected, rtol=0, atol=1e-6 * float(expected.abs().max()))


@each("flydsl.gfx950.a8w4", "flydsl.gfx1250.a8w4")
def test_reads_the_bytes_that_aiter_shuffled(machine, kernel):
    golden = {name: torch.from_numpy(array) for name, array in np.load(GOLDEN / "shuffle.npz").items()}
    shuffled_scale = golden["scale_gfx950" if machine.target == "gfx950" else "scale_gfx1250_32x4"]
    # The golden scales are random bytes for twice as many columns as the weight has.
    data = torch.cat([golden["w_16x16"].view(4, -1)] * 2, dim=1)
    w = ng.QTensor.from_parts(data, shuffled_scale % 8 + 124, "mxfp4", layout=kernel.pair.w_layout, shape=(64, 512))
    plain = ng.QTensor.from_parts(golden["w"].repeat(1, 2), golden["scale"] % 8 + 124, "mxfp4")
    picked = torch.randperm(512)[:M]
    with ng.use(backend="reference"):
        a = ng.quantize(torch.eye(512)[picked], "mxfp8")
    y = checked_gemm(kernel.name, a.to(machine.device), w.to(machine.device), out_dtype=torch.float32)
    assert torch.equal(y.cpu(), ng.dequantize(plain).T[picked])


@each(in_ci=ONE_PER_TARGET)
def test_any_strides_for_scales_and_output_and_padded_rows_of_a(machine, kernel):
    a, w = plain_operands(machine, kernel)
    w = in_poisoned_layout(w, kernel.pair.w_layout)
    for arrangement in ("padded", "shifted", "transposed", "stepped"):
        data, scale = guarded_operand(a.data, "padded"), guarded_operand(a.scale, arrangement)
        if w.format == "fp8_row":
            w_scale = guarded_operand(w.scale, arrangement)
            w = ng.QTensor.from_parts(w.data, w_scale, w.format, layout=w.layout, shape=w.shape)
        strided = ng.QTensor.from_parts(data, scale, a.format)
        checked_gemm(kernel.name, strided, w, config=smallest(kernel), out_arrangement=arrangement)


@each("flydsl.gfx1250.a8w8")
@pytest.mark.parametrize("path", ["registers", "tdm"])
def test_row_scales_may_be_one_value_expanded_or_far_apart(machine, kernel, path):
    a, w = for_kernel(kernel, *plain_operands(machine, kernel))
    for scale in (guarded_operand(a.scale[:1]).expand(M, 1), guarded_operand(a.scale, "padded")):
        strided, config = ng.QTensor.from_parts(a.data, scale, a.format), replace(smallest(kernel), row_scales=path)
        checked_gemm(kernel.name, strided, w, config=config)


@each("flydsl.gfx950.a8w4", "flydsl.gfx1250.a8w8", "flydsl.gfx1250.a4w4", in_ci=ONE_PER_TARGET)
@pytest.mark.parametrize("splits", [1, 2])
def test_batches_with_a_bias_each_and_either_operand_shared(machine, kernel, splits):
    for a_batch, w_batch in ((3, 3), (1, 3), (3, 1)):
        a = random_operand(kernel.pair.a, (a_batch, 5, K), machine.device)
        w = in_layout(random_operand(kernel.pair.w, (w_batch, 24, K), machine.device), kernel.pair.w_layout)
        bias = torch.randn(w_batch, 24).to(machine.device).squeeze(0)
        for layout in kernel.activation_layouts:
            checked_gemm(kernel.name, in_layout(a, layout), w, config=smallest(kernel, splits), bias=bias)


@sampled(["k"], lambda _: [(768,), (800,), (896,), (1024,), (1056,)], 1)
def test_batch_invariant_rows_keep_their_bits_in_every_config_offered(machine, kernel, k):
    a, w = plain_operands(machine, kernel, k=k)
    w, options = in_layout(w, kernel.pair.w_layout), {"out_dtype": torch.float32, "batch_invariant": True}
    whole = checked_gemm(kernel.name, a, w, **options)
    part = ng.QTensor.from_parts(a.data[17:20], a.scale[17:20], a.format)
    offered = {
        frozenset(kernel.configs(gemm_problem(machine.target, a.format, w.format, m, N, k, batch_invariant=True)))
        for m in (1, M, 10_000)
    }
    assert len(offered) == 1
    for config in {config.k: config for config in sorted(offered.pop(), key=lambda config: -config.m)}.values():
        assert config.splits == 1
        assert torch.equal(checked_gemm(kernel.name, part, w, config=config, **options), whole[17:20])


@each(*ONE_PER_TARGET)
def test_batch_invariant_bits_do_not_depend_on_where_the_rows_lie(machine, kernel):
    a, w = plain_operands(machine, kernel, k=1024)
    w, options = in_layout(w, kernel.pair.w_layout), {"out_dtype": torch.float32, "batch_invariant": True}
    whole = checked_gemm(kernel.name, a, w, **options)
    for arrangement in ("shifted", "stepped", "transposed"):
        moved = ng.QTensor.from_parts(*(guarded_operand(part, arrangement) for part in (a.data, a.scale)), a.format)
        assert torch.equal(checked_gemm(kernel.name, moved, w, out_arrangement=arrangement, **options), whole)
    repeated = ng.QTensor.from_parts(a.data[:1].expand(3, -1), a.scale[:1].expand(3, -1), a.format)
    assert torch.equal(checked_gemm(kernel.name, repeated, w, **options), whole[:1].expand(3, -1))


@each(*ONE_PER_TARGET)
def test_a_problem_too_large_for_one_grid_is_taken_in_pieces(machine, kernel, monkeypatch, request):
    monkeypatch.setattr(planning, "MOST_ROWS", 32)
    monkeypatch.setattr(planning, "MOST_MATRICES", 2)
    request.addfinalizer(forget_calls)
    a = random_operand(kernel.pair.a, (3, M, K), machine.device)
    w = in_layout(random_operand(kernel.pair.w, (3, 21, K), machine.device), kernel.pair.w_layout)
    for layout in kernel.activation_layouts:
        with journal() as ran:
            bias = torch.randn(3, 21).to(machine.device)
            checked_gemm(kernel.name, in_layout(a, layout), w, config=smallest(kernel), bias=bias)
        assert len(ran[0].plan.launches) == 4 * (2 + (layout != kernel.pair.a_layout))


def reading_plain_scales(kernel):
    most_rows, least_k = (128, 256) if kernel.pair.target == "gfx950" else (64, 512)
    return [(config,) for config in shipped(kernel.pair) if config.m <= most_rows and config.k >= least_k]


@pytest.mark.older_amd
@sampled(["config"], reading_plain_scales, 1, lambda kernel: kernel.pair.a.scale == "e8m0")
def test_plain_scales_are_read_in_place(machine, kernel, config):
    step = 128 if kernel.pair.target == "gfx950" else config.k
    for m, k in ((3, step), (config.m + 17, 11 * step)):
        a, w = plain_operands(machine, kernel, m, 40, k)
        with journal() as ran:
            checked_gemm(kernel.name, guarded_operand(a), in_poisoned_layout(w, kernel.pair.w_layout), config=config)
        assert len(ran[0].plan.launches) == 1


@each("flydsl.gfx950.a8w4_row", "flydsl.gfx1250.a8w4_row", "flydsl.gfx1250.a8w8")
def test_a_scale_for_the_whole_tensor_serves_every_row(machine, kernel):
    w_format = "fp8_tensor" if kernel.pair.w == "fp8_row" else kernel.pair.w
    a, w = random_operand("fp8_tensor", (M, K), machine.device), random_operand(w_format, (N, K), machine.device)
    w = guarded_operand(in_layout(w, kernel.pair.w_layout))
    for config in shipped(kernel.pair)[: 1 + (w_format == "fp8_tensor")]:
        checked_gemm(kernel.name, guarded_operand(a), w, config=config, out_dtype=torch.float32)


@pytest.mark.older_amd
@each("flydsl.gfx1250.a8w8", "flydsl.gfx1250.a4w4")
def test_the_first_steppings_instruction_gives_the_same_products(machine, kernel, monkeypatch, request):
    target_for = Settings.target_for

    def first_stepping(settings, device):
        return target_for(settings, device)._replace(first_stepping=True)

    monkeypatch.setattr(Settings, "target_for", first_stepping)
    request.addfinalizer(forget_calls)
    with journal() as ran:
        check_shape(machine, kernel, smallest(kernel), M + 1, N, K)
    assert "v_wmma_scale_f32_16x16x128_f8f6f4" in ran[-1].plan.launches[0].assembly()
