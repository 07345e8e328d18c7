"""Every use of vLLM's undocumented names. It is imported only once vLLM's version has been checked."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import CUDAGraphMode, VllmConfig, get_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul, SiluAndMulWithClamp
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.offloader import NoopOffloader, get_offloader
from vllm.platforms import current_platform

from narrowgemm import Gate
from narrowgemm._checkpoints.peers.layer import check_sylvester
from narrowgemm._tensor.parts import LARGEST_HADAMARD
from narrowgemm_formats import ceil_div

from .config import NAME
from .sources import Foreign, Held

# The engine.


class EngineConfig(NamedTuple):
    """`has_every_layer` is false for a pipeline stage, and beside a draft model."""

    additional_config: Any
    max_tokens: int
    local_ranks: int
    has_every_layer: bool
    loads_dummies: bool

    def distinguish_compiled_graphs(self, digest: str) -> None:
        """The additional config is part of the key to vLLM's compile cache. A draft model adds its own digest."""
        if isinstance(self.additional_config, dict):
            self.additional_config.setdefault("narrowgemm_digests", []).append(digest)


def engine_config() -> EngineConfig:
    """While vLLM builds the model."""
    config = get_current_vllm_config()
    parallel = config.parallel_config
    return EngineConfig(
        additional_config=config.additional_config,
        max_tokens=config.scheduler_config.max_num_batched_tokens * parallel.data_parallel_size,
        local_ranks=parallel.local_world_size,
        has_every_layer=parallel.pipeline_parallel_size == 1 and config.speculative_config is None,
        loads_dummies=config.load_config.load_format == "dummy",
    )


def device() -> torch.device:
    kind = torch.device(get_current_vllm_config().device_config.device)
    return torch.device("cuda", torch.cuda.current_device()) if kind.type == "cuda" else kind


def batch_invariant() -> bool:
    return bool(envs.VLLM_BATCH_INVARIANT)


def is_pipelined() -> bool:
    return bool(get_pp_group().world_size > 1)


def log_once(text: str) -> None:
    init_logger("vllm.narrowgemm").info_once("%s", text)


def offloading_fault() -> str | None:
    """Only offloading by unified addresses leaves a weight where a kernel can read it, from loading onwards."""
    offloader = get_offloader()
    in_reach = isinstance(offloader, NoopOffloader) or getattr(offloader, "uva_offloading", False)
    return None if in_reach else "weights are offloaded and copied back for each step"


# In `vllm.models`, the families whose code leaves the weights of quantized layers to their methods.
_PLAIN_FAMILIES = ("common", "deepseek_v32", "minicpm5_moe", "mistral", "nemotron_h", "qwen3_5")


def _check_family(model: Any) -> None:
    for module in model.modules():
        match type(module).__module__.split("."):
            case ["vllm", "models", family, *_] if family not in _PLAIN_FAMILIES:
                if any(map(is_quantizable, module.modules())):
                    raise ValueError(
                        f"narrowgemm cannot serve {type(model).__name__}, since vLLM's code for {family} gives "
                        "layers' weights to kernels of its own; leave out --quantization"
                    )


@cache
def adapt_built_models(adapt: Callable[[Any], None]) -> None:
    """Wraps the function that vLLM calls with each model that it has built, to `adapt` it and to mend its loading.

    - A model whose config has a `stored` checkpoint loads its tensors through that one's `for_vllm`. vLLM's own hook
      for this comes too late, after a model's `load_weights` has changed tensors by their names.
    - A model may have replaced a float weight's loader, as Mamba 2 does. It would write into the meta placeholder.
    """
    record_metadata = loader_utils.record_metadata_for_reloading

    def after_building(model: Any) -> None:
        config = get_current_vllm_config()
        ours = [each for each in model.modules() if isinstance(getattr(each, "quant_method", None), _ProcessedOnce)]
        if ours or config.model_config.quantization == NAME:
            _check_family(model)
            adapt(model)
        for layer in ours:
            if layer.quant_method.uses_meta_device:
                layerwise.initialize_online_processing(layer)
        if (stored := getattr(config.quant_config, "stored", None)) is not None:
            load = model.load_weights
            model.load_weights = lambda weights, *args, **kwargs: load(stored.for_vllm(weights), *args, **kwargs)
        record_metadata(model)

    loader_utils.record_metadata_for_reloading = after_building


# Its compiled graphs.

