"""Routing, combining and the general GEMM's tile schedulers, each run by itself against the reference."""

import numpy as np
import pytest
import torch

import narrowgemm_reference as reference
from harness import MACHINES, guarded, guarded_operand, on, random_operand
from narrowgemm._tensor.arrays import to_numpy, to_reference
from narrowgemm.backend import (
    CombineProblem,
    Epilogue,
    GemmProblem,
    Operand,
    RouteProblem,
    Slots,
    Target,
    TileScheduler,
    View,
    dense_operand,
)
from narrowgemm_triton.gemm.record import GeneralGemm
from narrowgemm_triton.moe.records import Combine, Route


def run(kernel, problem, config, inputs, outputs):
    """The outputs as numpy arrays. They and the scratch lie in poison, which must survive."""
    assert kernel.declines(problem) is None
    plan, device = kernel.plan(problem, config), next(iter(inputs.values())).device
    scratch = {name: ((size,), torch.uint8) for name, size in plan.scratch.items()}
    written = {name: guarded(*kind, device) for name, kind in (outputs | scratch).items()}
    tensors = {name: guarded_operand(value) for name, value in inputs.items() if value is not None}
    for launch in plan.launches:
        launch(tensors | {name: guard.tensor for name, guard in written.items()})
    results = [to_numpy(written[name].tensor.clone()) for name in outputs]
    for guard in written.values():
        guard.check_and_poison()
    return results


def drawn_routing(machine, tokens, top_k, experts, mapped):
    """Tensors and their `Slots`, with repeats and every way to skip a slot. A map comes with 64-bit ids."""
    ids = torch.randint(-1, experts * (1 + mapped) + 1, (tokens, top_k), dtype=torch.int64 if mapped else torch.int32)
    table = (torch.randperm(2 * experts) - experts // 2).int() if mapped else None
    if mapped:
        ids[-1, -1] = (1 << 32) + 1
    tensors = {"ids": ids.to(machine.device), "expert_map": None if table is None else table.to(machine.device)}
    slots = Slots(View.dense(ids.dtype, (ids.numel(),)), None if table is None else View.of(table), top_k)
    return tensors, slots, reference.route(ids.numpy(), experts, expert_map=None if table is None else table.numpy())


def check_route(machine, tensors, slots, experts, expected):
    problem, count = RouteProblem(Target.named(machine.target), slots, experts), len(expected.positions)
    sizes = {"offsets": experts, "gather": count, "positions": count}
    for config in Route().configs(problem):
        assert sum(Route().plan(problem, config).scratch.values()) <= 20 * count
        outputs = {name: ((size,), torch.int32) for name, size in sizes.items()}
        offsets, gather, positions = run(Route(), problem, config, tensors, outputs)
        np.testing.assert_array_equal(offsets, expected.offsets)
        np.testing.assert_array_equal(positions, expected.positions)
        np.testing.assert_array_equal(gather[: offsets[-1]], expected.gather[: offsets[-1]])


@MACHINES
@pytest.mark.parametrize(("tokens", "top_k", "experts", "mapped"), [(3, 3, 37, False), (175, 3, 5, True)])
def test_route_is_the_stable_sort(machine, tokens, top_k, experts, mapped):
    tensors, slots, expected = drawn_routing(machine, tokens, top_k, experts, mapped)
    check_route(machine, tensors, slots, experts, expected)


@on("sm90")
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(1, 1, 1), (1, 16, 896), (256, 16, 896), (4097, 16, 896), (70000, 8, 256)]
)
def test_route_at_real_sizes_and_with_one_expert_for_all(machine, tokens, top_k, experts):
    tensors, slots, expected = drawn_routing(machine, tokens, top_k, experts, mapped=False)
    check_route(machine, tensors, slots, experts, expected)
    for only in (experts - 1, -1):
        ids = tensors["ids"].fill_(only)
        check_route(machine, tensors, slots, experts, reference.route(to_numpy(ids), experts))


