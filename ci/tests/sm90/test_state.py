"""Hopper calls share no state: streams, graphs, early launches and very large tensors."""

import subprocess
import sys

import pytest
import torch

import narrowgemm as ng
from harness import checked_gemm, exact_operand, on
from harness.hopper import A8W4, MAIN_PAIRS, operands
from narrowgemm.backend import journal, pin
from narrowgemm_gluon.sm90.configs import Decode, Prefill
from narrowgemm_gluon.sm90.tiles import decode_tiles, prefill_tiles

KERNEL = A8W4.kernel.name
pytestmark = [on("sm90"), pytest.mark.usefixtures("machine"), pytest.mark.hopper]


EACH_SPLIT = pytest.mark.parametrize(
    ("m", "config"),
    [
        pytest.param(5, Decode(decode_tiles(A8W4.traits)[0], 4, 4), id="decode"),
        pytest.param(50, Decode(decode_tiles(A8W4.traits)[6], 3, 4, clustered=True), id="clustered"),
        pytest.param(300, Prefill(prefill_tiles(A8W4.traits)[0], 132, 48), id="prefill"),
        pytest.param(300, Prefill(prefill_tiles(A8W4.traits)[0], 132, 48, multicast=True), id="multicast"),
    ],
)


@EACH_SPLIT
def test_split_sums_give_the_same_bits_on_busy_streams_and_dirty_scratch(m, config):
    a, w = operands(A8W4, m, 2048, 8192)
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
    a, w = operands(A8W4, 300, 2048, 8192)
    checked_gemm(KERNEL, a, w, config=Prefill(prefill_tiles(A8W4.traits)[0], 700, 48))


@EACH_SPLIT
def test_graphs_in_one_pool_follow_their_inputs_through_a_chain(m, config):
    """Each kernel starts early, so each must wait for the activations and weights that the last one wrote."""
    x, weights = torch.randn(m, 2048, device="cuda").bfloat16(), [operands(A8W4, 1, 2048, 2048)[1] for _ in range(2)]
    w = operands(A8W4, 1, 2048, 2048)[1]

    def layers():
        y = x
        for source in weights * 2:
            w.data.copy_(source.data), w.scale.copy_(source.scale)
            y = ng.gemm(ng.quantize(ng.gemm(ng.quantize(y, "fp8_row"), w), "fp8_row"), w)
        return y

    graphs, outputs, pool = [torch.cuda.CUDAGraph() for _ in range(2)], [], torch.cuda.graph_pool_handle()
    with pin(KERNEL, config):
        for graph in graphs:
            with torch.cuda.graph(graph, pool=pool):
                outputs.append(layers())
        for turn in range(6):
            x.normal_()
            graphs[turn % 2].replay()
            assert outputs[turn % 2].isfinite().all()
            assert torch.equal(outputs[turn % 2], layers())


@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("pair", [A8W4, MAIN_PAIRS[-1]], ids=str)
def test_a_repeated_call_takes_the_short_path_and_follows_its_tensors(pair, m, monkeypatch):
    calls = [operands(pair, m, 2048, 2048) for _ in range(3)]
    expected = [checked_gemm(pair.kernel.name, *call) for call in calls]
    ng.gemm(*calls[0])
    monkeypatch.setattr("narrowgemm._ops.library.program_of", None)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        assert all(torch.equal(ng.gemm(*call), y) for call, y in zip(calls * 2, expected * 2, strict=True))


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
    period, (pattern, w) = 37, operands(A8W4, 37, 13824, 640, exact_operand)
    rows = torch.arange(m, device="cuda") % period
    a = ng.QTensor.from_parts(pattern.data.view(torch.uint8)[rows], pattern.scale[rows], "fp8_row")
    expected = checked_gemm(KERNEL, pattern, w, out_dtype=dtype)
    with journal() as ran:
        y = ng.gemm(a, w, out_dtype=dtype)
    assert ran[0].kernel.name == KERNEL
    assert all((y[row::period] == expected[row]).all() for row in range(period))


@pytest.mark.parametrize("pair", MAIN_PAIRS[:2] + MAIN_PAIRS[-1:], ids=str)
def test_activations_past_4_gib(pair):
    period, repeats = 37, 7100
    pattern, w = operands(pair, period, 136, 16384, exact_operand, "dense")
    parts = (part.view(torch.uint8).repeat(repeats, 1).view(part.dtype) for part in (pattern.data, pattern.scale))
    expected = checked_gemm(pair.kernel.name, pattern, w)
    with pin(pair.kernel.name):
        y = ng.gemm(ng.QTensor.from_parts(*parts, pair.a), w)
    assert (y.view(repeats, period, -1) == expected).all()


@pytest.mark.parametrize("m", [3, 300])
@pytest.mark.parametrize("pair", MAIN_PAIRS[:2], ids=str)
def test_weights_past_4_gib(pair, m):
    period, repeats = 37, 14200
    a, pattern = operands(pair, m, period, 16384, exact_operand, "dense")
    expected, plain = checked_gemm(pair.kernel.name, a, pattern), pattern.plain()
    parts = (part.view(torch.uint8).repeat(repeats, 1).view(part.dtype) for part in (plain.data, plain.scale))
    w = ng.prepare(ng.QTensor.from_parts(*parts, pair.w), activations=pair.a)
    with pin(pair.kernel.name):
        assert (ng.gemm(a, w).view(m, repeats, period) == expected[:, None]).all()


def test_after_a_warm_up_no_m_compiles_anything(monkeypatch):
    import triton

    w, compiled = operands(A8W4, 1, 1024, 1024)[1], []
    ng.warm_up(w, activations="fp8_row")
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: compiled.append(src.name))
    x = torch.ones(8192, 1024, device="cuda", dtype=torch.bfloat16)
    for m in (*range(1, 600), *range(600, 8192, 31), 8192):
        ng.gemm(ng.quantize(x[:m], "fp8_row"), w)
    assert compiled == []
    ng.quantize(x.half()[:, :48], "bf8_row")
    assert compiled == ["quantize"], "the listener sees a compile"
