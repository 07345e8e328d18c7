"""The sizes of vLLM's CUDA graphs. Its CPU platform captures none, so these resolve them as a GPU's config would."""

import pytest
import transformers

USUAL = [1, 2, 4, 8, 16, 24, 32]
WIDER = [*USUAL, *range(64, 1024, 64), *range(1024, 2049, 128)]


def prefill_sizes(folder, quantization, most_tokens, **compilation):
    from vllm.config import CompilationConfig
    from vllm.engine.arg_utils import EngineArgs

    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    limits = {"max_num_seqs": 16, "max_num_batched_tokens": most_tokens, "max_model_len": 512}
    config = EngineArgs(
        str(folder), quantization=quantization, skip_tokenizer_init=True, **limits
    ).create_engine_config()
    config.compilation_config = CompilationConfig(**{"cudagraph_mode": "FULL_AND_PIECEWISE"} | compilation)
    config.model_config.enforce_eager = False
    config._set_cudagraph_sizes()
    return config.compilation_config.prefill_cudagraph_capture_token_sizes


@pytest.mark.parametrize(
    ("quantization", "most_tokens", "compilation", "expected"),
    [
        ("narrowgemm", 8192, {}, WIDER),
        ("narrowgemm", 600, {}, [size for size in WIDER if size <= 600]),
        (None, 8192, {}, USUAL),
        ("narrowgemm", 8192, {"cudagraph_mode": "FULL"}, USUAL),
        ("narrowgemm", 8192, {"max_cudagraph_capture_size": 16}, USUAL[:5]),
        ("narrowgemm", 8192, {"max_prefill_cudagraph_capture_tokens": 16}, USUAL[:5]),
        ("narrowgemm", 8192, {"prefill_cudagraph_capture_token_sizes": [48]}, [48]),
    ],
)
def test_the_flag_widens_only_the_default_sizes(quantization, most_tokens, compilation, expected, tmp_path):
    from narrowgemm_vllm.vllm_internals import widen_default_cuda_graphs

    if quantization is None:
        widen_default_cuda_graphs()  # as an earlier engine in this process would
    assert prefill_sizes(tmp_path, quantization, most_tokens, **compilation) == expected
