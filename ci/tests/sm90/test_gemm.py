"""Every pair of formats and every tile of the tuned GEMMs, on a Hopper GPU."""

from dataclasses import astuple, replace
from itertools import product

import pytest
import torch

import narrowgemm as ng
from harness import checked_gemm, exact_operand, guarded_operand, on, random_operand
from harness.hopper import A4W4, A8W4, MAIN_PAIRS, OTHER_PAIRS, Pair, operands, prepared
from narrowgemm.backend import journal, pin
from narrowgemm.testing import check_gemm
from narrowgemm_gluon.sm90.configs import Decode, DecodeTile, Prefill
from narrowgemm_gluon.sm90.heuristics import LARGEST_CLUSTER, schedules
from narrowgemm_gluon.sm90.tiles import decode_tiles, prefill_tiles

pytestmark = [on("sm90"), pytest.mark.usefixtures("machine"), pytest.mark.hopper]

EACH_MAIN_PAIR = pytest.mark.parametrize("pair", MAIN_PAIRS, ids=str)
BOTH_PIPELINES = pytest.mark.parametrize("m", [5, 2777], ids=["decode", "prefill"])


def tile_cases(pairs, *marks, pick=slice(None)):
    return [
        pytest.param(pair, tile, id=f"{pair}-{'-'.join(map(str, astuple(tile)))}", marks=marks)
        for pair in pairs
        for tiles in (decode_tiles(pair.traits), prefill_tiles(pair.traits))
        for tile in tiles[pick]
    ]


def configs_of(pair, tile, m, n, k):
    """The tile unsplit, and under each way of splitting K, with more parts than K has too."""
    if isinstance(tile, DecodeTile):
        clusters = [Decode(tile, splits, prefetched=4, clustered=True) for splits in (2, 3, 8)]
        return [*(Decode(tile, splits, prefetched=4) for splits in (1, 2, 11)), *clusters]
    problem = pair.problem(m, n, k)
    uneven = [Prefill(tile, 7, tile.count(problem))] * (tile.count(problem) * tile.iterations(problem) >= 7)
    paired = [Prefill(tile, 2, multicast=True), Prefill(tile, 6, tile.count(problem), multicast=True)]
    paired = paired[: tile.pairs_up(problem) * (1 + len(uneven))]
    return [*schedules(tile, problem), Prefill(tile, 1), *uneven, *paired]


def values_of(operand):
    return ng.dequantize(operand, torch.float64) if isinstance(operand, ng.QTensor) else operand.double()


def one_hot(kind, k):
    eye = torch.eye(k, device="cuda")
    return guarded_operand(eye.to(kind) if isinstance(kind, torch.dtype) else ng.quantize(eye, kind), "padded")


