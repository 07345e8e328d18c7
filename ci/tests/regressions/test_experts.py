"""Routing, gates and padding in a mixture of experts.

K = N = 128, the activations are fp8 ones, and expert e's weight is all e + 1, so a row sent to it gives 128 (e + 1).
"""

import numpy as np
import pytest
import torch

import narrowgemm as ng
from harness import MACHINES, guarded_operand, on
from narrowgemm.backend import journal
from tests.regressions.operands import ones, with_unit_scales

SIZE = 128
FP8 = torch.float8_e4m3fn


def fp8(values, device):
    return with_unit_scales(values.to(FP8).to(device), "fp8_row")


def numbered(numbers, device):
    return fp8((torch.tensor(numbers) + 1.0)[:, None, None].expand(-1, SIZE, SIZE), device)


def layer(down, device, gate=2.0, up=0.5, activation="relu", interleaved=False):
    """On a token of ones, the first GEMM gives `gate` and `up` in every column. NaN lies just before the weights."""
    values = torch.tensor([gate, up]) / SIZE
    rows = values.repeat(SIZE) if interleaved else values.repeat_interleave(SIZE)
    gate_up = fp8(rows[:, None].expand(down.shape[0], -1, SIZE), device)
    gate = ng.Gate(activation, interleaved=interleaved)
    experts = ng.prepare_experts(gate_up, down, activations="fp8_row", gate=gate)
    return experts.map(guarded_operand)


def run(experts, ids, weight, **options):
    """The first column, which all others must equal."""
    ids = torch.tensor(ids, dtype=torch.int32, device=experts.device)
    x, given = torch.ones(len(ids), SIZE, dtype=torch.bfloat16, device=experts.device), ids.clone()
    with journal() as ran:
        y = ng.moe(x, experts, ids, torch.full(ids.shape, weight, device=experts.device), **options)
    assert all(choice.kernel.backend != "reference" for choice in ran)
    assert torch.equal(ids, given)
    assert (y == y[:, :1]).all()
    return y[:, 0].tolist()


@MACHINES
def test_an_id_of_minus_one_is_not_an_index(machine):
    experts = layer(numbered(range(4), machine.device), machine.device)
    assert run(experts, [[0, -1], [-1, -1], [3, 1]], 0.5) == [64, 0, 384]
    assert run(experts, [[-1, -1]] * 3, 0.5) == [0, 0, 0]


@MACHINES
def test_minus_one_does_not_wrap_to_the_maps_last_entry(machine):
    def rank(held, expert_map):
        experts, table = layer(numbered(held, machine.device), machine.device), torch.tensor(expert_map).int()
        return run(experts, [[3, 0], [-1, 1]], 1.0, expert_map=table.to(machine.device))

    second = rank([2, 3], [-1, -1, 0, 1])
    assert second == [512, 0]
    assert np.add(rank([0, 1], [0, 1, -1, -1]), second).tolist() == [640, 256]


@MACHINES
def test_an_experts_index_times_its_stride_does_not_overflow(machine):
    """On the CPU, only the pages that are touched take memory."""
    near, size = numbered(range(3), machine.device), 2 * 2**30 + SIZE * SIZE
    memory = torch.from_numpy(np.zeros(size, np.uint8)) if machine.device == "cpu" else near.data.new_empty(size)
    far = memory.view(FP8).as_strided(near.shape, (2**30, SIZE, 1)).copy_(near.data)
    w, offsets = ng.QTensor.from_parts(far, near.scale, "fp8_row"), torch.tensor([0, 0, 1], dtype=torch.int32)
    assert (ng.gemm(ones("fp8_row", 1, SIZE, machine.device), w, offsets=offsets.to(machine.device)) == 384).all()


REPLAYS = [([1, 0, 0, 0], [128] + [0] * 255), ([0, 0, 0, 256], [512] * 256)]


