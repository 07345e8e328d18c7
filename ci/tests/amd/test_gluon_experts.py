"""The gate and the ragged tile schedulers of the Gluon GEMMs for AMD, alone and as the layer of experts."""

import itertools

import numpy as np
import pytest
import torch

import narrowgemm as ng
from counts.gluon_cases import EXPERTS, first_case
from counts.gluon_lean import MOST_EXPERTS_OVER_DENSE, check_lean, experts_and_dense
from harness import checked_gemm, guarded_operand, on, random_operand
from narrowgemm.backend import journal, pin
from narrowgemm.testing import check_gemm, check_moe
from narrowgemm_emulator import emulate
from narrowgemm_gluon.amd.tiles import Config

BOTH = on("gfx950", "gfx1250")
SILU = ng.Gate("silu")
GPT_OSS = ng.Gate("silu", alpha=1.702, beta=1, limit=7, interleaved=True)
COUNTED = [case for case in EXPERTS if case.mode != "a16w4"]  # the pairs that have a target


def vector(values, device="cpu", dtype=torch.int32):
    return guarded_operand(torch.tensor(values, dtype=dtype, device=device))


def gated_tiles():
    """CI takes A8W4 on its largest tile."""
    for case in EXPERTS:
        tiles = case.tiles(n=384, gate=SILU, schedule="offsets")
        for tile in tiles:
            marks = [pytest.mark.exhaustive] * (case.mode != "a8_mx" or tile != tiles[-1])
            yield pytest.param(case, tile, id=f"{case}-{tile.m}x{tile.n}x{tile.k}x{tile.stages}", marks=marks)


@pytest.mark.emulated
@pytest.mark.parametrize(("case", "tile"), list(gated_tiles()))
def test_every_tile_gates_the_rows_of_each_expert(case, tile):
    """I = 192 starts the up half inside a block of scales, and the experts end on both sides of a tile's edge."""
    ends = list(itertools.accumulate((1, 0, tile.m + 1, tile.m - 1)))
    a, w = case.operands(ends[-1] + 2, 384, 2 * tile.k + 64, w_batch=(4,))
    options = {"gate": SILU, "offsets": vector(ends), "bias": guarded_operand(torch.randn(4, 384))}
    with emulate(case.target) as run:
        checked_gemm(case.name, a, w, config=Config(tile), **options)
    check_lean(case, tile, run.launches[-1])


@pytest.mark.emulated
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.exhaustive] * (case != COUNTED[0])) for case in COUNTED], ids=str
)
def test_the_main_loop_of_experts_counts_as_the_dense_one(case):
    _, experts, dense = experts_and_dense(case)
    assert (experts.spills, experts.scalar_spills) == (0, 0)
    assert experts.mflop == dense.mflop
    assert experts.other_per_mflop <= MOST_EXPERTS_OVER_DENSE * dense.other_per_mflop


@BOTH
@pytest.mark.parametrize(
    ("gate", "n", "splits"),
    [
        (GPT_OSS, 100, 1),
        (SILU, 136, 1),
        *(pytest.param(*split, marks=pytest.mark.exhaustive) for split in ((GPT_OSS, 100, 2), (SILU, 192, 2))),
    ],
    ids=["pairs", "up half inside a tile of the layout", "pairs, split", "halves, split"],
)
def test_a_dense_gate(machine, gate, n, splits):
    case = first_case(machine.target, "a8_mx")
    a, w = case.operands(5, n, 1056, machine.device)
    config = Config(case.tiles(n=n, gate=gate)[0], splits)
    checked_gemm(case.name, a, w, config=config, gate=gate, bias=torch.randn(n, device=machine.device))


@BOTH
def test_offsets_that_make_no_sense_stay_in_bounds(machine):
    case = first_case(machine.target, "a8w8")
    a, w = case.operands(40, 48, 128, machine.device, w_batch=(4,))
    for ends in ([30, 5, 35, 2], [-7, 1 << 40, 3, -(1 << 40)], [0, 0, 0, 0]):
        checked_gemm(case.name, a, w, config=Config(case.tiles()[0]), offsets=vector(ends, machine.device, torch.int64))


@BOTH
@pytest.mark.exhaustive
def test_896_experts_of_which_one_may_take_every_row(machine):
    case = first_case(machine.target, "a8w8")
    a, w = case.operands(70, 16, 16, machine.device, w_batch=(896,))
    for experts in (torch.randint(896, (70,)), torch.full((70,), 895)):
        ends = experts.bincount(minlength=896).cumsum(0).tolist()
        checked_gemm(case.name, a, w, config=Config(case.tiles()[0]), offsets=vector(ends, machine.device))


@pytest.mark.emulated
@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
def test_experts_past_4_gib(target):
    """Only the pages that hold experts are ever touched. Only a plain weight may have gaps between them."""
    case, stride = first_case(target, "a8_mx")._replace(w_layout="plain"), (1 << 31) + 16
    a, w = case.operands(3, 64, 256, w_batch=(3,))
    memory = torch.from_numpy(np.zeros(3 * stride, np.uint8))
    far = memory.as_strided(w.data.shape, (stride, *w.data.stride()[1:])).copy_(w.data.view(torch.uint8))
    far = ng.QTensor.from_parts(far.view(w.data.dtype), w.scale, w.format, layout=w.layout, shape=w.shape)
    with emulate(target), pin(case.name):
        y = ng.gemm(a, far, offsets=vector([1, 1, 3]))
        check_gemm(y, a, w, offsets=vector([1, 1, 3]))


def layers():
    """A few tokens go slot by slot, and more are sorted and gathered. H leaves MX scales in rows of ragged words."""
    for case, tokens in itertools.product(EXPERTS, (1, 21)):
        marks = [pytest.mark.exhaustive] * (case.mode != "a8_mx")
        marks += [pytest.mark.older_amd] * (case.mode == "a8_mx" and tokens > 1)
        yield pytest.param(case, tokens, id=f"{case}-{tokens}", marks=marks)


@pytest.mark.emulated
@pytest.mark.parametrize(("case", "tokens"), list(layers()))
def test_the_layer_runs_on_these_kernels(case, tokens):
    gate_up, down = random_operand(case.w, (4, 384, 320)), random_operand(case.w, (4, 320, 192))
    x, weights = torch.randn(tokens, 320).bfloat16() / 64, torch.rand(tokens, 3)
    ids, expert_map = torch.randint(-1, 7, (tokens, 3)), torch.tensor([2, -1, 0, 3, 1, 0], dtype=torch.int32)
    ids[0] = torch.tensor([3, 1, 0])
    with emulate(case.target), journal() as ran:
        experts = ng.prepare_experts(gate_up, down, activations=case.a, gate=SILU, down_bias=torch.randn(4, 320))
        y = ng.moe(x, experts, ids, weights, expert_map=expert_map)
    check_moe(y, x, experts, ids, weights, expert_map=expert_map)
    products = [choice for choice in ran if choice.problem.is_product]
    assert [choice.kernel.name for choice in products] == [case.name] * 2
    assert ("slots" if tokens == 1 else "gather") in products[0].problem.features