@MACHINES
@pytest.mark.parametrize(
    ("top_k", "dtype", "weighted", "is_sorted"),
    [(3, torch.bfloat16, True, True), (3, torch.float16, True, False), (17, torch.float32, False, True)],
    ids=str,
)
def test_combine_gives_the_references_bits_over_nan_in_skipped_slots(machine, top_k, dtype, weighted, is_sorted):
    tokens, h, experts = 4, 1040, 5
    tensors, slots, routing = drawn_routing(machine, tokens, top_k, experts, mapped=not is_sorted)
    kept = routing.positions >= 0
    rows = routing.positions if is_sorted else np.where(kept, np.arange(len(kept)), -1)
    y, weights = torch.full((len(kept), h), torch.nan, dtype=dtype), torch.full((tokens, top_k), torch.nan)
    y[rows[kept]], weights.view(-1)[kept] = torch.randn(kept.sum(), h).to(dtype), torch.rand(kept.sum())
    expected = reference.combine(to_numpy(y), rows.reshape(tokens, top_k), weights.numpy() if weighted else None)
    views = (View.of(y), View.of(weights) if weighted else None, View.dense(dtype, (tokens, h)))
    problem = CombineProblem(Target.named(machine.target), *views, slots, experts, is_sorted)
    inputs = {"y": y, "weights": weights, "positions": torch.from_numpy(routing.positions)}
    tensors |= {name: tensor.to(machine.device) for name, tensor in inputs.items()}
    for config in Combine().configs(problem):
        (out,) = run(Combine(), problem, config, tensors, {"out": ((tokens, h), dtype)})
        assert out.tobytes() == expected.astype(out.dtype).tobytes()


EXPERTS, N, K = 5, 48, 160
GATE = reference.Gate("silu", alpha=1.702, beta=1, limit=7)


def gated_experts(machine, rows, m, scheduler, tensors, **options):
    """The kernel's output of `m` rows for `rows` of activations, and the reference's for its `options`."""
    a, w = random_operand("fp8_row", (rows, K)), random_operand("mxfp4", (EXPERTS, N, K))
    a.scale.mul_(0.01)
    bias, out = torch.randn(EXPERTS, N), View.dense(torch.bfloat16, (1, m, N // 2))
    operands: list[Operand] = [dense_operand(a.format, (1, rows, K)), dense_operand(w.format, w.shape)]
    epilogue = Epilogue(View.of(bias), gate=GATE)
    problem = GemmProblem(Target.named(machine.target), EXPERTS, m, N, K, *operands, out, epilogue, scheduler)
    parts = {"a": a.data, "a_scale": a.scale, "w": w.data, "w_scale": w.scale, "bias": bias} | tensors
    parts = {name: part.to(machine.device) for name, part in parts.items() if part is not None}
    (y,) = run(GeneralGemm(), problem, GeneralGemm().configs(problem)[0], parts, {"out": (out.shape[1:], out.dtype)})
    operands = [to_reference(a), to_reference(w)]
    return y, reference.expect(*operands, bias=bias.numpy(), gate=GATE, out_dtype=y.dtype, **options)


@MACHINES
def test_grouped_rows_are_gathered_and_entries_past_the_last_offset_are_not_read(machine):
    offsets, gather = torch.tensor([16, 16, 33, 34, 49], dtype=torch.int32), torch.randint(7, (60,), dtype=torch.int32)
    gather[49:] = 1 << 30
    scheduler = TileScheduler(offsets=View.of(offsets), gather=View.of(gather), zero_rest=True)
    tensors = {"offsets": offsets, "gather": gather}
    y, expected = gated_experts(machine, 7, 60, scheduler, tensors, offsets=offsets.numpy(), gather=gather.numpy())
    assert expected.check(y) <= 1


@MACHINES
def test_each_slot_meets_its_expert_unsorted(machine):
    tensors, slots, routing = drawn_routing(machine, 4, 3, EXPERTS, mapped=machine.target == "gfx1250")
    options = {"offsets": routing.offsets, "gather": routing.gather}
    y, expected = gated_experts(machine, 4, 12, TileScheduler(slots=slots), tensors, **options)
    kept, in_order = routing.positions >= 0, np.zeros_like(y)
    in_order[routing.positions[kept]] = y[kept]
    assert 0 < expected.check(in_order) <= 1