GraphPass: Any = InductorPass
NORM, ADD_AND_NORM = torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default


@cache
def add_graph_pass(kind: type) -> None:
    """To every graph that is compiled from now on. vLLM sorts the nodes and drops the dead ones, before it and after.

    The compilation config takes passes too, but a model from transformers has copied that before it builds any layer.
    """
    configure = PostGradPassManager.configure

    def with_ours(manager: Any, config: Any) -> None:
        configure(manager, config)
        manager.add(manager.post_cleanup)  # vLLM's own fusions can leave a node ahead of its inputs
        manager.add(kind())

    PostGradPassManager.configure = with_ours


# Outside a CUDA graph, a step with a new number of tokens can cost the host more than 2048 tokens cost the GPU.
_WIDER_GRAPHS = (*range(64, 1024, 64), *range(1024, 2049, 128))


@cache
def widen_default_cuda_graphs() -> None:
    """In configs that are made from now on with our flag, unless the user, the model or the platform chose sizes."""
    resolve = VllmConfig._split_cudagraph_capture_sizes

    def with_ours(config: Any, legacy_sizes: bool, *more: Any) -> None:
        graphs = config.compilation_config
        by_platform = current_platform.get_cudagraph_capture_defaults(config).max_prefill_tokens
        chosen = (
            graphs.prefill_cudagraph_capture_token_sizes,
            graphs.max_prefill_cudagraph_capture_tokens,
            by_platform,
        )
        ours = (
            config.model_config.quantization == NAME and graphs.cudagraph_mode.mixed_mode() == CUDAGraphMode.PIECEWISE
        )
        if ours and not legacy_sizes and all(each is None for each in chosen):
            usual, most = graphs.cudagraph_capture_sizes, config.scheduler_config.max_num_batched_tokens
            graphs.prefill_cudagraph_capture_token_sizes = usual + [n for n in _WIDER_GRAPHS if usual[-1] < n <= most]
        resolve(config, legacy_sizes, *more)

    VllmConfig._split_cudagraph_capture_sizes = with_ours


# Its layers.


def is_experts(layer: Any) -> bool:
    return isinstance(layer, RoutedExperts)


def is_quantizable(layer: Any) -> bool:
    return isinstance(layer, LinearBase | RoutedExperts)


def float_method(layer: Any) -> Any:
    return None if is_experts(layer) else UnquantizedLinearMethod()


def after_loading(layer: Any, function: Callable[[], None]) -> None:
    """vLLM calls this method of any module that has one, once every quantization method has processed its weights."""
    if not hasattr(layer, "process_weights_after_loading"):
        layer.process_weights_after_loading = function


# Latent attention, Gemma 3n, Isaac and classifiers convert other tensors to the type of these layers' weights.
_READ_BY_MODELS = (".kv_b_proj", ".modality_router", ".vision_embedding.1", ".score")


def linear_fault(layer: Any) -> str | None:
    """Why this layer's weight must be as vLLM would hold it. A model's own `forward` has kernels for some GPUs."""
    if is_experts(layer):
        return None
    read = f".{layer.prefix}".endswith(_READ_BY_MODELS) or type(layer).forward.__module__ != LinearBase.__module__
    return "the model reads its weight" if read else None


def may_follow_norm(layer: Any) -> bool:
    return not isinstance(layer, RowParallelLinear)


def applied_bias(layer: Any) -> torch.Tensor | None:
    skipped = layer.skip_bias_add or (isinstance(layer, RowParallelLinear) and layer.tp_rank > 0)
    return None if skipped else layer.bias


def fused_parts(shard_id: Any, count: int) -> list[int]:
    """Which of a fused layer's parts a weight loader's `shard_id` names."""
    if shard_id is None:
        return list(range(count))
    named = shard_id if isinstance(shard_id, tuple) else (shard_id,)
    return ["qkv".index(part) if isinstance(part, str) else part for part in named]


def is_primitive(module: Any) -> bool:
    return isinstance(module, LinearBase | CustomOp)


def gate_applied_by(module: Any) -> Gate | None:
    """By the exact class, since a subclass may compute anything."""
    if type(module) is SiluAndMul:
        return Gate("silu")
    if type(module) is SiluAndMulWithClamp:
        return Gate("silu", alpha=module.alpha, beta=module.beta, limit=module.swiglu_limit)
    return Gate("gelu_tanh") if type(module) is GeluAndMul and module.approximate == "tanh" else None


