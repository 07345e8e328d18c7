"""The tuned fp8 x MXFP4 GEMM on a Hopper card."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import narrowgemm as ng
from harness import checked_gemm, exact_operand, gemm_problem, guarded_operand, on, random_operand
from narrowgemm.backend import journal, pin
from narrowgemm.testing import check_gemm
from narrowgemm_gluon.sm90.configs import Decode, Prefill
from narrowgemm_gluon.sm90.heuristic import DECODE_BLOCKS, PREFILL_TILES, schedules

KERNEL = "gluon.sm90.fp8_mxfp4"
pytestmark = [on("sm90"), pytest.mark.usefixtures("machine"), pytest.mark.hopper]


def name_of(shape):
    return "-".join(str(value) for value in list(vars(shape).values())[:5])


EVERY_SHAPE = pytest.mark.parametrize("shape", DECODE_BLOCKS + PREFILL_TILES, ids=name_of)
BOTH_PIPELINES = pytest.mark.parametrize("m", [5, 777], ids=["decode", "prefill"])


def prepared(w):
    w = ng.prepare(w.to("cuda"), activations="fp8_row")
    assert w.layout == "sm90_mxfp4"
    return guarded_operand(w)


def operands(m, n, k, make=random_operand, arrangement="padded"):
    return guarded_operand(make("fp8_row", (m, k), "cuda"), arrangement), prepared(make("mxfp4", (n, k)))


def configs_of(shape, m, n, k):
    """The shape unsplit, and under every way of splitting K."""
    problem = gemm_problem("sm90", "fp8_row", "mxfp4", m, n, k, w_layout="sm90_mxfp4")
    if isinstance(shape, Decode):
        return [replace(shape, splits=splits, ahead=4) for splits in (1, 2, 3, 11)]
    groups, tiles = shape.groups(problem), shape.tiles(problem)
    uneven = [Prefill(shape, blocks, tiles) for blocks in (3, 7) if blocks <= tiles * groups]
    return [*schedules(shape, problem), Prefill(shape, 1), *uneven]


@EVERY_SHAPE
def test_exact_from_one_step_to_past_twice_the_pipeline(shape):
    depth = 128 * shape.stages * getattr(shape, "steps", 1)
    m, n = shape.tokens + 1, 264
    for k in (2, 128, 160, 514, depth - 32, depth + 128, 2 * depth + 640):
        a, w = operands(m, n, k, exact_operand)
        exact = ng.dequantize(a, torch.float64) @ ng.dequantize(w, torch.float64).T
        for config in configs_of(shape, m, n, k):
            for dtype in (torch.float32, torch.bfloat16):
                assert torch.equal(checked_gemm(KERNEL, a, w, config=config, out_dtype=dtype), exact.float().to(dtype))


@EVERY_SHAPE
def test_within_the_bound_at_ragged_edges(shape):
    for m, n, k in ((1, 1, 34), (shape.tokens - 1, 63, 1000), (2 * shape.tokens + 3, 328, 2880), (333, 2120, 1152)):
        (a, w), bias = operands(m, n, k), guarded_operand(torch.randn(n, device="cuda").bfloat16())
        for config in configs_of(shape, m, n, k):
            checked_gemm(KERNEL, a, w, config=config, bias=bias)


@EVERY_SHAPE
def test_one_hot_rows_give_every_code_at_every_offset(shape):
    n, k = 136, 640
    scale = torch.randint(40, 200, (n, 1)) + torch.randint(12, (n, k // 32))
    w = ng.QTensor.from_parts(torch.randint(256, (n, k // 2), dtype=torch.uint8), scale.to(torch.uint8), "mxfp4")
    a = ng.quantize(torch.eye(k, device="cuda"), "fp8_row")
    y = checked_gemm(KERNEL, a, prepared(w), config=configs_of(shape, k, n, k)[0], out_dtype=torch.float32)
    torch.testing.assert_close(y.cpu(), ng.dequantize(w).T, rtol=2**-22, atol=0)


@EVERY_SHAPE
def test_long_sums_of_one_sign(shape):
    m, n, k = shape.tokens, 128, 16384
    a, w = ng.quantize(torch.rand(m, k, device="cuda"), "fp8_row"), prepared(ng.quantize(torch.rand(n, k), "mxfp4"))
    checked_gemm(KERNEL, a, w, config=configs_of(shape, m, n, k)[0], out_dtype=torch.float32)


@pytest.mark.parametrize("m", [1, 8, 9, 16, 17, 33, 64, 65, 129, 257, 1000, 4097])
def test_default_dispatch_picks_it(m):
    for n, k in ((576, 1536), (2112, 2880)):
        a, w = operands(m, n, k)
        with journal() as ran:
            first, second = ng.gemm(a, w), ng.gemm(a, w)
        assert [choice.kernel.name for choice in ran] == [KERNEL, KERNEL]
        check_gemm(first, a, w)
        assert torch.equal(first, second)


@BOTH_PIPELINES
@pytest.mark.parametrize(
    ("activation", "dtype"), [("relu", torch.float32), ("silu", torch.half), ("gelu_tanh", torch.bfloat16)], ids=str
)
def test_bias_and_activation_keep_a_nan_to_its_row(m, activation, dtype):
    a, w = operands(m, 200, 1024)
    a.scale.mul_(0.01)[1], a.data.view(torch.uint8)[3, 700] = float("nan"), 0x7F
    bias = guarded_operand(torch.randn(200, device="cuda").to(dtype), "stepped")
    y = checked_gemm(KERNEL, a, w, bias=bias, activation=activation, out_dtype=dtype)
    assert y.isnan().all(1).nonzero().flatten().tolist() == y.isnan().any(1).nonzero().flatten().tolist() == [1, 3]


@BOTH_PIPELINES
@pytest.mark.parametrize("arrangement", ["dense", "padded", "shifted", "transposed", "stepped"])
def test_any_strides(m, arrangement):
    checked_gemm(KERNEL, *operands(m, 136, 1002, arrangement=arrangement), out_arrangement=arrangement)


@BOTH_PIPELINES
def test_tensor_scale_and_leading_dimensions(m):
    checked_gemm(KERNEL, random_operand("fp8_tensor", (2, m, 512), "cuda"), operands(1, 136, 512)[1])


@BOTH_PIPELINES
def test_only_the_true_product_need_be_in_range(m):
    for a_size, w_size in ((2.0**120, 2.0**-90), (2.0**-100, 2.0**80), (2.0**-60, 2.0**-60)):
        a = ng.quantize(a_size * (1 + torch.rand(m, 512, device="cuda")), "fp8_row")
        w = prepared(ng.quantize(w_size * (1 + torch.rand(136, 512)), "mxfp4"))
        assert checked_gemm(KERNEL, a, w, out_dtype=torch.float32).isfinite().all()


def test_a_weight_that_does_not_fit_takes_the_exact_general_kernel():
    w = random_operand("mxfp4", (136, 640), "cuda")
    w.scale[70, 3] -= 20
    with pytest.warns(UserWarning, match="row 70"):
        w = ng.prepare(w, activations="fp8_row")
    a = ng.quantize(torch.eye(640, device="cuda"), "fp8_row")
    with journal() as ran:
        y = ng.gemm(a, w, out_dtype=torch.float32)
    assert [choice.kernel.name for choice in ran] == ["triton.gemm"]
    torch.testing.assert_close(y, ng.dequantize(w).T, rtol=2**-22, atol=0)


def test_batch_invariant_rows_keep_their_bits_across_pipelines():
    (a, w), options = operands(3000, 1160, 4224), {"out_dtype": torch.float32, "batch_invariant": True}
    options |= {"bias": torch.randn(1160, device="cuda"), "activation": "silu"}
    whole = checked_gemm(KERNEL, a, w, **options)
    for count in (1, 16, 33, 64, 130, 700):
        part = ng.QTensor.from_parts(a.data[77 : 77 + count], a.scale[77 : 77 + count], a.format)
        assert torch.equal(ng.gemm(part, w, **options), whole[77 : 77 + count])


def split_configs():
    return [(5, replace(DECODE_BLOCKS[0], splits=7, ahead=4)), (300, Prefill(PREFILL_TILES[0], 132, 48))]


@pytest.mark.parametrize(("m", "config"), split_configs(), ids=["decode", "prefill"])
def test_split_sums_give_the_same_bits_on_busy_streams_and_dirty_scratch(m, config):
    a, w = operands(m, 2048, 8192)
    expected = checked_gemm(KERNEL, a, w, config=config)
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    with pin(KERNEL, config):
        for turn in range(150):
            with torch.cuda.stream(streams[turn % 3]):
                if turn % 10 == 0:
                    torch.cuda._sleep(2_000_000)
                for size in (512, 4096, 1 << 20):
                    torch.full((size,), turn * 37 % 256, dtype=torch.uint8, device="cuda")
                results.append(ng.gemm(a, w))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected) for y in results)


def test_blocks_that_are_not_resident_together_still_finish():
    a, w = operands(300, 2048, 8192)
    checked_gemm(KERNEL, a, w, config=Prefill(PREFILL_TILES[0], 700, 48))


@pytest.mark.parametrize(("m", "config"), split_configs(), ids=["decode", "prefill"])
def test_graphs_in_one_pool_follow_their_inputs_through_a_chain(m, config):
    """Each kernel starts early, so each must wait for the activations and weights that the last one wrote."""
    x, weights = torch.randn(m, 2048, device="cuda").bfloat16(), [operands(1, 2048, 2048)[1] for _ in range(2)]
    w = operands(1, 2048, 2048)[1]

    def layers():
        y = x
        for source in weights * 2:
            w.data.copy_(source.data), w.scale.copy_(source.scale)
            y = ng.gemm(ng.quantize(ng.gemm(ng.quantize(y, "fp8_row"), w), "fp8_row"), w)
        return y

    graphs, outputs, pool = [torch.cuda.CUDAGraph() for _ in range(2)], [], torch.cuda.graph_pool_handle()
    with pin(KERNEL, replace(config, splits=4) if isinstance(config, Decode) else config):
        for graph in graphs:
            with torch.cuda.graph(graph, pool=pool):
                outputs.append(layers())
        for turn in range(6):
            x.normal_()
            graphs[turn % 2].replay()
            assert outputs[turn % 2].isfinite().all()
            assert torch.equal(outputs[turn % 2], layers())


def test_the_first_call_ever_may_be_inside_a_capture():
    program = """if True:
        import torch, narrowgemm as ng
        w = ng.prepare(ng.quantize(torch.ones(128, 4096), "mxfp4").to("cuda"), activations="fp8_row")
        x, graph = torch.ones(4, 4096, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = ng.gemm(ng.quantize(x, "fp8_row"), w)
        x.fill_(2)
        graph.replay()
        print(y.unique().tolist())"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[8192.0]"


@pytest.mark.parametrize(
    ("m", "dtype"), [(75600, torch.bfloat16), (75600, torch.float32), (2 * 75600 + 4999, torch.bfloat16)], ids=str
)
def test_video_sized_outputs_past_4_gib(m, dtype):
    """Rows repeat with a period that no tile shares, and the sums are exact, so every element is checked."""
    period, (pattern, w) = 37, operands(37, 13824, 640, exact_operand)
    rows = torch.arange(m, device="cuda") % period
    a = ng.QTensor.from_parts(pattern.data.view(torch.uint8)[rows], pattern.scale[rows], "fp8_row")
    expected = checked_gemm(KERNEL, pattern, w, out_dtype=dtype)
    with journal() as ran:
        y = ng.gemm(a, w, out_dtype=dtype)
    assert ran[0].kernel.name == KERNEL
    assert all((y[row::period] == expected[row]).all() for row in range(period))
