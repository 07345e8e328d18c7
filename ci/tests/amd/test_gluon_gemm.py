"""The Gluon GEMMs for gfx950 and gfx1250 are right, in bounds and lean, in every config."""

import itertools
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import narrowgemm as ng
from counts import count
from counts.gluon_cases import CASES, Case, first_case
from counts.gluon_lean import AITER_OTHER_PER_MFLOP, MOST_OTHER_PER_MFLOP, MOST_VECTOR_PER_32_MFMAS, check_lean
from harness import checked_gemm, guarded_operand, on, random_operand
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import pin
from narrowgemm_emulator import emulate
from narrowgemm_formats import TILINGS
from narrowgemm_gluon.amd.tiles import Config
from narrowgemm_triton.toolchain import triton_rejects

BOTH = on("gfx950", "gfx1250")
GOLDEN = Path(__file__).parents[2] / "golden" / "gemm.npz"
EPILOGUES = [
    (torch.bfloat16, None, None),
    (torch.bfloat16, torch.bfloat16, "gelu_tanh"),
    (torch.float16, torch.float32, "silu"),
    (torch.float32, torch.float16, "relu"),
]
IN_CI = {"gluon.gfx950.a8w8": (256, 256), "gluon.gfx950.group": (256, 128), "gluon.gfx1250.a8w8": (128, 128)}
KNOWN_MISSES = {
    # An exact product takes a multiply-add for each accumulator and group. AITER rounds the scaled weights.
    ("gfx950-a16w4-bfloat16-int4:bfloat16:1x32-plain-gfx950_group", 1): 530,
    # With the epilogues that these draw, the compiler scatters their accumulators over the register banks.
    ("gfx1250-a8w8-int8_tensor-int8_row-plain-plain", 1): 31.5,
    ("gfx1250-a8w8-bf8_tensor-bf8_row-plain-aiter_16x16", 3): 28.9,
}


def run_small(case, a, w, splits=1, **options):
    """On the smallest tile and with float32 output, which many tests share so that little is compiled."""
    options = {"out_dtype": torch.float32} | options
    return checked_gemm(case.name, a, w, config=Config(case.tiles()[0], splits), **options)


def small_tile(case, decodes, **options):
    return next(tile for tile in case.tiles(**options) if tile.decodes == decodes)


def each(*modes, exhaustive=()):
    modes += tuple(pytest.param(mode, marks=pytest.mark.exhaustive) for mode in exhaustive)
    return lambda test: BOTH(pytest.mark.parametrize("mode", modes)(test))


BOTH_LOOPS = pytest.mark.parametrize(
    "decodes", [True, pytest.param(False, marks=pytest.mark.exhaustive)], ids=["decode", "prefill"]
)


def every_config():
    """Every case on every tile, and a split K for each case and each tile.

    On both compilers, CI takes a seeded split of each kernel, and the prefill tiles of `IN_CI`.
    """
    draw = random.Random(0)
    for name, group in itertools.groupby(CASES, lambda case: case.name):
        cases = list(group)
        tiles = cases[0].tiles()
        whole = [(case, Config(tile, 1, tile.m == 16)) for case in cases for tile in case.tiles()]
        turns = zip(range(max(len(cases), len(tiles))), itertools.cycle(cases))
        split = [(case, Config(case.tiles()[i % len(case.tiles())], 3)) for i, case in turns]
        prefill = [(cases[0], Config(tile)) for tile in tiles if (tile.m, tile.n) == IN_CI.get(name)]
        sample = [draw.choice(split[:3]), *prefill]
        for case, config in whole + split:
            marks = [pytest.mark.emulated, *[pytest.mark.exhaustive] * ((case, config) not in sample)]
            marks += [pytest.mark.older_amd] * ((case, config) in sample or (case, config) == whole[len(tiles) - 1])
            label = f"{case}-{config.tile.m}x{config.tile.n}x{config.tile.k}x{config.tile.stages}-{config.splits}"
            yield pytest.param(case, config, id=label, marks=marks)


def edge_shapes(case, config, draw):
    """M, N and K on both sides of a tile's edge, and every count of K tiles to beyond twice the pipeline's depth."""
    tile, past = config.tile, draw.choice((1, 16))  # rows of output are stored whole only if N is a multiple of 16
    if config.splits == 1:
        counts, length = range(1, 2 * tile.stages + 4), tile.k
    else:  # more splits than K tiles, a short last split, and splits longer than the pipeline
        counts, length = (2, 4, 3 * tile.stages + 4), 512  # a word of scales can cover so much
    sides = [(tile.m + 1, tile.n - past), (tile.m - 1, tile.n + past)]
    for k_tiles, (m, n) in zip(counts, itertools.chain(sides, itertools.repeat((3, 16 + past))), strict=False):
        yield m, n, k_tiles * length - draw.choice((0, case.k_multiple, length - case.k_multiple))
    yield tile.m, tile.n + past, counts[-1] * length
    yield 1, 2 * tile.n - past, counts[-2] * length + case.k_multiple


