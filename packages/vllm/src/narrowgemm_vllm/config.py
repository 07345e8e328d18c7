"""What `--quantization narrowgemm` selects.

Every vLLM process imports this file, whatever it serves. So it uses only vLLM's documented plug-in interface, and
imports the rest of the package only once the flag is given and vLLM's version has been checked.
"""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "narrowgemm"
TESTED_VLLM = (0, 36)


def check_version() -> None:
    installed, tested = version("vllm"), ".".join(map(str, TESTED_VLLM))
    if Version(installed).release[:2] != TESTED_VLLM:
        raise RuntimeError(
            f"narrowgemm's plug-in was tested with vLLM {tested}, and {installed} is installed; "
            f"install 'vllm=={tested}.*', or a narrowgemm that supports this vLLM"
        )


def _switch_on() -> None:
    check_version()
    from .vllm_internals import widen_default_cuda_graphs

    widen_default_cuda_graphs()


class NarrowgemmConfig(QuantizationConfig):  # type: ignore[misc]
    """For a float checkpoint, or with `stored`, the `quantization_config` of one that narrowgemm wrote."""

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        _switch_on()
        from .stored import StoredCheckpoint

        super().__init__()
        self.stored = None if stored is None else StoredCheckpoint(stored)

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        """Whether a GPU has kernels is decided for each layer."""
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None) -> Any:
        """Otherwise vLLM refuses the flag for a checkpoint that names another method."""
        return NAME if user_quant == NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Another quantizer's checkpoint keeps vLLM's own config, with our say in each layer's method."""
        if config.get("quant_method") == NAME:
            return cls(config)
        _switch_on()
        from .assignment import with_our_methods

        return with_our_methods(config)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from .assignment import method_for

        return method_for(self, layer, prefix)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        if self.stored is not None:
            self.stored.rename(hf_to_vllm_mapper.map_name)
