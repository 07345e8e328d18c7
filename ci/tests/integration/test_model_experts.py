"""transformers' mixtures of experts, quantized."""

import copy

import accelerate
import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import narrowgemm as ng
from harness import on
from harness.models import relative_error
from narrowgemm.backend import GemmKernel, journal
from narrowgemm.nn import Scheme
from narrowgemm.testing import check_moe

SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}
SHARED = {"n_routed_experts": 4, "moe_intermediate_size": 64, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
CONFIGS = {
    "GptOssConfig": {"num_local_experts": 4, "head_dim": 32},
    "Qwen3MoeConfig": {"num_experts": 4, "moe_intermediate_size": 64},
    "DeepseekV3Config": SHARED | LATENT,
    "MixtralConfig": {"num_local_experts": 4},
    "Glm4MoeConfig": SHARED,
    "Llama4TextConfig": {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 64, "head_dim": 32},
}
IDS = torch.arange(3, 15)[None]
INT8 = (None, "int8_row")


def model_of(kind, **changes):
    torch.manual_seed(0)
    config = getattr(transformers, kind)(**SIZES | CONFIGS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):
            nn.init.normal_(parameter, std=2)
    return model


def block_of(model):
    layer = model.model.layers[0]
    return layer.mlp if hasattr(layer, "mlp") else layer.feed_forward


def experts_of(kind="GptOssConfig", scheme=("fp8_row", "mxfp4"), seed=0):
    """In a container, as accelerate and `quantize_model` need."""
    holder = nn.ModuleDict({"experts": block_of(model_of(kind)).experts})
    torch.manual_seed(seed)
    nn.init.normal_(holder.experts.down_proj, std=0.1)
    calibrate = (lambda holder: holder.experts(*routing())) if getattr(scheme, "needs_calibration", False) else None
    return ng.quantize_model(holder, {"*": scheme}, calibrate=calibrate, progress=False)


def routing(tokens=7, device="cpu", dtype=torch.float32):
    ids = torch.rand(tokens, 4, device=device).topk(2).indices
    return torch.randn(tokens, 128, device=device, dtype=dtype), ids, torch.rand(tokens, 2, device=device)


@pytest.mark.parametrize("kind", CONFIGS)
def test_experts_are_quantized_routers_are_not_and_gradients_flow(kind):
    def outcome(block):
        x = (3 * torch.randn(1, 9, 128, generator=torch.Generator().manual_seed(0))).requires_grad_()
        y = block(x)
        y = y[0] if isinstance(y, tuple) else y
        wanted = [x] + [p for name, p in block.named_parameters() if name.endswith(("_proj_bias", "gate.weight"))]
        return y, *torch.autograd.grad(y.square().sum(), wanted)

    model = model_of(kind)
    block = block_of(model)
    expected, router = outcome(block), block.gate if hasattr(block, "gate") else block.router
    ng.quantize_model(model, {"*": INT8})
    assert type(block.experts) is ng.nn.Experts
    assert type(router.weight) is nn.Parameter
    assert router in block.children()
    for actual, exact in zip(outcome(block), expected, strict=True):
        assert relative_error(actual, exact) < 0.08


@pytest.mark.parametrize(
    "kind", [kind if "Oss" in kind else pytest.param(kind, marks=pytest.mark.exhaustive) for kind in CONFIGS]
)
def test_a_whole_model_compiles_into_one_graph(kind):
    torch.compiler.reset()
    model, counter = ng.quantize_model(model_of(kind), {"*": ("fp8_row", "mxfp4")}), CompileCounterWithBackend("eager")
    with torch.no_grad():
        logits = torch.compile(model, backend=counter, fullgraph=True)(IDS, use_cache=False).logits
        assert torch.equal(logits, model(IDS, use_cache=False).logits)
    assert counter.frame_count == 1


def test_experts_compile_with_their_gradients_for_any_number_of_tokens():
    torch.compiler.reset()
    layer = experts_of().experts
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        x, ids, weights = routing(tokens)
        with torch.compiler.set_stance(stance):
            results = [run(x.requires_grad_(), ids, weights) for run in (compiled, layer)]
        assert torch.equal(*results)
        assert torch.equal(*[torch.autograd.grad(y.sum(), x)[0] for y in results])


@pytest.mark.parametrize(
    ("kind", "changes", "gate"),
    [
        ("GptOssConfig", {}, ng.Gate("silu", alpha=1.702, beta=1, limit=7, interleaved=True)),
        ("MixtralConfig", {}, ng.Gate("silu")),
        ("MixtralConfig", {"hidden_act": "gelu_pytorch_tanh"}, ng.Gate("gelu_tanh")),
        ("MixtralConfig", {"hidden_act": "quick_gelu"}, ng.Gate("silu", alpha=1.702)),
        ("Llama4TextConfig", {"hidden_act": "relu"}, ng.Gate("relu")),
    ],
)
def test_the_gate_is_found_by_running_the_module(kind, changes, gate):
    assert block_of(ng.quantize_model(model_of(kind, **changes), {"*.experts.*": INT8})).experts.gate == gate


@pytest.mark.parametrize(
    ("changes", "scheme", "cause"),
    [
        ({"hidden_act": "gelu"}, INT8, "no Gate expresses; its activation is GELUActivation"),
        ({"hidden_act": "relu2"}, INT8, "no Gate expresses"),
        ({}, ("fp8_tensor", "fp8_row"), "would mix the tokens"),
        ({}, Scheme("fp8_row", "mxfp4", smoothing=0.5), "no smoothing"),
        ({}, Scheme("mxfp4", "mxfp4", activation_rounding="floor"), "default activation_rounding"),
    ],
)
def test_experts_that_cannot_follow_a_plan_are_refused_by_name(changes, scheme, cause):
    with pytest.raises(ValueError, match=rf"layer 'model\.layers\.0\.mlp\.experts': .*{cause}"):
        ng.quantize_model(model_of("MixtralConfig", **changes), {"*.mlp.gate": None, "*": scheme})


@torch.no_grad()
def test_an_adapter_on_experts_means_what_it_does_on_the_float_ones():
    """gpt-oss's matrices are transposed, and `down_proj` is square, so no shape would show a mix-up."""
    import peft  # the GPU's tests in this file do without it

    def adapted(holder):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=4, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
        )
        return peft.inject_adapter_in_model(config, holder).experts

    floats, inputs = nn.ModuleDict({"experts": block_of(model_of("GptOssConfig")).experts}), routing()
    without, layer = floats.experts(*inputs), adapted(ng.quantize_model(copy.deepcopy(floats), {"*": INT8}))
    expected = adapted(floats)(*inputs)
    assert relative_error(without, expected) > 0.2
    assert relative_error(layer(*inputs), expected) < 0.03
    layer.merge()
    assert relative_error(layer(*inputs), expected) < 0.03