@pytest.mark.parametrize(("case", "config"), list(every_config()))
def test_every_config_is_right_and_lean(case, config):
    draw = random.Random(f"{case}{config}")
    out_dtype, bias_dtype, activation = draw.choice(EPILOGUES)
    for m, n, k in edge_shapes(case, config, draw):
        bias = bias_dtype and guarded_operand(torch.randn(n).to(bias_dtype))
        a, w = case.operands(m, n, k)
        with emulate(case.target) as run:
            checked_gemm(case.name, a, w, config=config, out_dtype=out_dtype, bias=bias, activation=activation)
        launches = [launch for launch in run.launches if launch.name != "realign"]
        assert [launch.name for launch in launches] == ["gemm", "reduce_splits"][: 1 + (config.splits > 1)]
    if triton_rejects("3.9.0"):  # the counts are held to their targets on the newest compiler
        return
    counts = check_lean(case, config.tile, launches[0]).counts
    if case.target == "gfx950":
        assert any(instruction.endswith(" nt lds") for instruction in counts.main_loop) == config.non_temporal
    else:
        assert any("TH_LOAD_NT" in instruction for instruction in counts.main_loop) == config.non_temporal
    if case == first_case("gfx950", "group") and config.tile == case.tiles()[-1]:
        assert 32 * counts.vector_instructions <= MOST_VECTOR_PER_32_MFMAS * counts.matrix_instructions
    if case.mode == "a8w8" and config.tile == case.tiles()[-1]:
        counted, target = counts.other_per_mflop, MOST_OTHER_PER_MFLOP[case.target]
        if target < counted <= KNOWN_MISSES.get((str(case), config.splits), 0):
            pytest.xfail(f"the results are right, but the main loop counts {counted:.1f} against {target}")
        assert counted <= target


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", [case for case in CASES if (case.target, case.pair) in AITER_OTHER_PER_MFLOP], ids=str)
def test_prefill_counts_no_more_than_aiters_kernel(case):
    problem = case.problem(8192, 8192, 8192)
    launch = case.kernel.plan(problem, case.kernel.configs(problem)[0]).launches[-1]
    counted = count(launch.compile(case.target).asm["amdgcn"]).other_per_mflop
    target = AITER_OTHER_PER_MFLOP[case.target, case.pair]
    if target < counted <= KNOWN_MISSES.get((str(case), 1), 0):
        pytest.xfail(f"the main loop counts {counted:.1f} against {target}")
    assert counted <= target


def other_operands():
    """Scale types and mixtures of layouts that the sweep does not have. CI takes one of each `group` kernel."""
    grouped = [
        ("int4:bfloat16:128x128", "int4:float16:1x128", "gfx950_group_scales", "gfx950_group_scales"),
        ("e4m3fn:e8m0:1x128", "e4m3fn:e8m0:128x128", "plain", "aiter_16x16"),
        ("e5m2:float16:1xall", "int4_group128", "plain", "gfx950_group"),
        ("fp8_block128", "e4m3fn:e8m0:1xall", "plain", "plain"),
    ]
    families = [[Case("gfx950", "group", *operands) for operands in grouped]]
    families.append([Case("gfx1250", "group", *grouped[1]), Case("gfx1250", "group", "int4:float16:1x128", "fp8_row")])
    for target in ("gfx950", "gfx1250"):
        tiled = f"aiter_{target}"
        layouts = [("plain", tiled), (f"{tiled}_scales", "aiter_16x16"), ("plain", f"{tiled}_scales")]
        families.append([Case(target, "mxfp4", "mxfp4", "mxfp4", *pair) for pair in layouts])
        families.append([Case(target, "a8w8", "e5m2:bfloat16:1xall", "e4m3fn:e8m0:1xall")])
        pairs = [(torch.float16, "mxfp4"), (torch.bfloat16, "mxfp4"), (torch.bfloat16, "int4:e4m3fn:1x64")]
        families.append([Case(target, "a16w4", *pair) for pair in pairs])
    for family in families:
        for case, tile in itertools.product(family, (0, -1)):
            in_ci = (case, case.mode, tile) == (family[0], "group", 0)
            marks = [pytest.mark.emulated, *[pytest.mark.exhaustive] * (not in_ci)]
            yield pytest.param(case, case.tiles()[tile], id=f"{case}-{case.tiles()[tile].m}", marks=marks)


@pytest.mark.parametrize(("case", "tile"), list(other_operands()))
def test_other_scale_types_and_mixed_layouts(case, tile):
    a, w = case.operands(tile.m + 3, 144, 5 * tile.k + 32)
    with emulate(case.target) as run:
        checked_gemm(case.name, a, w, config=Config(tile), out_dtype=torch.float32)
    check_lean(case, tile, run.launches[-1])