def has_lora() -> bool:
    return get_current_vllm_config().lora_config is not None


class ExpertShare(NamedTuple):
    """The global ids of this rank's experts, and which of `ranks` equal parts it has of each one's I."""

    experts: list[int]
    rank: int
    ranks: int


def expert_share(layer: Any) -> ExpertShare:
    local = {layer._map_global_expert_id_to_local_expert_id(each): each for each in range(layer.global_num_experts)}
    parallel = layer.moe_config.moe_parallel_config
    return ExpertShare([local[index] for index in range(layer.local_num_experts)], parallel.tp_rank, parallel.tp_size)


def skip_other_ranks_experts(layer: Any, names: Sequence[str]) -> None:
    """A layer is processed once its own experts are in. vLLM still looks up those parameters for the others'."""

    def weight_loader(*, weight_name: str, expert_id: int, **_: Any) -> bool:
        if layer._map_global_expert_id_to_local_expert_id(expert_id) >= 0:
            raise ValueError(f"{weight_name} arrived after its layer was complete; is it in the checkpoint twice?")
        return False

    for name in names:
        if not hasattr(layer, name):
            setattr(layer, name, SimpleNamespace())
        getattr(layer, name).weight_loader = weight_loader


def stack_names(layer: Any) -> dict[str, str]:
    """What these experts' loader calls transformers' stacks of floats. It skips any other name in silence."""
    return {"gate_up_proj": "w13", "down_proj": "w2"} if layer.ckpt_gate_proj_name == "w1" else {}


def _is_gpt_oss(layer: Any) -> bool:
    return type(layer).__name__ == "GptOssRoutedExperts"


def expert_sizes(layer: Any, foreign: bool) -> tuple[int, int, int]:
    """E, H and I on this rank. gpt-oss's loader gives each rank whole MX groups, and leaves the rest zero."""
    unit = 32 if foreign and _is_gpt_oss(layer) else 1
    inner = ceil_div(layer.moe_config.intermediate_size_per_partition, unit) * unit
    return layer.local_num_experts, layer.hidden_size, inner


def gate_of(layer: Any) -> Gate | None:
    """As vLLM's `apply_moe_activation` computes it."""
    moe = layer.moe_config
    match moe.activation.value:
        case "silu":
            return Gate("silu", limit=moe.swiglu_limit)
        case "gelu_tanh":
            return Gate("gelu_tanh")
        case "swigluoai":
            return Gate("silu", alpha=1.702, beta=1.0, limit=7.0, interleaved=True)
        case "swigluoai_uninterleave":
            return Gate("silu", alpha=moe.swiglu_alpha or 1.0, beta=moe.swiglu_beta or 0.0, limit=moe.swiglu_limit)
    return None


def experts_fault(layer: Any, own_method: Any) -> str | None:
    """Why these experts need vLLM's own kernels, whatever their format."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    faults = {
        f"its activation is {moe.activation.value}": gate_of(layer) is None,
        "expert load balancing is on": parallel.enable_eplb,
        f"its tokens are exchanged by {parallel.all2all_backend}": parallel.use_all2all_kernels
        and parallel.all2all_backend != "allgather_reducescatter",
        "LoRA is on": has_lora(),
        "its shared experts are fused with the routed ones": layer.expert_map_manager.num_fused_shared_experts,
        "its ranks' shards are padded": moe.tp_shard_with_padding,
        "gpt-oss's loader depends on the method": own_method
        and _is_gpt_oss(layer)
        and "mxfp4" not in getattr(own_method, "weight_dtype", ""),
    }
    return next((fault for fault, applies in faults.items() if applies), None)


# The bases of our methods. vLLM reloads subclasses of its online methods layer by layer, through the checkpoint's
# parameters. It would write into any other method's parameters in place, which ours have replaced.


def _check_floats_arrived(layer: Any) -> None:
    """vLLM gives zeros for a placeholder whose loader was never called. Its dummy weights are not zeros."""
    loading, name = layerwise.get_layerwise_info(layer), "w13_weight" if is_experts(layer) else "weight"
    first_load = loading.can_load() and loading.kernel_tensors is None
    if first_load and name not in dict(loading.loaded_weights) and not getattr(layer, name).any():
        raise ValueError(
            f"narrowgemm got no weight for {layer.layer_name if is_experts(layer) else layer.prefix}: the checkpoint "
            "lacks it, or the model loads it in a way of its own; give that layer null in the plan"
        )


class _ProcessedOnce:
    def process(self, layer: Any) -> None:
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM may call it twice after a load. It clears the flag before a reload."""
        if not getattr(layer, "_already_called_process_weights_after_loading", False):
            _check_floats_arrived(layer)
            self.process(layer)
            layer._already_called_process_weights_after_loading = True


