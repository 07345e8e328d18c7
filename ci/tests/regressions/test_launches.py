"""Devices, streams, graphs, tracing and compiling."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import narrowgemm as ng
from harness import MACHINES, on
from narrowgemm._dispatch import running, settings
from narrowgemm.backend import Plan, pin
from narrowgemm.compat import aiter
from tests.regressions.operands import ones


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_on_its_tensors_device():
    a, w = ones("fp8_row", 4, 128, "cuda:1"), ones("fp8_row", 128, 128, "cuda:1")
    with torch.cuda.device(0):
        for y in (ng.gemm(a, w), ng.gemm(a, w)):
            assert (y.device, torch.cuda.current_device()) == (a.device, 0)
            assert (y == 128).all()
    with pytest.raises(ValueError, match="a is on cuda:0 but w is on cuda:1"):
        ng.gemm(a.to("cuda:0"), w)


def test_a_launch_enters_its_tensors_device_and_leaves_it(monkeypatch):
    current, launched_on = [0], []

    @contextmanager
    def entered(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", entered)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current[-1], raising=False)
    choice = SimpleNamespace(plan=Plan((lambda tensors: launched_on.append(current[-1]),)))
    out = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 1), get_device=lambda: 1)
    running.run(choice, {}, {"out": out}, settings.Settings())
    assert (launched_on, current) == ([1], [0])
    with pytest.raises(ValueError, match="a is on meta but w is on cpu"):
        ng.gemm(ones("fp8_row", 4, 128, "meta"), ones("fp8_row", 128, 128, "cpu"))


@on("sm90")
def test_a_graph_captured_after_a_warm_up_is_not_empty(machine, gemms):
    a = ones("fp8_row", 4, 128, "cuda")
    for w in gemms(a, ones("fp8_row", 128, 128, "cuda")):
        ng.gemm(a, w)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = ng.gemm(a, w)
        a.data.copy_(torch.full(a.shape, 2.0)), y.fill_(torch.nan)
        graph.replay()
        assert (y == 256).all()


@on("sm90")
def test_split_sums_share_no_memory_with_a_graphs_temporaries(machine, gemms):
    a, pool = ones("fp8_row", 4, 4096, "cuda"), torch.cuda.graph_pool_handle()
    for w in gemms(a, ones("fp8_row", 128, 4096, "cuda")):
        chosen = ng.explain(a, w)
        assert getattr(chosen.config, "splits", 2) > 1
        in_scratch = replace(chosen.config, clustered=False) if hasattr(chosen.config, "clustered") else chosen.config
        graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(2)], [a.scale.new_empty(4, 128) for _ in range(2)]
        for graph, out in zip(graphs, outputs, strict=True):
            with pin(chosen.kernel, in_scratch), torch.cuda.graph(graph, pool=pool):
                for size in (512, 4096, 1 << 16):
                    torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda")
                ng.gemm(a, w, out=out)
        for turn in (0, 1, 1, 0, 0, 1):
            outputs[turn].zero_()
            graphs[turn].replay()
            assert (outputs[turn] == 4096).all()
            assert (ng.gemm(a, w, out_dtype=torch.float32) == 4096).all()


def test_one_graph_serves_every_m_and_leaves_its_inputs_alone():
    w, graphs = ng.quantize(torch.randn(256, 256), "mxfp4"), []

    def product(x):
        return ng.gemm(ng.quantize(x, "mxfp4"), w)

    compiled = torch.compile(
        product, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for x in (torch.randn(m, 256) for m in (2, 33, 128)):
        before = x.clone()
        assert (torch.equal(compiled(x), product(x)), torch.equal(x, before)) == (True, True)
    [graph] = graphs
    ops = [node.target for node in graph.graph.nodes if getattr(node.target, "namespace", "") == "narrowgemm"]
    assert [op._schema.is_mutable for op in ops] == [False, False]


@pytest.mark.parametrize("shuffle", [False, True], ids=["column-major", "tiled"])
def test_traced_scales_have_the_real_ones_strides(shuffle):
    x = torch.randn(36, 256)
    real = aiter.dynamic_mxfp4_quant(x, shuffle=shuffle)
    with FakeTensorMode() as mode:
        fake = aiter.dynamic_mxfp4_quant(mode.from_tensor(x), shuffle=shuffle)
    assert [(part.shape, part.stride()) for part in fake] == [(part.shape, part.stride()) for part in real]
    assert shuffle or real[1].stride() == (1, 36)


@contextmanager
def compiled_programs(machine, monkeypatch):
    """Yields a function that counts the distinct programs compiled so far. The emulator runs none of their waves."""
    if machine.device == "cuda":
        import triton

        seen = []
        monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: seen.append(src.name))
        yield lambda: len(seen)
    else:
        from narrowgemm_emulator import emulate

        with emulate(machine.target, workgroups=lambda name, grid: []) as run:
            yield lambda: len({launch.assembly for launch in run.launches})


@MACHINES
@pytest.mark.exhaustive
def test_no_m_up_to_4096_compiles_after_the_warm_up(machine, monkeypatch):
    w = ng.prepare(ones("mxfp4", 4096, 4096, machine.device), activations="fp8_row")
    x = ones(torch.bfloat16, 4096, 4096, machine.device)
    with compiled_programs(machine, monkeypatch) as count:
        ng.warm_up(w, activations="fp8_row", max_tokens=4096)
        warmed = count()
        for m in range(1, 4097):
            ng.gemm(ng.quantize(x[:m], "fp8_row"), w)
        assert count() == warmed


def test_an_unlisted_architecture_raises_in_python(monkeypatch):
    a = ones("fp8_row", 7, 112, "cpu")
    monkeypatch.setattr(settings.Settings, "target_for", lambda self, device: ng.backend.Target("gfx1100"))
    with pytest.raises(ValueError, match="gfx1100"):
        ng.gemm(a, a)
