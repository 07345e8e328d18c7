"""A linear layer through the AITER front, called as vLLM and SGLang call it, takes AITER's two launches."""

from functools import partial

import pytest
import torch

from narrowgemm.backend import journal
from narrowgemm.compat import aiter
from narrowgemm.compat.aiter import QuantType, dtypes
from narrowgemm_emulator import emulate

pytestmark = pytest.mark.emulated

N = K = 4096
# Torch's operations that a GPU does no work for.
ON_THE_HOST = {
    *("alias", "as_strided", "detach", "expand", "narrow", "numpy_T", "permute", "reshape", "select", "slice", "t"),
    *("transpose", "unsqueeze", "view", "empty", "empty_strided", "new_empty", "empty_like", "to"),
    *("atleast_2d", "flatten"),
}


def codes(*shape, dtype=torch.uint8):
    return torch.empty(shape, dtype=dtype)


def per_token(x, shuffled):
    data, scale = torch.empty_like(x, dtype=dtypes.fp8), x.new_empty(len(x), 1, dtype=dtypes.fp32)
    aiter.dynamic_per_token_scaled_quant(data, x, scale)
    gemm = aiter.gemm_a8w8_bpreshuffle if shuffled else aiter.gemm_a8w8_CK
    gemm(data, codes(N, K, dtype=dtypes.fp8), scale, torch.empty(N, 1), None, dtypes.bf16)


def static_per_tensor(x):
    data, scale = torch.empty_like(x, dtype=dtypes.fp8), torch.empty(1)
    aiter.static_per_tensor_quant(data, x, scale)
    aiter.gemm_a8w8(data, codes(N, K, dtype=dtypes.fp8), scale, scale, backend="triton")


def by_block(x, shuffled):
    data, scale = aiter.get_hip_quant(QuantType.per_1x128)(x, quant_dtype=dtypes.fp8, transpose_scale=shuffled)
    gemm = aiter.gemm_a8w8_blockscale_bpreshuffle if shuffled else aiter.gemm_a8w8_blockscale
    gemm(data, codes(N, K, dtype=dtypes.fp8), scale, torch.empty(N // 128, K // 128), dtype=dtypes.bf16)


def plain_mxfp4(x):
    data, scale = aiter.dynamic_mxfp4_quant(x)
    aiter.gemm_afp4wfp4(data, codes(N, K // 2), scale, codes(K // 32, N).T, dtypes.bf16, x.new_empty(len(x), N))


def shuffled_mxfp4(x, hadamard_rotate):
    data, scale = aiter.per_1x32_f4_quant_hip(x, shuffle=True, hadamard_rotate=hadamard_rotate)
    aiter.gemm_a4w4(data, codes(N, K // 2), scale, codes(N, K // 32), dtype=dtypes.bf16)


def triton_shuffled_mxfp4(x):
    data, scale = (part.view(torch.uint8) for part in aiter.per_1x32_f4_quant_hip(x, shuffle=len(x) >= 32))
    scale = scale.view(len(scale) // 32, -1) if len(x) >= 32 else scale
    aiter.gemm_afp4wfp4_preshuffle(data, codes(N // 16, 8 * K), scale, codes(N // 32, K), dtypes.bf16)


PATHS = {
    "per token": partial(per_token, shuffled=False),
    "per token, shuffled": partial(per_token, shuffled=True),
    "static per tensor": static_per_tensor,
    "by block": partial(by_block, shuffled=False),
    "by block, shuffled": partial(by_block, shuffled=True),
    "MXFP4": plain_mxfp4,
    "MXFP4, shuffled": partial(shuffled_mxfp4, hadamard_rotate=False),
    "MXFP4, shuffled for Triton": triton_shuffled_mxfp4,
}


@pytest.mark.parametrize("m", [5, *(pytest.param(m, marks=pytest.mark.exhaustive) for m in (1, 16, 64, 2048))])
@pytest.mark.parametrize("path", PATHS)
def test_a_layer_is_one_quantizer_and_one_tuned_gemm(path, m):
    x = torch.empty(m, K, dtype=dtypes.bf16)
    with emulate("gfx950", workgroups=[]) as run, journal() as ran:
        PATHS[path](x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            PATHS[path](x)
    operations = {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}
    assert operations <= ON_THE_HOST
    assert len(run.launches) == 2 * 2, [launch.name for launch in run.launches]
    assert ran[-1].kernel.backend in ("gluon", "flydsl")
