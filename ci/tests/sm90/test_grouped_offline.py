"""What can be shown of Hopper's experts with no GPU: layouts, choices, and what the compiler makes."""

import re

import pytest
import torch
import triton

import narrowgemm as ng
from harness import gemm_problem, random_operand
from harness.hopper import A8W4, MAIN_PAIRS, OTHER_PAIRS
from narrowgemm._dispatch.registry import find_layout
from narrowgemm._tensor.dtypes import as_bytes
from narrowgemm_gluon.sm90 import grouped
from narrowgemm_gluon.sm90.configs import Decode, Prefill

pytestmark = pytest.mark.hopper

GATES = [ng.Gate("silu"), ng.Gate("silu", alpha=1.702, beta=1.0, limit=7.0, interleaved=True)]
SHARED_BYTES_OF_AN_SM, RESERVED_BYTES = 228 * 1024, 1024


@pytest.fixture(autouse=True)
def targeting_sm90():
    with ng.use(target="sm90"):
        yield


@pytest.mark.parametrize("pair", MAIN_PAIRS + OTHER_PAIRS, ids=str)
@pytest.mark.parametrize("gate", GATES, ids=["halves", "interleaved"])
def test_a_gates_layout_holds_pairs_of_rows_eight_apart(pair, gate):
    w = random_operand(pair.w, (2, 96, 256))
    prepared = ng.prepare(w, activations=pair.a, gate=gate, grouped=True)
    layout = find_layout(prepared.layout)
    for name, part in prepared.plain().parts.items():
        assert torch.equal(as_bytes(part), as_bytes(w.parts[name]))
    stored, _ = layout.base.unpack(as_bytes(prepared.data), as_bytes(prepared.scale), w.format, w.shape)
    gates, ups = (as_bytes(w.data)[:, rows] for rows in gate.columns(96))
    assert torch.equal(stored[:, 16:24], gates[:, 8:16])
    assert torch.equal(stored[:, 24:32], ups[:, 8:16])


@pytest.mark.parametrize("pair", MAIN_PAIRS, ids=str)
@pytest.mark.parametrize(("tokens", "kind"), [(1, Decode), (40, Prefill)])
def test_a_layer_takes_the_tuned_kernel_and_sorts_only_many_slots(pair, tokens, kind):
    stacks = random_operand(pair.w, (8, 384, 256)), random_operand(pair.w, (8, 256, 192))
    experts = ng.prepare_experts(*stacks, activations=pair.a, gate=GATES[0])
    x, ids = torch.ones(tokens, 256, dtype=torch.bfloat16), torch.zeros(tokens, 2, dtype=torch.int32)
    steps = ng.explain(x, experts, ids, ids.float()).steps
    products = [(step.kernel, type(step.config), step.converts) for step in steps if step.backend == "gluon"]
    assert products == [(pair.kernel.name, kind, {})] * 2
    assert any(step.kernel == "triton.route" for step in steps) == (tokens > 1)


def test_a_weight_prepared_for_another_gate_is_unpacked_for_the_general_kernel():
    a = random_operand("fp8_row", (5, 256))
    w = ng.prepare(random_operand("mxfp4", (96, 256)), activations="fp8_row", gate=GATES[0])
    assert ng.explain(a, w, gate=GATES[0]).kernel == A8W4.kernel.name
    for gate in (GATES[1], None):
        explanation = ng.explain(a, w, gate=gate)
        assert (explanation.kernel, explanation.converts) == ("triton.gemm", {"w": "plain"})


@pytest.mark.parametrize(("inner", "gate", "swaps"), [(320, 0, True), (224, 0, False), (224, 1, True)])
def test_a_gated_tile_swaps_only_where_a_spans_gate_rows_share_their_scale(inner, gate, swaps):
    pair = MAIN_PAIRS[2]
    for options in ({}, {"schedule": "gather", "experts": 4}):
        problem = pair.problem(2000, 2 * inner, 256, gate=GATES[gate], **options)
        assert any(config.tile.swapped for config in pair.kernel.configs(problem)) == swaps


def tile_cases():
    """CI compiles a narrow and a wide tile of three main loops on the oldest Triton, and one of each on the others."""
    sampled = MAIN_PAIRS[:3:2] + MAIN_PAIRS[6:7] if triton.__version__.startswith("3.6.") else MAIN_PAIRS[2:3]
    for pair in MAIN_PAIRS + OTHER_PAIRS:
        for tile in grouped.persistent_tiles(pair.traits):
            schedule = "gather" if tile.columns in (8, 64, 144, 256) else "offsets" if tile.columns < 96 else "counts"
            marks = () if pair in sampled and tile.columns in (8, 144, 256) else pytest.mark.exhaustive
            yield pytest.param(pair, tile, schedule, id=f"{pair}-{tile.columns}", marks=marks)


@pytest.mark.parametrize(("pair", "tile", "schedule"), list(tile_cases()))
def test_a_persistent_tile_fits_its_share_of_an_sm(pair, tile, schedule):
    options = {"gate": GATES[1], "bias": torch.bfloat16, "schedule": schedule, "experts": 8}
    problem = gemm_problem("sm90", pair.a, pair.w, 1000, 1024, 1024, w_layout=pair.kernel.weight_layouts[0], **options)
    if reason := pair.kernel.declines(problem):
        assert "group's tokens" in reason or "does not implement" in reason
        return
    compiled = pair.kernel.plan(problem, Prefill(tile, 132)).launches[-1].compile("sm90")
    assert tile.blocks_per_sm * (compiled.metadata.shared + RESERVED_BYTES) <= SHARED_BYTES_OF_AN_SM
    marked = r"st\.shared\S+\s+\[%r\d+\+(\d+)\], \{1515870810.*?global_smem;.*?add\.s32\s+%r\d+, %r\d+, (\d+);"
    by_gluon, by_address = re.search(marked, compiled.asm["ptx"], re.DOTALL).groups()
    assert by_gluon == by_address, "the pipeline is not where the kernel takes it to be"
