"""The pass that fuses norms, on small graphs of vLLM's own ops."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import narrowgemm as ng
from narrowgemm._ops.linear import LinearOptions, linear
from narrowgemm.backend import journal

HIDDEN, EPS = 64, 1e-5
FP8 = LinearOptions(ng.Format.of("fp8_row"))


def in_one_op(x, residual, gain):
    return torch.ops.vllm_ir.fused_add_rms_norm(x, residual, gain, EPS)


def in_two_ops(x, residual, gain):
    total = residual[None] + x[None]
    return torch.ops.vllm_ir.rms_norm(total, gain, EPS)[0], total


def with_a_batch_axis(x, residual, gain):
    total = residual[None] + x[None]
    return torch.ops.vllm_ir.rms_norm(total, gain, EPS).reshape(-1, HIDDEN), total


def as_gemma(x, residual, gain):
    total = residual + x
    return torch.ops.vllm_ir.rms_norm(total, gain.float() + 1, EPS), total


def unweighted(x, residual, gain):
    return in_one_op(x, residual, None)


def view_of_sum_read_first(x, residual, gain):
    normed, total = in_one_op(x, residual, gain)
    return normed, total[None] * 2


def read_twice(x, residual, gain):
    normed, total = in_one_op(x, residual, gain)
    return normed, total + normed


def sum_read_first(x, residual, gain):
    normed, total = in_one_op(x, residual, gain)
    return normed, total * 2


def broadcast(x, residual, gain):
    return in_two_ops(x, residual[:1], gain)


def scaled(x, residual, gain):
    total = torch.add(x, residual, alpha=2)
    return torch.ops.vllm_ir.rms_norm(total, gain, EPS), total


def partial_variance(x, residual, gain):
    return torch.ops.vllm_ir.fused_add_rms_norm(x, residual, gain, EPS, HIDDEN // 2)


def run_passes(graph, rewritten):
    """On a GPU, vLLM may have first `rewritten` the norms of a model from transformers, for its own fusions' sake."""
    from vllm.compilation.passes.fusion.add_rms_fusion import AddRMSNormFusionPass, RMSNormReshapeFusionPass
    from vllm.compilation.passes.pass_manager import PostGradPassManager
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.ir import enable_torch_wrap

    from narrowgemm_vllm.fusion import NormFusion
    from narrowgemm_vllm.vllm_internals import add_graph_pass

    config, manager = VllmConfig(optimization_level=0), PostGradPassManager()
    add_graph_pass(NormFusion)
    with set_current_vllm_config(config), enable_torch_wrap(True):
        manager.passes += [AddRMSNormFusionPass(config), RMSNormReshapeFusionPass(config)] if rewritten else []
        manager.configure(config)
        with next(iter(graph.nodes)).meta["val"].fake_mode:
            for each in (*manager.passes, manager.post_cleanup):
                each(graph)


@pytest.mark.parametrize(
    ("norm", "options", "fused"),
    [
        (in_one_op, FP8, True),
        (in_two_ops, FP8, True),
        (in_one_op, FP8._replace(gate=ng.Gate("silu", alpha=1.5, limit=2.0)), True),
        (with_a_batch_axis, FP8, True),
        *((norm, FP8, False) for norm in (as_gemma, unweighted, view_of_sum_read_first)),
        (in_one_op, FP8._replace(batch_invariant=True), False),
        (in_one_op, LinearOptions(), False),
        *((norm, FP8, False) for norm in (read_twice, sum_read_first, broadcast, scaled, partial_variance)),
    ],
)
def test_a_norm_is_fused_only_where_nothing_else_changes(norm, options, fused):
    check(norm, options, fused)


@pytest.mark.parametrize(("norm", "fused"), [(with_a_batch_axis, True), (as_gemma, False)])
def test_after_vllms_own_passes(norm, fused):
    check(norm, FP8, fused, rewritten=True)


def check(norm, options, fused, rewritten=False):
    def block(x, residual, gain, data, scale):
        w = ng.QTensor(data, scale, FP8.activations)
        branch = linear(x, w, None, None, None, FP8)
        normed, total = norm(branch, residual, gain)
        return linear(normed, w, None, None, None, options), total, branch

    def inputs(tokens):
        floats = [torch.randn(shape).bfloat16() for shape in ((tokens, HIDDEN), (tokens, HIDDEN), (HIDDEN,))]
        return *floats, *ng.quantize(torch.randn(HIDDEN, HIDDEN) / 8, "fp8_row").parts.values()

    traced = make_fx(block, tracing_mode="symbolic")(*inputs(3))
    run_passes(traced.graph, rewritten)
    traced.graph.lint()
    traced.recompile()
    given = inputs(7)
    expected, residual = block(*given), given[1].clone()
    with journal() as ran:
        found = traced(*given)
    assert any(choice.problem.features >= {"norm", "residual"} for choice in ran) == fused
    assert all(map(torch.equal, (*found[1:], given[1]), (*expected[1:], residual)))
    assert (found[0] - expected[0]).norm() <= 0.03 * (fused or rewritten) * expected[0].norm()
