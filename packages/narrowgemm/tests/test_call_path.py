"""The one way of a call: its key, its ready launches, its torch op, and what autograd sees of it."""

import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import narrowgemm as ng
from narrowgemm._dispatch import cache, torch_internals
from narrowgemm._dispatch.running import ReadyProgram
from narrowgemm._ops.library import forget_calls
from narrowgemm._ops.linear import LinearOptions, ResidualNorm, linear
from narrowgemm.backend import Epilogue, GemmProblem, Plan, Target, View, dense_operand, journal, kernels

GATE = ng.Gate("silu", alpha=1.702, beta=1.0, limit=7.0)


@dataclass
class OnAddresses:
    """A GPU kernel sees only addresses, so it reads the memory there as it did on its first call."""

    launch: object
    relaunches: list
    first: dict = None

    def __call__(self, tensors):
        self.first = tensors
        self.launch(tensors)

    def at(self, device, stream, addresses):
        def view(like, address):
            storage = torch._C._construct_storage_from_data_pointer(address, like.device, 1 << 20)
            return like.new_empty(0).set_(storage, 0, like.shape, like.stride())

        def run():
            self.relaunches.append(addresses)
            self.launch({name: view(like, addresses[name]) for name, like in self.first.items()})

        return run


@pytest.fixture
def relaunches(monkeypatch):
    """The CPU stands in for GPU 0, and the reference for its kernels. Lists each launch that ran on bare addresses."""
    relaunches, on_tensors = [], ReadyProgram._on_tensors

    def as_on_a_gpu(ready, named):
        ready._gpu = 0
        return on_tensors(ready, named)

    for kernel in (kernel for kernel in kernels() if kernel.backend == "reference"):

        def plan(*given, plain=kernel.plan):
            return Plan((OnAddresses(*plain(*given).launches, relaunches),), {"spare": 8})

        monkeypatch.setattr(kernel, "plan", plan)
    monkeypatch.setattr(ReadyProgram, "_on_tensors", as_on_a_gpu)
    monkeypatch.setattr(
        torch_internals, "empty_on_current_gpu", lambda shape, _, dtype: torch.empty(shape, dtype=dtype)
    )
    monkeypatch.setattr(torch_internals, "current_device", lambda: 0)
    monkeypatch.setattr(torch_internals, "current_stream", lambda device: 0)
    forget_calls()
    yield relaunches
    forget_calls()


def weight(format="mxfp4", shape=(10, 64)):
    return ng.quantize(torch.randn(shape), format)


def some_experts(activations="int8_row"):
    stacks = weight("mxfp4", (4, 64, 64)), weight("mxfp4", (4, 64, 32))
    return ng.prepare_experts(*stacks, activations=activations, gate=GATE, down_bias=torch.randn(4, 64))


def routing(x):
    return (x[:, :2].abs() * 3).int(), x[:, 2:4]


def with_residual(x):
    residual = x * 3
    return ng.dequantize(ng.quantize(x, "int8_row", residual=residual, norm=ng.Norm(x[0]))) + residual


def calls():
    """Each takes a float [M, 64], and between them they use every op."""
    w, stack, bias, experts = weight(), weight(shape=(2, 10, 64)), torch.randn(10), some_experts()
    asymmetric, scale = ng.Format(element="int4", scale="float32", block=(1, 32), zero_point=True), torch.tensor([0.02])
    offsets, options = torch.tensor([1, 2]), LinearOptions(ng.Format.of("int8_row"), hadamard=32)

    def normed(x, gate):
        norm, plain = ResidualNorm(x[0] + 1, x[None] * 2, 1e-5), LinearOptions(options.activations, gate=gate)
        return torch.cat([linear(x, w, bias, None, None, plain, norm), norm.residual[0]], 1)

    def into(x):
        out = ng.quantize(x * 0, "int8_row")
        return ng.dequantize(ng.quantize(x, "int8_row", out=out))

    return {
        "gemm": lambda x: ng.gemm(ng.quantize(x, "int8_row"), w, bias=bias, activation="relu"),
        "out": lambda x: ng.gemm(x, w, gate=GATE, out=x.new_empty(x.shape[0], 5)),
        "grouped": lambda x: ng.gemm(x, stack, offsets=offsets),
        "tiled": lambda x: ng.dequantize(ng.quantize(x, "mxfp4", layout="aiter_gfx950_scales", gate=GATE)),
        "static": lambda x: ng.dequantize(ng.quantize(x, "int8_tensor", scale=scale)),
        "zero point": lambda x: ng.dequantize(ng.quantize(x, asymmetric)),
        "residual": with_residual,
        "into": into,
        "linear": lambda x: linear(x, w, bias, None, None, options),
        "gated linear": lambda x: linear(x, w, bias, None, None, options._replace(gate=GATE)),
        "normed linear": lambda x: normed(x, None),
        "normed gated linear": lambda x: normed(x, GATE),
        "moe": lambda x: ng.moe(x, experts, *routing(x)),
        "moe out": lambda x: ng.moe(x, experts, *routing(x), weight_input=True, out=torch.empty_like(x)),
    }