@pytest.mark.parametrize("target", ["sm90", "gfx950"])
def test_experts_are_built_for_a_target_and_on_the_meta_device(target):
    gate_up, down = ng.quantize(torch.randn(2, 256, 128), "mxfp4"), ng.quantize(torch.randn(2, 128, 128), "mxfp4")
    with ng.use(target):
        layer = ng.nn.Experts(gate_up, down, gate=ng.Gate("silu"))
        expected = ng.prepare_experts(gate_up, down, activations=torch.bfloat16, gate=ng.Gate("silu"))
        assert layer.gate_up_proj.layout == expected.gate_up.layout
        assert torch.equal(layer.state_dict()["gate_up_proj_data"], gate_up.data)
        assert layer.to("meta").state_dict()["down_proj_data"].shape == down.data.shape
        with pytest.raises(ValueError, match=r"use \[E, 2I, H\] and \[E, H, I\]"):
            ng.nn.Experts(down, down, gate=ng.Gate("silu"))


@pytest.mark.parametrize(
    ("router", "beside"), [("gate", "experts"), ("shared_expert_gate", "experts"), ("router", "mlps")]
)
def test_a_router_is_quantized_only_by_its_own_name(router, beside):
    def block():
        return nn.ModuleDict({router: nn.Linear(32, 2), beside: nn.ModuleList([nn.Linear(32, 32)])})

    assert type(ng.quantize_model(block(), {"*": INT8})[router]) is nn.Linear
    assert type(ng.quantize_model(block(), {f"*{router}": INT8})[router]) is ng.nn.Linear


def test_experts_take_vmap_and_refuse_torch_funcs_gradients():
    experts, samples = experts_of().experts, [routing(), routing()]
    mapped = torch.vmap(experts)(*map(torch.stack, zip(*samples, strict=True)))
    assert torch.equal(mapped, torch.stack([experts(*sample) for sample in samples]))
    with pytest.raises(NotImplementedError, match=r"use torch\.autograd"):
        torch.func.grad(lambda *inputs: experts(*inputs).sum())(*samples[0])


