"""The gate, the grouped schedulers and whole layers of experts, on a Hopper GPU."""

from dataclasses import replace

import pytest
import torch

import narrowgemm as ng
from harness import checked_gemm, exact_operand, guarded, guarded_operand, on, random_operand
from harness.hopper import A8W4, MAIN_PAIRS
from narrowgemm._ops.library import forget_calls
from narrowgemm.backend import journal, pin
from narrowgemm.testing import check_gemm, check_moe
from narrowgemm_gluon.sm90 import grouped
from narrowgemm_gluon.sm90.configs import Prefill

pytestmark = [on("sm90"), pytest.mark.usefixtures("machine"), pytest.mark.hopper]

SILU = ng.Gate("silu")
CLAMPED = ng.Gate("silu", alpha=1.702, beta=1.0, limit=7.0, interleaved=True)
EACH_MAIN_PAIR = pytest.mark.parametrize("pair", MAIN_PAIRS, ids=str)
EACH_TILE = pytest.mark.parametrize(
    ("pair", "tile"),
    [
        pytest.param(pair, tile, id=f"{pair}-{tile.columns}")
        for pair in MAIN_PAIRS
        for tile in grouped.persistent_tiles(pair.traits)
    ],
)


def some_experts(pair, count, hidden, inner, gate=SILU, biased=False):
    shapes = (count, 2 * inner, hidden), (count, hidden, inner)
    sizes = [torch.exp2(-(torch.arange(n, device="cuda") // 128 % 3))[:, None] * k**-0.5 for _, n, k in shapes]
    floats = [torch.randn(shape, device="cuda") * size for shape, size in zip(shapes, sizes, strict=True)]
    stacks = [ng.quantize(stack, pair.w) for stack in floats]
    biases = [torch.randn(shape[:2], device="cuda").bfloat16() if biased else None for shape in shapes]
    return ng.prepare_experts(*stacks, activations=pair.a, gate=gate, gate_up_bias=biases[0], down_bias=biases[1])


def checked_layer(pair, experts, ids, **options):
    """Returns the choices of its two GEMMs. The second call takes the ready launches, and must give the same bits."""
    x = torch.randn(len(ids), experts.down.shape[1], device="cuda").mul(torch.rand(len(ids), 1, device="cuda") + 0.3)
    x, ids, weights = guarded_operand(x.bfloat16()), ids.cuda(), torch.rand(ids.shape, device="cuda")
    with journal() as ran:
        y = ng.moe(x, experts, ids, weights, **options)
    products = [choice for choice in ran if choice.problem.is_product]
    assert [choice.kernel for choice in products] == [pair.kernel] * 2
    check_moe(y, x, experts, ids, weights, **options)
    assert torch.equal(ng.moe(x, experts, ids, weights, **options), y)
    return products


def edge_counts(tokens):
    """For 70 matrices, so that the scheduler's walk takes three windows, one of them empty."""
    counts = torch.zeros(70, dtype=torch.int64)
    edges = [1, tokens - 1, tokens, tokens + 1, 2 * tokens + 3, tokens // 2, tokens // 2 + 1]
    counts[[1, 2, 3, 5, 31, 64, 69]] = torch.tensor(edges)
    return counts


@EACH_TILE
def test_a_tile_in_a_layer(pair, tile):
    """Few blocks, so that each takes many tiles; K ends inside a K tile; and some slots are skipped."""
    experts = some_experts(pair, 70, 672, 320 if tile.swapped else 224, biased=True)
    ids = torch.cat([torch.repeat_interleave(edge_counts(tile.tokens)), torch.tensor([-1, 70, 99])])
    ids = torch.cat([ids, ids[: len(ids) % 2]])[torch.randperm(len(ids) + len(ids) % 2)].view(-1, 2)
    for blocks in (1, 5, 264):
        with pin(pair.kernel.name, Prefill(tile, blocks)):
            checked_layer(pair, experts, ids.int())


@EACH_MAIN_PAIR
@pytest.mark.parametrize("index", [0, -1], ids=["narrow", "wide"])
@pytest.mark.parametrize("kind", ["offsets", "counts"])
def test_grouped_and_masked_rows_of_small_integers(pair, index, kind):
    tile, n, k = grouped.persistent_tiles(pair.traits)[index], 328, 1184
    counts = edge_counts(tile.tokens).cuda()
    w = ng.prepare(exact_operand(pair.w, (70, n, k), "cuda"), activations=pair.a, grouped=True)
    rows = (int(counts.sum()) + 7,) if kind == "offsets" else (70, int(counts.max()))
    a, out = guarded_operand(exact_operand(pair.a, (*rows, k), "cuda")), guarded((*rows, n), torch.bfloat16, "cuda")
    sensible = counts.cumsum(0) if kind == "offsets" else counts
    senseless = torch.randint(-5, 2 * rows[-1], (70,), device="cuda") << (40 * (torch.arange(70, device="cuda") == 66))
    for values in (sensible, senseless):
        with pin(pair.kernel.name, Prefill(tile, 3)):
            ng.gemm(a, w, out=out.tensor, **{kind: values})
        check_gemm(out.tensor, a, w, accumulator="float64", **{kind: values})
        out.check_and_poison()


@EACH_MAIN_PAIR
def test_unsorted_slots_under_every_config(pair, monkeypatch):
    experts, ranked, seen = some_experts(pair, 32, 2080, 1120, CLAMPED, biased=True), grouped.ranked, set()
    expert_map = torch.cat([torch.randperm(32), torch.tensor([-1, 32])]).cuda()
    for pick in range(12):
        monkeypatch.setattr(grouped, "ranked", lambda *given, pick=pick: ranked(*given)[pick:] or ranked(*given))
        forget_calls()
        products = checked_layer(pair, experts, torch.tensor([[3, 32, 3, -1], [33, 34, 0, 31]]), expert_map=expert_map)
        assert all(choice.problem.scheduler.slots for choice in products)
        seen.add(products[0].config)
    forget_calls()
    assert len(seen) > 8


@EACH_MAIN_PAIR
@pytest.mark.parametrize(("m", "gate"), [(5, SILU), (100, CLAMPED), (1500, SILU)], ids=["decode", "medium", "prefill"])
def test_a_gate_in_a_dense_epilogue(pair, m, gate):
    a, bias = random_operand(pair.a, (m, 1152), "cuda"), torch.randn(1104, device="cuda")
    weight = ng.quantize(torch.randn(1104, 1152, device="cuda") / 100, pair.w)
    w, out = ng.prepare(weight, activations=pair.a, gate=gate), guarded((m, 552), torch.bfloat16, "cuda", "padded")
    with journal() as ran:
        ng.gemm(a, w, bias=bias, gate=gate, out=out.tensor)
    assert [choice.kernel for choice in ran] == [pair.kernel]
    check_gemm(out.tensor, a, w, bias=bias, gate=gate)
    out.check_and_poison()


@pytest.mark.parametrize(
    ("gate", "n", "out_dtype"), [(SILU, 896, torch.bfloat16), (CLAMPED, 1104, torch.float32)], ids=["halves", "pairs"]
)
def test_a_gate_along_the_columns_of_a_swapped_tile(gate, n, out_dtype):
    pair = MAIN_PAIRS[2]
    a, bias = random_operand(pair.a, (333, 1152), "cuda"), torch.randn(n, device="cuda")
    sizes = torch.exp2(-5 - torch.arange(n, device="cuda") // 128 % 3)  # so that a neighbour's scale would show
    weight = ng.quantize(torch.randn(n, 1152, device="cuda") * sizes[:, None], pair.w)
    w = ng.prepare(weight, activations=pair.a, gate=gate)
    swapped = [tile for tile in grouped.persistent_tiles(pair.traits) if tile.swapped]
    assert swapped
    for tile in swapped:
        for config in (Prefill(tile, 3), Prefill(tile, 5, 7)):
            checked_gemm(pair.kernel.name, a, w, config=config, bias=bias, gate=gate, out_dtype=out_dtype)


@pytest.mark.parametrize("pair", [A8W4, MAIN_PAIRS[2]], ids=str)
def test_a_graph_is_right_for_any_later_routing(pair):
    experts, x = some_experts(pair, 896, 256, 192), torch.randn(300, 256, device="cuda").bfloat16()
    ids, weights = torch.randint(896, (300, 16), device="cuda"), torch.rand(300, 16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ng.moe(x, experts, ids, weights)
    for later in (ids.clone(), torch.full_like(ids, 895), torch.full_like(ids, -1), ids.clone() % 3):
        ids.copy_(later)
        graph.replay()
        check_moe(y, x, experts, ids, weights)


@pytest.mark.parametrize("pair", MAIN_PAIRS[:3], ids=str)
def test_batch_invariant_tokens_keep_their_bits(pair):
    experts, x = some_experts(pair, 8, 1152, 640), torch.randn(600, 1152, device="cuda").bfloat16()
    ids, weights = torch.randint(8, (600, 2), device="cuda"), torch.rand(600, 2, device="cuda")
    whole = ng.moe(x, experts, ids, weights, batch_invariant=True)
    for rows in (slice(77, 78), slice(100, 140)):
        assert torch.equal(ng.moe(x[rows], experts, ids[rows], weights[rows], batch_invariant=True), whole[rows])


@pytest.mark.parametrize("pair", MAIN_PAIRS[:2], ids=str)
@pytest.mark.parametrize("tokens", [1, 200])
def test_experts_past_4_gib(pair, tokens):
    """The last two of many experts are those of a small layer, and the rest is poison."""
    small, count = some_experts(pair, 2, 2880, 2880), 560
    large = small.map(lambda part: torch.cat([part.new_empty(count - 2, *part.shape[1:]), part]))
    stacks = {name: getattr(large, name) for name in ("gate_up", "down")}
    large = replace(large, **{name: replace(w, _shape=(count, *w.shape[1:])) for name, w in stacks.items() if w._shape})
    for w in (large.gate_up, large.down):
        w.data[:-2].view(torch.uint8).fill_(0xFF)
    assert large.gate_up.data.nbytes > 1 << 32
    x, weights = torch.randn(tokens, 2880, device="cuda").bfloat16(), torch.rand(tokens, 2, device="cuda")
    ids = torch.randint(2, (tokens, 2), device="cuda")
    check_moe(ng.moe(x, large, ids + count - 2, weights), x, small, ids, weights)
