"""A vLLM plug-in for tests: plain torch in place of the C++ that a CUDA build of vLLM lacks on a CPU."""

from functools import cache

import torch


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """Each cache is [blocks, heads, block size, head size]."""
    kept, size = (slot_mapping >= 0).nonzero()[:, 0], key_cache.shape[2]
    slots = slot_mapping[kept].long()
    key_cache[slots // size, :, slots % size], value_cache[slots // size, :, slots % size] = key[kept], value[kept]


def attend(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    sliding_window,
    block_table,
    s_aux=None,
    **_,
):
    """Causal attention over a paged cache. `s_aux` has each head's attention sink."""
    starts = query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(starts[request], starts[request + 1])
        q = query[rows].transpose(0, 1).float()
        heads, count, _ = q.shape
        blocks = block_table[request, : -(-length // key_cache.shape[2])].long()
        k, v = (
            part[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float().repeat_interleave(heads // part.shape[1], 0)
            for part in (key_cache, value_cache)
        )
        distance = torch.arange(length - count, length)[:, None] - torch.arange(length)
        visible = (distance >= 0) & (distance < (sliding_window if sliding_window > 0 else length))
        scores = (q @ k.mT * scale).masked_fill(~visible, -torch.inf)
        if s_aux is not None:
            scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, count, 1)], -1)
        output[rows] = (scores.softmax(-1)[..., :length] @ v).transpose(0, 1)


def run_experts(out, x, gate_up, down, gate_up_bias, down_bias, weights, ids, weight_input, activation, isa):
    """For the float experts that stay with vLLM."""
    assert (activation, gate_up_bias, weight_input) == ("silu", None, False)
    gate, up = torch.einsum("th,tknh->tkn", x.float(), gate_up[ids].float()).chunk(2, -1)
    out.copy_(torch.einsum("tki,tkhi,tk->th", torch.nn.functional.silu(gate) * up, down[ids].float(), weights.float()))


def pack_experts(weight, packed, isa):
    packed.copy_(weight)


@cache
def register():
    from vllm import _cpu_ops
    from vllm.model_executor.layers import utils
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    torch.ops._C.prepack_moe_weight, torch.ops._C.cpu_fused_moe = pack_experts, run_experts
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    utils.check_cpu_sgl_kernel = lambda *_: False
    CPUAttentionBackend.supports_batch_invariance = classmethod(lambda _: True)  # `attend` takes a request at a time
    return library