@BOTH
@BOTH_LOOPS
def test_block_scales_take_every_length_of_tail(machine, decodes):
    case = first_case(machine.target, "group")
    for tail in range(16, 129, 16):
        a, w = case.operands(5, 144, 128 * (3 + tail // 16 % 2) + tail, machine.device)
        checked_gemm(case.name, a, w, config=Config(small_tile(case, decodes)), out_dtype=torch.float32)


@each("a8w8", "mxfp4", "group")
def test_golden_products(machine, mode):
    vectors = {name: torch.from_numpy(array).to(machine.device) for name, array in np.load(GOLDEN).items()}
    products = {
        "a8w8": [("int8_out", "int8_a", "int8_row", "int8_w", "int8_w", "int8_row"),
                 ("fp8_out", "fp8_a", "fp8_row", "fp8_w", "fp8_w", "fp8_row")],
        "mxfp4": [("a4w4_out", "mxfp4_a", "mxfp4", "mxfp4_w", "mxfp4_w", "mxfp4")],
        "group": [("block_out", "block_a", "fp8_group128", "fp8_w", "block_w", "fp8_block128")],
    }  # fmt: skip
    case = first_case(machine.target, mode)
    for out, a_name, a_format, w_name, w_scale, w_format in products[mode]:
        a = ng.QTensor.from_parts(vectors[a_name], vectors[f"{a_name}_scale"], a_format)
        w = ng.QTensor.from_parts(vectors[w_name], vectors[f"{w_scale}_scale"], w_format)
        bias = vectors["bias"] if mode == "a8w8" else None
        y = run_small(case, in_layout(a, case.a_layout), in_layout(w, case.w_layout), bias=bias)
        torch.testing.assert_close(y, vectors[out], rtol=0, atol=1e-6 * vectors[out].abs().max().item())


@on("gfx950")
@pytest.mark.parametrize("side", ["a", "w"])
def test_every_int4_code_in_every_place(machine, side):
    case = Case("gfx950", "group", *("int4_group128", "fp8_row")[:: 1 if side == "a" else -1])
    data = ((torch.arange(256)[:, None] + 17 * torch.arange(64)) % 256).to(torch.uint8)
    packed = ng.QTensor.from_parts(data, torch.ones(256, 1), "int4_group128").to(machine.device)
    eye = ng.QTensor.from_parts(torch.eye(128).to(torch.float8_e4m3fn), torch.ones(128), "fp8_row").to(machine.device)
    y = run_small(case, packed, eye) if side == "a" else run_small(case, eye, packed).T
    assert torch.equal(y, ng.dequantize(packed))


@BOTH
def test_a_split_int8_product_stays_raw(machine):
    case, k = Case(machine.target, "a8w8", "int8_row", "int8_row"), 1296
    a, w = case.operands(5, 48, k, machine.device)
    a.data[0] = w.data[0] = -128
    assert run_small(case, a, w, 2, out_dtype=torch.int32)[0, 0] == 128 * 128 * k


@each("a8w8", "mxfp4", "group", "a16w4")
def test_a_nan_scale_of_the_weight_keeps_to_its_columns(machine, mode):
    case = first_case(machine.target, mode)
    a, w = case.operands(19, 144, 672, machine.device)[0], random_operand(case.w, (144, 672), machine.device)
    w.scale[-1, 0] = 255 if case.w == "mxfp4" else float("nan")
    y = run_small(case, a, in_layout(w, case.w_layout)).cpu()
    assert torch.equal(y.isnan(), (torch.arange(144) >= (128 if mode == "group" else 143)).expand(19, -1))


@BOTH_LOOPS
@each("mxfp4", "a16w4")
def test_nan_in_the_padding_of_tiled_mx_scales_is_ignored(machine, mode, decodes):
    case = first_case(machine.target, mode)
    tiling = TILINGS["scale_gfx950" if machine.target == "gfx950" else "scale_gfx1250_32x4"]
    for k in (32, 1312):
        a, w = case.operands(5, 48, k, machine.device)
        for operand in (a, w)[mode == "a16w4" :]:
            operand.scale[tiling.shuffle(torch.zeros_like(operand.plain().scale)) != 0] = 255
        y = checked_gemm(case.name, a, w, config=Config(small_tile(case, decodes)), out_dtype=torch.float32)
        assert y.isfinite().all()


@pytest.mark.emulated
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.exhaustive] * (case.w != "fp8_block128"), id=str(case))
        for case in CASES
        if case.w in ("fp8_block128", "fp8_group128", "bf8_group128") or case.a == "fp8_tensor"
    ],
)
def test_a_folded_exponent_reaches_both_ends_of_the_range(case):
    for a_size, w_size in ((2.0**120, 2.0**-105), (2.0**-105, 2.0**120), (2.0**-62, 2.0**-62), (2.0**120, 2.0**-4)):
        a = ng.quantize(a_size * (1 + torch.rand(5, 256)), case.a, layout=case.a_layout)
        w = ng.quantize(w_size * (1 + torch.rand(48, 256)), case.w, layout=case.w_layout)
        with emulate(case.target):
            assert run_small(case, a, w).isfinite().all()