def _count_repeats(layer: Any, names: Sequence[str], parts: int) -> None:
    """vLLM takes a reload for complete by counting elements, and each fused part writes these parameters whole."""
    for name in names:
        if (parameter := getattr(layer, name, None)) is not None:
            parameter.weight_loader_numel = parts * parameter.numel()


class LinearMethod(_ProcessedOnce, OnlineLinearBase):  # type: ignore[misc]
    """It creates the parameters of `own_method`, vLLM's for the checkpoint, or else a float weight.

    A float weight is allocated only when its tensors have all arrived, and is then processed at once.
    """

    supports_pre_processed_weights = False

    def __init__(self, own_method: Any, floats: bool) -> None:
        super().__init__()
        self.uses_meta_device, self.requantization_source = floats, own_method  # the layer picks its loader by this

    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        own_method, self.requantization_source = self.requantization_source, None
        if own_method is None:
            super().create_weights(layer, *arguments, **keywords)
        else:
            with skip_checkpoint_backend_selection():
                own_method.create_weights(layer, *arguments, **keywords)
            shared_scale = getattr(layer, "input_scale", None) is not None and layer.input_scale.numel() == 1
            shared = ["weight_shape", "input_rotation", *["input_scale"] * shared_scale]
            _count_repeats(layer, shared, len(layer.output_partition_sizes))
            vars(layer).pop("scheme", None)  # vLLM's log would name its kernel


class ExpertsMethod(_ProcessedOnce, OnlineMoEMethodBase):  # type: ignore[misc]
    """As `LinearMethod`. gpt-oss's loader writes into the parameters directly, so its floats are held until the end."""

    supports_eplb = False
    topk_indices_dtype = torch.int32

    def __init__(self, layer: Any, own_method: Any, floats: bool) -> None:
        super().__init__(layer.moe_config)
        self._own_method, self._inner = own_method, expert_sizes(layer, own_method is not None)[2]
        self.uses_meta_device = floats and not _is_gpt_oss(layer)
        self.weight_dtype = getattr(own_method, "weight_dtype", "")  # gpt-oss's loader reads it
        if "ModelOpt" in type(own_method).__name__:  # the experts' loader goes by this name
            self.requantization_source = own_method

    def maybe_roundup_sizes(self, hidden_size: int, *_: Any, **__: Any) -> tuple[int, int]:
        return hidden_size, self._inner

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_parameters(self, layer: Any, sizes: Sequence[int], **more: Any) -> None:
        if self._own_method is not None:
            with skip_checkpoint_backend_selection():
                self._own_method.create_weights(layer, *sizes, **more)
            shared_scale = getattr(layer, "w13_input_scale", None) is not None and layer.w13_input_scale.ndim == 1
            _count_repeats(layer, ["w13_weight_shape", *["w13_input_scale"] * shared_scale], 2)
        elif self.uses_meta_device:
            super().create_weights(layer, *sizes, **more)
        else:
            with skip_checkpoint_backend_selection():
                UnquantizedFusedMoEMethod(layer.moe_config).create_weights(layer, *sizes, **more)


# Other quantizers' checkpoints.

_BY_CONTENT = ("auto_gptq", "auto_awq", "modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")
_BY_NAME = ("awq", "fp8", "compressed-tensors", "quark", "gpt_oss_mxfp4", "mxfp4", "mxfp8")


def own_config(checkpoint: dict[str, Any]) -> Any:
    """The config that vLLM would use for a checkpoint's `quantization_config`."""
    claims = (get_quantization_config(name).override_quantization_method(checkpoint, None) for name in _BY_CONTENT)
    name = next(filter(None, claims), None) or checkpoint.get("quant_method")
    if name not in (*_BY_CONTENT, *_BY_NAME):
        raise ValueError(f"narrowgemm does not read checkpoints quantized by {name!r}; leave out --quantization")
    return get_quantization_config(name).from_config(checkpoint)