@MACHINES
def test_a_repeated_call_follows_its_new_offsets(machine):
    a, w = ones("fp8_row", 256, SIZE, machine.device), numbered(range(4), machine.device)
    offsets = torch.tensor([64, 128, 192, 256], dtype=torch.int32, device=machine.device)
    assert ng.gemm(a, w, offsets=offsets)[::64, 0].tolist() == [128, 256, 384, 512]
    for sizes, expected in REPLAYS:
        offsets.copy_(torch.tensor(sizes).cumsum(0))
        assert ng.gemm(a, w, offsets=offsets).T.tolist() == [expected] * SIZE


@on("sm90")
def test_two_graphs_in_one_pool_follow_any_later_routing(machine):
    w, pool = numbered(range(4), "cuda"), torch.cuda.graph_pool_handle()
    a, experts = ones("fp8_row", 256, SIZE, "cuda"), layer(w, "cuda")
    x, weights = torch.ones(256, SIZE, device="cuda").bfloat16(), torch.ones(256, 1, device="cuda")
    ids, offsets = torch.arange(256, device="cuda").int()[:, None] // 64, torch.tensor([64, 128, 192, 256]).int().cuda()
    calls = (lambda out: ng.gemm(a, w, offsets=offsets, out=out), lambda out: ng.moe(x, experts, ids, weights, out=out))
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(4)], [torch.empty_like(x) for _ in range(4)]
    for call, graph, out in zip(calls * 2, graphs, outputs, strict=True):
        call(out)
        with torch.cuda.graph(graph, pool=pool):
            call(out)
    for sizes, expected in REPLAYS:
        offsets.copy_(torch.tensor(sizes).cumsum(0))
        ids.copy_(torch.tensor(expected)[:, None] // SIZE - 1)
        for graph in graphs:
            graph.replay()
        assert all(out.T.tolist() == [expected] * SIZE for out in outputs)


@MACHINES
@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "pairs"])
def test_gate_and_up_are_read_as_they_are_stored(machine, interleaved):
    rows = torch.tensor([2.0, 3, 2, 3] if interleaved else [2.0, 2, 3, 3]) / SIZE
    w, gate = fp8(rows[:, None].expand(-1, SIZE), machine.device), ng.Gate("silu", interleaved=interleaved)
    a = ones("fp8_row", 1, SIZE, machine.device)
    for weight in (w, ng.prepare(w, activations="fp8_row", gate=gate)):
        assert ng.gemm(a, weight, gate=gate).tolist() == [[pytest.approx(5.285, rel=2**-8)] * 2]


@MACHINES
@pytest.mark.parametrize(("weight_input", "expected"), [(True, 0.731), (False, 1.762)])
def test_the_routing_weight_is_applied_once(machine, weight_input, expected):
    experts = layer(fp8(torch.eye(SIZE)[None], machine.device), machine.device, gate=2, up=2, activation="silu")
    assert run(experts, [[0]], 0.5, weight_input=weight_input) == [pytest.approx(expected, rel=2**-7)]


@MACHINES
def test_the_scales_of_masked_rows_never_reach_real_ones(machine):
    x = torch.tensor([2.0, 3.0], dtype=torch.bfloat16, device=machine.device).repeat_interleave(768).repeat(2, 8, 1)
    x[0, 3:], x[1] = torch.nan, torch.nan
    w, counts = fp8(torch.eye(SIZE, 768).repeat(2, 1, 1), machine.device), torch.tensor([3, 0]).int().to(machine.device)
    results = []
    for byte in (0x00, 0xFF):
        out = ng.quantize(x[..., :768], "fp8_group128")
        out.scale.view(torch.uint8).fill_(byte)
        results.append(ng.gemm(ng.quantize(x, "fp8_group128", gate=ng.Gate("silu"), out=out), w, counts=counts)[0, :3])
    assert torch.equal(*results)
    assert results[0].flatten().tolist() == [pytest.approx(5.285, rel=2**-7)] * (3 * SIZE)
