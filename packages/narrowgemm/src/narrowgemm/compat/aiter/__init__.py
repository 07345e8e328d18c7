"""AITER's GEMMs, quantizers and shuffles, with its argument order, layouts and rounding.

docs/migrating.md lists every difference.
"""

from ._gemms import (
    gemm_a4w4,
    gemm_a8w4_preshuffle,
    gemm_a8w8,
    gemm_a8w8_blockscale,
    gemm_a8w8_bpreshuffle,
    gemm_a8w8_preshuffle,
    gemm_a8wfp4,
    gemm_afp4wfp4,
)
from ._quantizers import (
    dynamic_mxfp4_quant,
    dynamic_per_token_quant_fp8_i8,
    dynamic_per_token_scaled_quant,
    per_1x32_f4_quant_hip,
    per_group_quant_hip,
    per_token_quant_hip,
    pertoken_quant,
)
from ._repacked import weights_changed
from ._shuffles import shuffle_scale, shuffle_weight

__all__ = [
    "dynamic_mxfp4_quant",
    "dynamic_per_token_quant_fp8_i8",
    "dynamic_per_token_scaled_quant",
    "gemm_a4w4",
    "gemm_a8w4_preshuffle",
    "gemm_a8w8",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_bpreshuffle",
    "gemm_a8w8_preshuffle",
    "gemm_a8wfp4",
    "gemm_afp4wfp4",
    "per_1x32_f4_quant_hip",
    "per_group_quant_hip",
    "per_token_quant_hip",
    "pertoken_quant",
    "shuffle_scale",
    "shuffle_weight",
    "weights_changed",
]