@pytest.mark.parametrize(
    ("pair", "tile"), tile_cases(MAIN_PAIRS) + tile_cases([*OTHER_PAIRS, A4W4], pick=slice(-1, None))
)
def test_tile(pair, tile):
    def run(a, w, config, out_dtype=torch.float32, **options):
        return checked_gemm(
            pair.kernel.name, a, w, config=config, out_dtype=out_dtype, out_arrangement="padded", **options
        )

    depth = 128 * tile.stages * (tile.k_tiles if isinstance(tile, DecodeTile) else 1)
    m, n = tile.columns + 1, 264
    for k in (2, 128, 514, depth - 32, depth + 128, 2 * depth + 640):
        a, w = operands(pair, m, n, k, exact_operand)
        for config in configs_of(pair, tile, m, n, k):
            assert torch.equal(run(a, w, config).double(), values_of(a) @ values_of(w).T), "small integers"

    for m, n, k in ((1, 8, 34), (tile.columns - 1, 56, 1000), (2 * tile.columns + 3, 648, 2880)):
        (a, w), bias = operands(pair, m, n, k), guarded_operand(torch.randn(n, device="cuda").bfloat16())
        for config in configs_of(pair, tile, m, n, k):
            run(a, w, config, torch.bfloat16, bias=bias)

    for m in range(tile.columns // 2, tile.columns, tile.columns // 8) if isinstance(tile, DecodeTile) else ():
        run(*operands(pair, m, 72, 1152), Decode(tile))

    w = operands(pair, 1, 135, 640)[1]
    a = one_hot(pair.a, 640)
    y = run(a, w, configs_of(pair, tile, 640, 135, 640)[0])
    torch.testing.assert_close(y.double(), values_of(a) @ values_of(w).T, rtol=4 * 2**-23, atol=0)

    x, weight = torch.rand(16, 16384, device="cuda"), torch.rand(64, 16384)
    a = guarded_operand(x.to(pair.a) if isinstance(pair.a, torch.dtype) else ng.quantize(x, pair.a), "padded")
    run(a, prepared(pair, ng.quantize(weight, pair.w)), configs_of(pair, tile, 16, 64, 16384)[0])


@pytest.mark.parametrize("pair", [A8W4, MAIN_PAIRS[2], MAIN_PAIRS[3]], ids=str)
def test_a_cluster_of_any_size_gives_the_bits_of_the_same_splits_in_the_workspace(pair):
    """The grid takes several waves, so blocks also run in shared memory that another cluster has just left."""
    a, w = operands(pair, 131, 8200, 4224)
    for tile, splits in product(decode_tiles(pair.traits), range(2, LARGEST_CLUSTER + 1)):
        with pin(pair.kernel.name, Decode(tile, splits)):
            expected = ng.gemm(a, w, out_dtype=torch.float32)
        with pin(pair.kernel.name, Decode(tile, splits, clustered=True)):
            assert torch.equal(ng.gemm(a, w, out_dtype=torch.float32), expected), (tile, splits)


def every_code(format, n, k):
    """A 4-bit weight with every code of its elements, its block scales and its zero points."""
    w = random_operand(format, (n, k))
    w.data.random_(256)
    if format == "mxfp4":
        w.scale.copy_(torch.randint(40, 200, (n, 1)) + torch.randint(12, w.scale.shape))
    if format == "nvfp4":
        w.scale.view(torch.uint8).random_(127)
        return replace(w, global_scale=torch.rand(n, 1) + 0.5)
    if w.zero_point is not None:
        w.zero_point.random_(-128, 128)
    return w


@pytest.mark.parametrize("pair", [pair for pair in MAIN_PAIRS + OTHER_PAIRS if pair.traits.packed], ids=str)
def test_one_hot_rows_give_every_code_at_every_offset(pair):
    w, a = every_code(pair.w, 136, 640), one_hot(pair.a, 640)
    options = {"out_dtype": torch.float32, "out_arrangement": "padded"}
    for config in (Decode(decode_tiles(pair.traits)[-1]), Prefill(prefill_tiles(pair.traits)[0], 2)):
        y = checked_gemm(pair.kernel.name, a, prepared(pair, w), config=config, **options)
        torch.testing.assert_close(y.double(), values_of(a) @ values_of(w).cuda().T, rtol=4 * 2**-23, atol=0)


@BOTH_PIPELINES
@pytest.mark.parametrize(
    "pair",
    [
        Pair("a16_int4_grouped", torch.bfloat16, "int4:float32:1x32"),
        Pair("a16_int4_grouped", torch.bfloat16, "int4:bfloat16:1x64:zero_point"),
        Pair("a16_int4_grouped", torch.float16, "int4:float16:1x32"),
        Pair("a16_int4", torch.bfloat16, "int4:float32:1x128:zero_point"),
        Pair("a16_int4", torch.float16, "int4:float16:1xall:zero_point"),
    ],
    ids=str,
)
def test_fast_accum_rounds_each_scale_and_weight_to_the_activations_type(pair, m):
    w, a = every_code(pair.w, 1096, 2944), one_hot(pair.a, 2944)[-m:]
    y = checked_gemm(pair.kernel.name, a, prepared(pair, w), out_dtype=torch.float32, fast_accum=True)
    rounded = ng.dequantize(replace(w, scale=w.scale.to(pair.a).to(w.scale.dtype)), pair.a)
    assert torch.equal(y.cpu(), rounded.float().T[-m:])


@BOTH_PIPELINES
@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batched"])
def test_mxfp4_rows_too_wide_for_e5m2_are_exact_too(m, batch):
    """A row's large block meets only zeros, so its small blocks alone make the output."""
    a, w = random_operand("mxfp4", (*batch, m, 1002), "cuda"), random_operand("mxfp4", (*batch, 203, 1002))
    w.data[..., :16] = 0
    for row, span in enumerate((26, 27, 100), start=m - 4):
        a.scale[..., row, :], a.scale[..., row, 0] = 100, 100 + span
    a.scale[..., 0, 7] = 255
    options = {"bias": torch.zeros(*batch, 203, device="cuda").index_fill(-1, torch.tensor([5]).cuda(), 1)}
    options |= {"activation": "relu", "out_dtype": torch.float32, "out_arrangement": "padded"}
    y = checked_gemm(A4W4.kernel.name, guarded_operand(a, "padded"), prepared(A4W4, w, "dense"), **options)
    assert y[..., 0, :].isnan().all()
    assert y[..., 1:, :].isfinite().all()


@EACH_MAIN_PAIR
@BOTH_PIPELINES
def test_default_dispatch_picks_the_tuned_kernel(pair, m):
    a, w = operands(pair, m, 1096, 1152)
    with journal() as ran:
        first, second = ng.gemm(a, w), ng.gemm(a, w)
    assert [choice.kernel for choice in ran] == [pair.kernel] * 2
    check_gemm(first, a, w)
    assert torch.equal(first, second)


@BOTH_PIPELINES
@pytest.mark.parametrize(
    ("pair", "activation", "dtype"),
    [(A8W4, "relu", torch.float32), (A8W4, "gelu_tanh", torch.bfloat16), (MAIN_PAIRS[2], "silu", torch.half)],
    ids=str,
)
def test_bias_and_activation_keep_a_nan_to_its_row(m, pair, activation, dtype):
    a, w = operands(pair, m, 1096, 1024)
    a.scale.mul_(0.01)[1], a.data.view(torch.uint8)[3, 700] = float("nan"), 0x7F
    bias = guarded_operand(torch.randn(1096, device="cuda").to(dtype), "stepped")
    y = checked_gemm(pair.kernel.name, a, w, bias=bias, activation=activation, out_dtype=dtype)
    assert y.isnan().all(1).nonzero().flatten().tolist() == y.isnan().any(1).nonzero().flatten().tolist() == [1, 3]


@BOTH_PIPELINES
@pytest.mark.parametrize("arrangement", ["dense", "shifted", "transposed", "stepped"])
def test_any_strides(m, arrangement):
    checked_gemm(A8W4.kernel.name, *operands(A8W4, m, 1091, 1002, arrangement=arrangement), out_arrangement=arrangement)


@EACH_MAIN_PAIR
@pytest.mark.parametrize("m", [5, 333], ids=["decode", "prefill"])
def test_batched_weights_with_their_own_biases(pair, m):
    w, bias = prepared(pair, random_operand(pair.w, (5, 456, 576)), "dense"), torch.randn(5, 456, device="cuda")
    for leading in ((5,), ()):
        checked_gemm(
            pair.kernel.name, guarded_operand(random_operand(pair.a, (*leading, m, 576), "cuda")), w, bias=bias
        )


@pytest.mark.parametrize("pair", MAIN_PAIRS[1:3], ids=str)
def test_rows_that_a_ragged_tile_leaves_unloaded_reach_no_output(pair):
    """The block's first tile is all NaN, and stays in shared memory under the three ragged ones."""
    for tile in prefill_tiles(pair.traits):
        m, n = (128, tile.columns) if tile.swapped else (tile.columns, 128)
        a, w = operands(pair, m + 3, n + 8, 2048)
        a.data.view(torch.uint8)[:m], w.data.view(torch.uint8)[:n] = 0x7F, 0x7F
        y = checked_gemm(pair.kernel.name, a, w, config=Prefill(tile, 1), out_arrangement="padded")
        assert y[m:, n:].isfinite().all()


@pytest.mark.parametrize(("change", "kernel"), [(-20, "gluon.sm90.bf16_mxfp4"), (None, "triton.gemm")])
def test_a_weight_that_does_not_fit_takes_an_exact_slower_kernel(change, kernel):
    w = random_operand("mxfp4", (136, 640), "cuda")
    w.scale[70, 3] = 255 if change is None else int(w.scale[70, 3]) + change
    with pytest.warns(UserWarning, match="row 70"):
        w = ng.prepare(w, activations="fp8_row")
    a = one_hot("fp8_row", 640)
    with journal() as ran:
        y = ng.gemm(a, w, out_dtype=torch.float32)
    assert [choice.kernel.name for choice in ran] == [kernel]
    torch.testing.assert_close(y.double(), values_of(a) @ values_of(w).T, rtol=2**-22, atol=0, equal_nan=True)


@EACH_MAIN_PAIR
def test_batch_invariant_rows_keep_their_bits_across_pipelines(pair):
    (a, w), options = operands(pair, 3000, 1160, 2176), {"out_dtype": torch.float32, "batch_invariant": True}
    options |= {"bias": torch.randn(1160, device="cuda"), "activation": "silu"}
    whole = checked_gemm(pair.kernel.name, a, w, **options)
    for count in (1, 33, 700):
        rows = slice(77, 77 + count)
        part = ng.QTensor.from_parts(a.data[rows], a.scale[rows], a.format) if isinstance(a, ng.QTensor) else a[rows]
        assert torch.equal(ng.gemm(part, w, **options), whole[rows])
