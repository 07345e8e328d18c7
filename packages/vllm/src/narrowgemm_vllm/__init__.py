"""A vLLM plug-in: `vllm serve MODEL --quantization narrowgemm`."""


def register() -> None:
    """vLLM calls this in each of its processes. It adds a name for `--quantization`, and changes nothing else."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from .config import NAME, NarrowgemmConfig

    register_quantization_config(NAME)(NarrowgemmConfig)