EACH_CALL = pytest.mark.parametrize("name", calls())


@EACH_CALL
def test_a_like_call_runs_on_bare_addresses_with_the_same_bits(relaunches, name):
    call, x = calls()[name], torch.randn(6, 64)
    with journal() as first:
        expected = call(x)
    call(torch.randn(6, 64))
    relaunches.clear()
    with journal() as again:
        assert torch.equal(call(x.clone()), expected)
    assert [choice.kernel for choice in again] == [choice.kernel for choice in first]
    assert len(relaunches) == len(first)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, w: (x.T.contiguous().T, w, {}),
        lambda x, w: (torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x), w, {}),
        lambda x, w: (x.half(), w, {}),
        lambda x, w: (x, ng.QTensor.from_parts(w.data.view(torch.int8), w.scale, "int8_row"), {}),
        lambda x, w: (x, ng.QTensor.from_parts(w.data, w.scale.repeat(1, 2)[:, 1:], w.format), {}),
        lambda x, w: (x, w, {"activation": "relu"}),
        lambda x, w: (x, w, {"bias": torch.ones(10)}),
        lambda x, w: (x, w, {"out_dtype": torch.float16}),
        lambda x, w: (x, w, {"gate": GATE}),
    ],
    ids=["strides", "alignment", "type", "format", "scale strides", "activation", "bias", "output", "gate"],
)
def test_a_call_that_differs_is_described_anew(relaunches, change):
    x, w = torch.randn(6, 64), weight("fp8_row")
    ng.gemm(x, w)
    x, w, options = change(x, w)
    first = ng.gemm(x, w, **options)
    assert relaunches == []
    assert torch.equal(ng.gemm(x, w, **options), first)
    assert len(relaunches) == 1