_FORMATS = {
    getattr(quant_utils, key): format
    for format, keys in {
        "fp8_tensor": ["kFp8StaticTensorSym"],
        "fp8_row": ["kFp8StaticChannelSym", "kFp8StaticTokenSym", "kFp8DynamicTokenSym", "kFp8DynamicTensorSym"],
        "fp8_group128": ["kFp8Dynamic128Sym"],
        "fp8_block128": ["kFp8Static128BlockSym"],
        "int8_row": ["kInt8StaticChannelSym", "kInt8DynamicTokenSym"],
        "mxfp8": ["kMxfp8Static", "kMxfp8Dynamic"],
        "mxfp4": ["kMxfp4Static", "kMxfp4Dynamic"],
        "nvfp4": ["kNvfp4Static", "kNvfp4Dynamic"],
    }.items()
    for key in keys
} | {None: None}


def _by_keys(activations: Any, weights: Any) -> Held:
    return Held(_FORMATS.get(activations, ...), _FORMATS.get(weights))


def _fp8(weights: Any, static: bool) -> Held:
    """A dynamic tensor scale becomes one for each token, as in vLLM on CUDA."""
    format = _FORMATS.get(weights)
    return Held("fp8_tensor" if static else "fp8_group128" if format == "fp8_block128" else "fp8_row", format)


def _held(method: Any, input_bits: Callable[[], int | None]) -> Held | None:
    """By the exact class of a method or of its scheme, since a subclass may hold anything."""
    match type(method).__name__:
        case "Fp8LinearMethod" | "CompressedTensorsW8A8Fp8" | "QuarkW8A8Fp8" | "QuarkW8A8Fp8PerBlock":
            return _by_keys(method.activation_quant_key, method.weight_quant_key)
        case "QuarkOCP_MX" | "QuarkOCP_MX_MoEMethod":
            return _by_keys(method.activation_quant_key, method.weight_quant_key)
        case "ModelOptLinearMethod" if type(method.fmt).__name__ == "FormatScheme":
            return _by_keys(method.spec.activation, method.spec.weight)
        case "CompressedTensorsW8A16Fp8":
            return _by_keys(None, method.weight_quant_key)
        case "Fp8MoEMethod" if method.weight_scale_refine is None:
            return _fp8(method.weight_quant_key, method.quant_config.activation_scheme == "static")
        case "CompressedTensorsW8A8Fp8MoEMethod" if method.weight_block_size in (None, [128, 128]):
            return _fp8(method.weight_quant_key, method.static_input_scales)
        case "QuarkW8A8Fp8MoEMethod":
            return _fp8(method.weight_quant_key, method.static_input_scales)
        case "ModelOptFp8MoEMethod":
            return Held("fp8_tensor", "fp8_tensor")
        case "CompressedTensorsW8A8Int8" if method.input_symmetric:
            weights = "int8_row" if method.strategy == "channel" else "int8_tensor"
            return Held("int8_tensor" if method.is_static_input_scheme else "int8_row", weights)
        case "CompressedTensorsW8A8Int8MoEMethod":
            return Held("int8_row", "int8_row")
        case "CompressedTensorsW8A8Mxfp8":
            return Held("mxfp8", "mxfp8")
        case "CompressedTensorsW4A4Mxfp4":
            return Held({None: None, 4: "mxfp4"}.get(input_bits(), ...), "mxfp4")
        case "GptOssMxfp4MoEMethod" | "CompressedTensorsW4A4Mxfp4MoEMethod":
            return Held(_FORMATS.get(method.activation_key, ...), "mxfp4")
        case "CompressedTensorsW4A4Fp4" | "CompressedTensorsW4A4Nvfp4MoEMethod" | "ModelOptNvFp4FusedMoE":
            plain = not getattr(method, "per_token_activation", False) and not getattr(method, "csf_scales", False)
            return Held(None if method.use_a16 else "nvfp4", "nvfp4") if plain else None
        case "CompressedTensorsWNA16" | "CompressedTensorsWNA16MoEMethod" if not getattr(method, "input_quant", None):
            return Held.integers(method.num_bits, method.group_size, method.symmetric, "compressed_tensors")
        case "AutoGPTQLinearMethod" | "AutoGPTQMoEMethod" if method.quant_config.is_sym:
            return Held.integers(method.quant_config.quant_type.size_bits, method.quant_config.group_size, True, "gptq")
        case "AutoAWQMarlinLinearMethod" | "AutoAWQLinearMethod" | "AutoAWQMoEMethod":
            config = method.quant_config
            return (
                Held.integers(4, config.group_size, not config.zero_point, "awq") if config.weight_bits == 4 else None
            )
        case "QuarkW4A16Int4" if method.group_size != -1:
            packing = "quark_reorder" if method.pack_reorder else "quark_order"
            return Held.integers(4, method.group_size, method.is_symmetric, packing, 0 if method.is_symmetric else 8)
    return None


