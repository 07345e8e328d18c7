"""AITER's GEMMs, quantizers and shuffles, with its argument order, layouts and rounding.

docs/migrating.md lists every difference.
"""

from . import dtypes
from ._gemms_block import (
    gemm_a8w8_blockscale,
    gemm_a8w8_blockscale_bpreshuffle,
    gemm_a8w8_blockscale_preshuffle,
    gemm_afp8wfp8,
)
from ._gemms_mxfp4 import gemm_a4w4, gemm_a8w4_preshuffle, gemm_a8wfp4, gemm_afp4wfp4, gemm_afp4wfp4_preshuffle
from ._gemms_row import gemm_a8w8, gemm_a8w8_bpreshuffle, gemm_a8w8_CK, gemm_a8w8_per_token_scale, gemm_a8w8_preshuffle
from ._quantizers import (
    QuantType,
    dynamic_mxfp4_quant,
    dynamic_per_tensor_quant,
    dynamic_per_token_quant_fp8_i8,
    dynamic_per_token_scaled_quant,
    get_hip_quant,
    per_1x32_f4_quant_hip,
    per_1x32_mx_quant_hip,
    per_group_quant_hip,
    per_tensor_quant_hip,
    per_token_quant_hip,
    pertoken_quant,
    static_per_tensor_quant,
)
from ._shuffles import e8m0_shuffle, shuffle_scale, shuffle_weight

__all__ = [
    "QuantType",
    "dtypes",
    "dynamic_mxfp4_quant",
    "dynamic_per_tensor_quant",
    "dynamic_per_token_quant_fp8_i8",
    "dynamic_per_token_scaled_quant",
    "e8m0_shuffle",
    "gemm_a4w4",
    "gemm_a8w4_preshuffle",
    "gemm_a8w8",
    "gemm_a8w8_CK",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_bpreshuffle",
    "gemm_a8w8_blockscale_preshuffle",
    "gemm_a8w8_bpreshuffle",
    "gemm_a8w8_per_token_scale",
    "gemm_a8w8_preshuffle",
    "gemm_a8wfp4",
    "gemm_afp4wfp4",
    "gemm_afp4wfp4_preshuffle",
    "gemm_afp8wfp8",
    "get_hip_quant",
    "per_1x32_f4_quant_hip",
    "per_1x32_mx_quant_hip",
    "per_group_quant_hip",
    "per_tensor_quant_hip",
    "per_token_quant_hip",
    "pertoken_quant",
    "shuffle_scale",
    "shuffle_weight",
    "static_per_tensor_quant",
]