@BOTH
def test_a_group_whose_scale_is_zero_adds_nothing(machine):
    case = first_case(machine.target, "group")
    a, w = case._replace(w_layout="aiter_16x16").operands(5, 144, 256, machine.device)
    a.scale[2] = w.scale[1] = 0
    y = run_small(case, a, w)
    assert not y[2].any()
    assert not y[:, 128:].any()


@each(exhaustive=("a8w8", "mxfp4", "group"))
def test_strided_operands_give_the_bits_of_dense_ones(machine, mode):
    case = first_case(machine.target, mode)._replace(a_layout="plain", w_layout="plain")
    a, w = case.operands(5, 48, 512, machine.device)
    dense = run_small(case, a, w)
    for arrangement in ("padded", "shifted", "transposed", "stepped"):
        strided_w = replace(w, data=guarded_operand(w.data, "padded"), scale=guarded_operand(w.scale, arrangement))
        assert torch.equal(run_small(case, guarded_operand(a, arrangement), strided_w), dense)


@pytest.mark.emulated
@BOTH_LOOPS
@pytest.mark.parametrize("mode", ["mxfp4", "group"])
def test_gfx950_reads_column_major_scales_in_place(mode, decodes):
    case = first_case("gfx950", mode)._replace(a_layout="plain", w_layout="plain")
    a, w = (replace(q, scale=guarded_operand(q.scale, "transposed")) for q in case.operands(20, 144, 1312))
    with emulate("gfx950") as run:
        checked_gemm(case.name, a, w, config=Config(small_tile(case, decodes)), out_dtype=torch.float32)
    assert [launch.name for launch in run.launches] == ["gemm"]


@each("a8w8", exhaustive=("mxfp4", "group"))
def test_a_split_k_takes_batches(machine, mode):
    case = first_case(machine.target, mode)
    a, w = case.operands(19, 80, 544, machine.device, (3,), (3,))
    run_small(case, a, w, splits=2, bias=torch.randn(3, 80).to(machine.device))


@BOTH
def test_tile_order_reaches_every_tile_once(machine):
    case = first_case(machine.target, "a8w8")
    tile = case.tiles()[0]
    for down, across in ((1, 7), (5, 3), (9, 2), (4, 4)):
        run_small(case, *case.operands(tile.m * down - 1, tile.n * across - 16, 128, machine.device))


@pytest.mark.exhaustive
@each("a8w8", "mxfp4", "a8_mx", "group", "a16w4")
def test_batch_invariant_rows_keep_their_bits_on_any_tile(machine, mode):
    case = first_case(machine.target, mode)._replace(a_layout="plain")
    (a, w), tiles = case.operands(70, 48, 1312, machine.device), case.tiles(batch_invariant=True)

    def rows_of(rows, tile):
        part = a[rows] if mode == "a16w4" else ng.QTensor.from_parts(a.data[rows], a.scale[rows], a.format)
        return checked_gemm(case.name, part, w, config=Config(tile), out_dtype=torch.float32, batch_invariant=True)

    whole = rows_of(slice(None), tiles[-1])
    for rows in (slice(67, 68), slice(5, 38)):
        assert torch.equal(rows_of(rows, tiles[0]), whole[rows])


@pytest.mark.emulated
@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
@pytest.mark.parametrize("far", ["a", "out"])
@pytest.mark.parametrize(
    ("rows", "stride"), [(3, (1 << 31) + 16), pytest.param(1044, (1 << 22) - 16, marks=pytest.mark.exhaustive)]
)
def test_rows_past_4_gib(target, far, rows, stride):
    """Only the pages that hold rows are ever touched."""
    case = Case(target, "a8w8", "fp8_row", "fp8_row", w_layout="aiter_16x16")

    def spread(tensor):
        memory = torch.from_numpy(np.zeros(rows * stride, np.uint8)).view(tensor.dtype)
        return memory.as_strided(tensor.shape, (stride // tensor.element_size(), 1)).copy_(tensor)

    a, w = case.operands(rows, 48, 128)
    with emulate(target):
        near = run_small(case, a, w)
        out = spread(torch.zeros_like(near)) if far == "out" else torch.zeros_like(near)
        a = ng.QTensor.from_parts(spread(a.data), a.scale, a.format) if far == "a" else a
        with pin(case.name, Config(case.tiles()[0])):
            assert torch.equal(ng.gemm(a, w, out=out), near)
