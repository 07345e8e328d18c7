"""The Gluon GEMMs for gfx950 and gfx1250 are right, in bounds and lean, in every config."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import narrowgemm as ng
from counts.gluon_cases import CASES, Case
from counts.gluon_lean import MOST_OTHER_PER_MFLOP, check_lean
from harness import checked_gemm, exact_operand, guarded_operand, on, random_operand
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import pin
from narrowgemm_emulator import emulate
from narrowgemm_formats import TILINGS
from narrowgemm_gluon.amd.tiles import Config

BOTH = on("gfx950", "gfx1250")
GOLDEN = Path(__file__).parents[2] / "golden" / "gemm.npz"
EPILOGUES = [
    (torch.bfloat16, None, None),
    (torch.bfloat16, torch.bfloat16, "gelu_tanh"),
    (torch.float16, torch.float32, "silu"),
    (torch.float32, torch.float16, "relu"),
]
# With the epilogues that these draw, the compiler scatters their sums over the register banks.
KNOWN_MISSES = {
    ("gfx1250-a8w8-int8_tensor-int8_row-plain-plain", 1): 31.5,
    ("gfx1250-a8w8-bf8_tensor-bf8_row-plain-aiter_16x16", 3): 28.9,
}


def operands(case, m, n, k, device="cpu", make=random_operand, batch=()):
    return tuple(
        guarded_operand(in_layout(make(kind, (*batch, rows, k), device), layout))
        for kind, rows, layout in ((case.a, m, case.a_layout), (case.w, n, case.w_layout))
    )


def first_case(machine, mode):
    return next(case for case in CASES if (case.target, case.mode) == (machine.target, mode))


def run_small(case, a, w, splits=1, **options):
    """On the smallest tile and with float32 output, which many tests share so that little is compiled."""
    options = {"out_dtype": torch.float32} | options
    return checked_gemm(case.name, a, w, config=Config(case.tiles[0], splits), **options)


def each(*modes):
    """The `machine` and `mode` parameters for those of the modes that each target has."""
    machines = {parameter.values[0].target: parameter for parameter in BOTH.args[1]}
    pairs = dict.fromkeys((case.target, case.mode) for case in CASES if case.mode in modes)
    parameters = [
        pytest.param(*machines[target].values, mode, id=f"{machines[target].id}-{mode}", marks=machines[target].marks)
        for target, mode in pairs
    ]
    return pytest.mark.parametrize(("machine", "mode"), parameters, indirect=["machine"])


EVERY_MODE = each("a8w8", "mxfp4", "group")


def every_config():
    """Every case on every tile, and a split K for each case and each tile. CI takes a seeded sample."""
    draw = random.Random(0)
    for _, group in itertools.groupby(CASES, lambda case: case.name):
        cases = list(group)
        tiles = cases[0].tiles
        whole = [(case, Config(tile)) for case in cases for tile in case.tiles]
        turns = range(max(len(cases), len(tiles)))
        split = [(case, Config(case.tiles[i % len(tiles)], 3)) for i, case in zip(turns, itertools.cycle(cases))]
        has_target = cases[0].mode == "a8w8"  # for its count, on the largest tile
        sample = whole[len(tiles) - 1] if has_target else draw.choice(whole[len(tiles) :]), draw.choice(split[:3])
        for case, config in whole + split:
            marks = [pytest.mark.emulated, *[pytest.mark.exhaustive] * ((case, config) not in sample)]
            yield pytest.param(case, config, id=f"{case}-{config.tile.m}x{config.tile.n}-{config.splits}", marks=marks)


def edge_shapes(case, config, draw):
    """M, N and K on both sides of a tile's edge, and every count of steps to beyond twice the pipeline's depth."""
    tile, past = config.tile, draw.choice((1, 16))  # rows of output are stored whole only if N is a multiple of 16
    if config.splits == 1:
        counts = range(1, 2 * tile.stages + 4)
    else:  # more splits than steps, a short last split, and splits longer than the pipeline
        counts = (2, 4, 3 * tile.stages + 7)
    sides = [(tile.m + 1, tile.n - past), (tile.m - 1, tile.n + past)]
    for steps, (m, n) in zip(counts, itertools.chain(sides, itertools.repeat((3, 32 + past))), strict=False):
        yield m, n, steps * case.step - draw.choice((0, case.k_multiple, case.step - case.k_multiple))
    yield tile.m, tile.n + past, counts[-1] * case.step
    yield 1, 2 * tile.n - past, counts[-2] * case.step + case.k_multiple


@pytest.mark.parametrize(("case", "config"), list(every_config()))
def test_every_config_is_right_and_lean(case, config):
    draw = random.Random(f"{case}{config}")
    out_dtype, bias_dtype, activation = draw.choice(EPILOGUES)
    for m, n, k in edge_shapes(case, config, draw):
        bias = bias_dtype and guarded_operand(torch.randn(n).to(bias_dtype))
        a, w = operands(case, m, n, k)
        with emulate(case.target) as run:
            checked_gemm(case.name, a, w, config=config, out_dtype=out_dtype, bias=bias, activation=activation)
        names = [launch.name for launch in run.launches if launch.name != "realign"]
        assert names == ["gemm", "add_splits"][: 1 + (config.splits > 1)]
        lean = check_lean(case, next(launch for launch in run.launches if launch.name == "gemm"))
    if case.mode == "a8w8" and config.tile == case.tiles[-1]:
        counted, target = lean.counts.other_per_mflop, MOST_OTHER_PER_MFLOP[case.target]
        if target < counted <= KNOWN_MISSES.get((str(case), config.splits), 0):
            pytest.xfail(f"the results are right, but the main loop counts {counted:.1f} against {target}")
        assert counted <= target


def other_operands():
    """Scale types and mixtures of layouts that the sweep does not have. CI takes one for each kernel."""
    grouped = [
        ("int4:bfloat16:128x128", "int4:float16:1x128", "gfx950_group_scales", "gfx950_group_scales"),
        ("e4m3fn:e8m0:1x128", "e4m3fn:e8m0:128x128", "plain", "aiter_16x16"),
        ("e5m2:float16:1xall", "int4_group128", "plain", "gfx950_group"),
        ("fp8_block128", "e4m3fn:e8m0:1xall", "plain", "plain"),
    ]
    families = [[Case("gfx950", "group", *operands) for operands in grouped]]
    for target in ("gfx950", "gfx1250"):
        tiled = f"aiter_{target}"
        layouts = [("plain", tiled), (f"{tiled}_scales", "aiter_16x16"), ("plain", f"{tiled}_scales")]
        families.append([Case(target, "mxfp4", "mxfp4", "mxfp4", *pair) for pair in layouts])
        families.append([Case(target, "a8w8", "e5m2:bfloat16:1xall", "e4m3fn:e8m0:1xall")])
    for family in families:
        for case, tile in itertools.product(family, (0, -1)):
            marks = [pytest.mark.emulated, *[pytest.mark.exhaustive] * ((case, tile) != (family[0], 0))]
            yield pytest.param(case, case.tiles[tile], id=f"{case}-{case.tiles[tile].m}", marks=marks)


@pytest.mark.parametrize(("case", "tile"), list(other_operands()))
def test_other_scale_types_and_mixed_layouts(case, tile):
    a, w = operands(case, tile.m + 3, 144, 9 * case.step + 32)
    with emulate(case.target) as run:
        checked_gemm(case.name, a, w, config=Config(tile), out_dtype=torch.float32)
    check_lean(case, run.launches[-1])


@on("gfx950")
@pytest.mark.parametrize("tile", [0, -2], ids=["decode", "prefill"])
def test_both_group_pipelines_take_every_length_of_tail(machine, tile):
    case = first_case(machine, "group")
    for tail in range(16, 129, 16):
        a, w = operands(case, 5, 144, 128 * (3 + tail // 16 % 2) + tail, machine.device)
        checked_gemm(case.name, a, w, config=Config(case.tiles[tile]), out_dtype=torch.float32)


@EVERY_MODE
def test_golden_products(machine, mode):
    vectors = {name: torch.from_numpy(array).to(machine.device) for name, array in np.load(GOLDEN).items()}
    products = {
        "a8w8": [("int8_out", "int8_a", "int8_row", "int8_w", "int8_w", "int8_row"),
                 ("fp8_out", "fp8_a", "fp8_row", "fp8_w", "fp8_w", "fp8_row")],
        "mxfp4": [("a4w4_out", "mxfp4_a", "mxfp4", "mxfp4_w", "mxfp4_w", "mxfp4")],
        "group": [("block_out", "block_a", "fp8_group128", "fp8_w", "block_w", "fp8_block128")],
    }  # fmt: skip
    case = first_case(machine, mode)
    for out, a_name, a_format, w_name, w_scale, w_format in products[mode]:
        a = ng.QTensor.from_parts(vectors[a_name], vectors[f"{a_name}_scale"], a_format)
        w = ng.QTensor.from_parts(vectors[w_name], vectors[f"{w_scale}_scale"], w_format)
        bias = vectors["bias"] if mode == "a8w8" else None
        y = run_small(case, in_layout(a, case.a_layout), in_layout(w, case.w_layout), bias=bias)
        torch.testing.assert_close(y, vectors[out], rtol=0, atol=1e-6 * vectors[out].abs().max().item())


@EVERY_MODE
def test_small_integers_are_exact(machine, mode):
    case = first_case(machine, mode)
    a, w = operands(case, 19, 80, 672, machine.device, exact_operand)
    assert torch.equal(run_small(case, a, w).double(), ng.dequantize(a).double() @ ng.dequantize(w).double().T)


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
@pytest.mark.parametrize("splits", [1, 2])
def test_raw_int8_product_reads_minus_128(machine, splits):
    case, k = Case(machine.target, "a8w8", "int8_row", "int8_row"), 1296
    data = torch.randint(-128, 128, (53, k), dtype=torch.int8).to(machine.device)
    data[0] = data[5] = -128
    a, w = (
        ng.QTensor.from_parts(part, torch.rand(len(part)).to(part.device), "int8_row") for part in data.split([5, 48])
    )
    assert run_small(case, a, w, splits, out_dtype=torch.int32)[0, 0] == 128 * 128 * k


@EVERY_MODE
def test_a_nan_scale_keeps_to_its_row_and_column(machine, mode):
    case = first_case(machine, mode)
    a, w = random_operand(case.a, (19, 672), machine.device), random_operand(case.w, (144, 672), machine.device)
    a.scale[3, -1] = w.scale[-1, 0] = 255 if mode == "mxfp4" else float("nan")
    y = run_small(case, in_layout(a, case.a_layout), in_layout(w, case.w_layout)).cpu()
    columns = torch.arange(144) >= (128 if mode == "group" else 143)
    assert torch.equal(y.isnan(), (torch.arange(19) == 3)[:, None] | columns)


@BOTH
@pytest.mark.parametrize("tile", [0, -2], ids=["decode", "prefill"])
def test_nan_in_the_padding_of_tiled_mx_scales_is_ignored(machine, tile):
    case = first_case(machine, "mxfp4")
    tiling = TILINGS["scale_gfx950" if machine.target == "gfx950" else "scale_gfx1250_32x4"]
    for k in (32, 1312):
        a, w = operands(case, 5, 48, k, machine.device)
        for operand in (a, w):
            is_padding = tiling.shuffle(torch.zeros_like(operand.plain().scale)) != 0
            operand.scale[is_padding] = 255
        y = checked_gemm(case.name, a, w, config=Config(case.tiles[tile]), out_dtype=torch.float32)
        assert y.isfinite().all()


@pytest.mark.emulated
@pytest.mark.parametrize(
    "case",
    [CASES[0], *(case for case in CASES if case.w in ("fp8_block128", "fp8_group128"))],
    ids=str,
)
def test_only_the_true_product_need_be_in_range(case):
    for a_size, w_size in ((2.0**120, 2.0**-105), (2.0**-105, 2.0**120), (2.0**-60, 2.0**-60), (2.0**120, 2.0**-4)):
        a = ng.quantize(a_size * (1 + torch.rand(5, 256)), case.a, layout=case.a_layout)
        w = ng.quantize(w_size * (1 + torch.rand(48, 256)), case.w, layout=case.w_layout)
        with emulate(case.target):
            assert run_small(case, a, w).isfinite().all()


@on("gfx950")
def test_a_group_whose_scale_is_zero_adds_nothing(machine):
    case = first_case(machine, "group")
    a, w = operands(case, 5, 48, 256, machine.device)
    a.scale[2] = 0
    assert not run_small(case, a, w)[2].any()


@EVERY_MODE
def test_activations_scales_and_outputs_of_any_strides(machine, mode):
    case = first_case(machine, mode)._replace(a_layout="plain", w_layout="plain")
    a, w = operands(case, 5, 48, 512, machine.device)
    dense = run_small(case, a, w)
    for arrangement in ("padded", "shifted", "transposed", "stepped"):
        w_scale = guarded_operand(w.scale, arrangement)
        strided_w = ng.QTensor.from_parts(guarded_operand(w.data, "padded"), w_scale, w.format)
        out = arrangement if mode == "a8w8" and arrangement != "padded" else "dense"
        assert torch.equal(run_small(case, guarded_operand(a, arrangement), strided_w, out_arrangement=out), dense)


@EVERY_MODE
def test_batches_with_a_shared_or_an_own_weight(machine, mode):
    case = first_case(machine, mode)
    a, w = operands(case, 19, 80, 544, machine.device, batch=(3,))
    run_small(case, a, w, splits=2, bias=torch.randn(3, 80).to(machine.device))
    run_small(case, operands(case, 19, 80, 544, machine.device)[0], w)


@BOTH
def test_tile_order_reaches_every_tile_once(machine):
    case = first_case(machine, "a8w8")
    for down, across in ((1, 7), (5, 3), (9, 2), (4, 4)):
        run_small(case, *operands(case, 16 * down - 1, 64 * across - 16, 128, machine.device))


@EVERY_MODE
def test_batch_invariant_rows_keep_their_bits_on_any_tile(machine, mode):
    case = first_case(machine, mode)
    a, w = operands(case._replace(a_layout="plain"), 70, 48, 1312, machine.device)

    def rows_of(rows, tile):
        part = in_layout(ng.QTensor.from_parts(a.data[rows], a.scale[rows], a.format), case.a_layout)
        config = Config(case.tiles[tile])
        return checked_gemm(case.name, part, w, config=config, out_dtype=torch.float32, batch_invariant=True)

    whole = rows_of(slice(None), -2)
    for rows in (slice(67, 68), slice(5, 38)):
        assert torch.equal(rows_of(rows, 0), whole[rows])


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

    a, w = operands(case, rows, 48, 128)
    with emulate(target):
        near = run_small(case, a, w)
        out = spread(torch.zeros_like(near)) if far == "out" else torch.zeros_like(near)
        a = ng.QTensor.from_parts(spread(a.data), a.scale, a.format) if far == "a" else a
        with pin(case.name, Config(case.tiles[0])):
            assert torch.equal(ng.gemm(a, w, out=out), near)