def test_what_a_like_call_must_not_pass(relaunches):
    x, w, buffer = torch.randn(6, 64), weight(shape=(64, 64)), torch.randn(12, 64)
    for _ in range(2):
        ng.gemm(x, w, out=buffer[:6], bias=buffer[11])
    with pytest.raises(ValueError, match="out overlaps a"):
        ng.gemm(x, w, out=x, bias=buffer[11])
    with pytest.raises(ValueError, match="out is on meta"):
        ng.gemm(x, w, out=torch.empty(6, 64, device="meta"), bias=buffer[11])
    for options in ({"activation": ["relu"]}, {"bias": 1.0}, {"gate": "silu"}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            ng.gemm(x, w, **options)
    w.data.t_()
    with pytest.raises(ValueError, match="scale has shape"):
        ng.gemm(x, w, out=buffer[:6], bias=buffer[11])


def test_the_cache_drops_its_oldest_entry_alone(monkeypatch):
    forget_calls()
    monkeypatch.setattr(cache.launches, "capacity", 3)
    w = weight()
    for m in range(1, 6):
        ng.gemm(torch.ones(m, 64), w)
    assert [key[3][0][0] for key in cache.launches] == [3, 4, 5]


@EACH_CALL
def test_a_trace_holds_the_call(name):
    call, x = calls()[name], torch.randn(6, 64)
    assert torch.equal(make_fx(call)(x)(2 * x), call(2 * x))


@EACH_CALL
def test_a_call_compiles_into_one_graph_for_any_m(name):
    torch.compiler.reset()
    call = calls()[name]
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    for m in (6, 9):
        x = torch.randn(m, 64)
        assert torch.equal(compiled(x), call(x))


@EACH_CALL
def test_the_ops_pass_opcheck(name):
    seen = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            seen.update({op: arguments} if op.namespace == "narrowgemm" else {})
            return op(*arguments, **keywords or {})

    with Recorder():
        calls()[name](torch.randn(6, 64))
    assert seen
    for op, arguments in seen.items():
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", ["gemm", "out", "grouped", "static", "residual", "moe"])
@pytest.mark.parametrize("compiled", [False, True])
def test_backward_raises_where_it_would_miss_a_call(name, compiled):
    torch.compiler.reset()
    call, x = calls()[name], torch.randn(6, 64, requires_grad=True)
    y = (torch.compile(call, backend="aot_eager") if compiled else call)(x)
    with torch.no_grad():
        assert torch.equal(y, call(x))
    with pytest.raises(RuntimeError, match="has no gradient"):
        torch.autograd.grad(y.sum() + x.sum(), x)


@EACH_CALL
def test_forward_mode_raises_where_it_would_drop_a_tangent(name):
    call, x = calls()[name], torch.randn(6, 64)
    expected = call(x)
    with forward_ad.dual_level():
        assert torch.equal(call(x), expected)
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            call(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("name", ["gemm", "grouped", "static", "linear", "moe"])
@pytest.mark.parametrize("transform", [torch.func.functionalize, lambda call: lambda x: torch.vmap(call)(x[None])])
def test_a_bare_call_refuses_torch_funcs_tensors(name, transform):
    with pytest.raises(NotImplementedError, match=r"does not run under torch\.func"):
        transform(calls()[name])(torch.randn(6, 64, requires_grad=True))


def test_a_quantized_parameter_is_a_constant():
    assert not ng.dequantize(ng.quantize(torch.nn.Linear(64, 8).weight, "mxfp4")).requires_grad


def test_a_static_scale_is_copied_and_must_be_positive():
    scale, x = torch.tensor([0.01]), torch.randn(4, 64)
    q = ng.quantize(x, "fp8_tensor", scale=scale)
    scale.zero_()
    assert q.scale.item() == pytest.approx(0.01)
    with pytest.raises(ValueError, match=r"scale holds 0\.0"):
        ng.quantize(x, "fp8_tensor", scale=scale)
    unread = make_fx(lambda scale: ng.dequantize(ng.quantize(x, "fp8_tensor", scale=scale)))(torch.ones(1))
    assert unread(scale).isnan().all()


@pytest.mark.parametrize("target", ["sm90", "gfx950", "gfx1250"])
def test_every_kernel_declines_a_feature_that_it_has_not_declared(target):
    @dataclass(frozen=True)
    class LowRank(GemmProblem):
        low_rank: int = 0

    a, w = (dense_operand(ng.Format.of("fp8_row"), (1, 256, 256)) for _ in "aw")
    problem = LowRank(Target.named(target), 1, 256, 256, 256, a, w, View.dense(torch.bfloat16, (1, 256, 256)))
    assert problem.features == set()
    assert replace(
        problem, epilogue=Epilogue(gate=GATE), w=dense_operand(ng.Format.of("nvfp4"), (1, 256, 256))
    ).features == {
        "gate",
        "w_global_scale",
    }
    gemms = [kernel for kernel in kernels() if kernel.problem_type is GemmProblem]
    assert any(kernel.declines(problem) is None and kernel.rank >= 100 for kernel in gemms)
    for kernel in gemms:
        reason = "it does not implement low_rank" if kernel.target in (None, target) else f"it runs on {kernel.target}"
        assert kernel.declines(replace(problem, low_rank=32)) == reason


def test_the_library_works_without_torchs_private_names():
    program = """
import torch, torch.utils._python_dispatch as modes
del torch._C._dynamo.guards._empty_strided_cuda
watching, _ = modes.is_in_torch_dispatch_mode, delattr(modes, "is_in_torch_dispatch_mode")
import narrowgemm._dispatch.torch_internals as internals
assert internals.in_dispatch_mode is not watching
import narrowgemm as ng
assert (ng.gemm(torch.ones(2, 64), ng.quantize(torch.ones(3, 64), "mxfp4")) == 64).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("gate", [None, GATE])
def test_a_layer_with_a_norm_is_the_fused_quantizer_and_then_the_gemm(gate):
    x, residual, gain, w = (
        torch.randn(3, 64),
        torch.randn(3, 64),
        torch.randn(64),
        ng.quantize(torch.randn(8, 64), "mxfp4"),
    )
    norm, options = ResidualNorm(gain, residual[None].clone(), 0.5), LinearOptions(ng.Format.of("fp8_row"), gate=gate)
    a = ng.quantize(x, "fp8_row", norm=ng.Norm(gain, eps=0.5), residual=residual)
    assert torch.equal(linear(x, w, None, None, None, options, norm), ng.gemm(a, w, gate=gate, out_dtype=x.dtype))
    assert torch.equal(norm.residual[0], residual)
    with pytest.raises(ValueError, match="norm is applied by the quantizer"):
        linear(x, w, None, None, None, LinearOptions(), norm)


@pytest.mark.parametrize(
    "format", ["int8:float32:1xall:zero_point", "int4:float16:1xall:zero_point", "int8_row", "fp8_tensor"]
)
def test_rows_with_no_columns_have_the_scales_and_zero_points_of_zeros(format):
    empty, zeros = (ng.quantize(torch.zeros(3, k), format) for k in (0, 8))
    for part in empty.parts.keys() - {"data"}:
        assert torch.equal(empty.parts[part], zeros.parts[part])