@pytest.mark.parametrize("shape", [(4, 256), (5, 128)])
def test_rows_without_routing_must_be_a_block_for_each_expert(shape):
    with pytest.raises(ValueError, match="no top_k_index"):
        experts_of().experts(torch.ones(shape))


@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_a_decode_step_of_a_block_reads_no_value_on_the_host(kind):
    """Meta tensors have none to read, and reading one would break a CUDA graph's capture."""
    plan = {"*": Scheme("nvfp4", "nvfp4", input_scale=0.01, hadamard=32)}
    block = ng.quantize_model(block_of(model_of(kind)), plan).to("meta")
    assert block(torch.ones(1, 1, 128, device="meta"))[0].shape[-1] == 128


def test_a_forward_mode_tangent_raises_and_is_not_dropped():
    experts, (x, ids, weights) = experts_of().requires_grad_(False).experts, routing()
    linear = ng.nn.Linear(ng.quantize(torch.randn(8, 128), "mxfp4"))
    with forward_ad.dual_level():
        assert torch.equal(linear(x), ng.gemm(x, linear.weight))
        for call in (linear, lambda x: experts(x, ids, weights)):
            with pytest.raises(NotImplementedError, match="jvp"):
                call(forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("fp8_row", "mxfp4", hadamard=32),
        Scheme("fp8_tensor", "fp8_tensor", input_scale="calibrated"),
        Scheme("nvfp4", "nvfp4", input_scale="calibrated"),
        Scheme(None, "int4:float32:1x32:zero_point"),
    ],
)
@torch.no_grad()
def test_experts_move_save_load_and_offload(scheme, tmp_path):
    holder, other, inputs = experts_of(scheme=scheme), experts_of(scheme=scheme, seed=1), routing()
    expected = holder.experts(*inputs)
    if scheme.hadamard is None:  # the reference's experts have no rotation
        check_moe(expected, inputs[0], holder.experts.prepared, *inputs[1:])
    floats = block_of(model_of("GptOssConfig")).experts
    assert relative_error(holder.experts.gate_up_proj, floats.gate_up_proj) < 0.15
    floats.down_proj.copy_(holder.experts.down_proj)
    assert relative_error(expected, floats(*inputs)) < 0.25
    with ng.use("sm90"):
        other.to("cpu")
    other.load_state_dict(holder.state_dict())
    assert torch.equal(other.experts(*inputs), expected)
    assert torch.equal(copy.deepcopy(other).experts(*inputs), expected)
    accelerate.disk_offload(other, tmp_path, torch.device("cpu"))
    assert torch.equal(other.experts(*inputs), expected)
    assert all(parameter.is_meta for parameter in other.parameters())


@on("sm90")
@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("scheme", [("fp8_row", "mxfp4"), (None, "mxfp4")])
@torch.no_grad()
def test_a_cuda_graph_replays_on_new_routings_and_new_weights(machine, scheme, tokens):
    layer, other = (experts_of(scheme=scheme, seed=seed).bfloat16().cuda().experts for seed in (0, 1))
    inputs, graph = routing(tokens, "cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    layer(*inputs)
    with journal() as ran, torch.cuda.graph(graph):
        y = layer(*inputs)
    assert {choice.kernel.backend for choice in ran if isinstance(choice.kernel, GemmKernel)} <= {"triton", "gluon"}
    for _ in range(2):
        for held, new in zip(inputs, routing(tokens, "cuda", torch.bfloat16), strict=True):
            held.copy_(new)
        graph.replay()
        check_moe(y, inputs[0], layer.prepared, *inputs[1:])
        layer.load_state_dict(other.state_dict())
    assert torch.equal(y, other(*inputs))


@on("sm90")
@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_each_models_block_replays_in_a_cuda_graph(machine, kind):
    def run():
        y = block(x)
        return y[0] if isinstance(y, tuple) else y

    block = block_of(ng.quantize_model(model_of(kind).bfloat16().cuda(), {"*": ("fp8_row", "mxfp4")}))
    x, graph = torch.randn(1, 9, 128, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    run()
    with torch.cuda.graph(graph):
        y = run()
    x.normal_()
    graph.replay()
    assert torch.equal(y, run())