def _transforms() -> Any:
    """This module cannot be imported before vLLM's compressed-tensors config is."""
    return import_module("vllm.model_executor.layers.quantization.compressed_tensors.transform.linear")


def _is_our_rotation(size: int | None) -> bool:
    return size is not None and size.bit_count() == 1 and 2 <= size <= LARGEST_HADAMARD


def _shared_rotation(inputs: Sequence[Any], outputs: Sequence[Any], parts: int) -> int | None:
    """The block size, if compressed-tensors' transforms of a layer's parts are one rotation that we have."""
    if outputs or len(inputs) != parts or any(each.scheme != inputs[0].scheme for each in inputs):
        return None
    scheme = inputs[0].scheme
    return (
        scheme.head_dim
        if scheme.type == "hadamard" and not scheme.randomize and _is_our_rotation(scheme.head_dim)
        else None
    )


def rotation_of_experts(config: Any, layer: Any, prefix: str) -> int | None:
    """vLLM has no transforms for experts, and would run them without."""
    described = getattr(config, "transform_config", None)
    if described is None:
        return None
    names = [name for name in (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name) if name]
    expert = torch.nn.Linear(1, 1, device="meta")
    found = [_transforms().get_linear_transform_schemes(expert, f"{prefix}.0.{name}", described, {}) for name in names]
    inputs, outputs = ([each for by_part in side for each in by_part.values()] for side in zip(*found, strict=True))
    size = _shared_rotation(inputs, outputs, len(names))
    if size is None and (inputs or outputs):
        raise ValueError(f"{prefix} has transforms other than one block Hadamard rotation of all its experts' inputs")
    return size


def _accept_matrix(layer: Any, name: str) -> None:
    """A place for compressed-tensors' stored rotation, which is checked and not kept."""

    def weight_loader(param: torch.Tensor, matrix: torch.Tensor, *_: Any, **__: Any) -> None:
        check_sylvester(f"the rotation of {layer.prefix}", matrix)

    holder = torch.nn.Module()
    holder.weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    vars(holder.weight)["weight_loader"] = weight_loader
    layer.register_module(name, holder)


def _without_rotation(config: Any, layer: Any, prefix: str, method: Any) -> tuple[Any, int | None]:
    """The method inside one that only rotates its input as our quantizers can, and the size of the blocks."""
    if is_experts(layer):
        return method, rotation_of_experts(config, layer, prefix)
    if type(method).__name__ == "InputHadamardLinearMethod" and _is_our_rotation(method.size):
        return method.quant_method, method.size
    if hasattr(method, "input_tfms"):
        inputs, outputs = list(method.input_tfms.values()), list(method.output_tfms.values())
        parts = _transforms().get_layer_partition_names(prefix, config.packed_modules_mapping)
        if size := _shared_rotation(inputs, outputs, len(parts)):
            _accept_matrix(layer, f"{inputs[0].scheme_name}_input")
            return method.quant_method, size
    return method, None


def foreign_source(config: Any, layer: Any, prefix: str, own_method: Callable[[], Any]) -> Foreign | str:
    """How to read a layer through vLLM's own method, or why we do not."""
    with skip_checkpoint_backend_selection():
        whole = own_method()
    method, hadamard = _without_rotation(config, layer, prefix, whole)
    if method is None or type(method).__name__.startswith("Unquantized"):
        return "it is stored in floats"
    by_scheme = type(method).__name__ in ("CompressedTensorsLinearMethod", "QuarkLinearMethod")
    described = layer.scheme if by_scheme else method

    def input_bits() -> int | None:
        return getattr(config.get_scheme_dict(layer, prefix)["input_activations"], "num_bits", None)

    held = _held(described, input_bits)
    if held is None or held.scheme is None:
        return f"narrowgemm does not read what {type(described).__name__} holds"
    loads_its_rotation = type(whole).__name__ == "InputHadamardLinearMethod"
    return Foreign(held.scheme, whole if loads_its_rotation else method, held.packing, hadamard)
