"""Count the main loops of AITER's Triton, Gluon and FlyDSL kernels at prefill, as ours are counted. It needs no GPU.

Each is compiled through AITER's own wrapper, with the config that it picks, and is never launched.
"""

import argparse
import json
import os
import re
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest.mock import Mock, patch

import flydsl.expr as fx
import torch
import triton.language as tl
from triton.runtime.jit import JITFunction

from narrowgemm_emulator import emulate
from narrowgemm_flydsl.flydsl_internals import assembly

from .assembly import count

M, N, K = 8192, 8192, 8192
_EXPERT_TILE_M = 128  # the tallest that AITER's routing picks
_FP8, _BF16 = torch.float8_e4m3fn, torch.bfloat16


class _Compiled(BaseException):
    """Ends a wrapper at its first launch."""


def _mount(checkout):
    """Its packages are left empty and its quantizers out, since importing them would build AITER's C++ for a GPU."""
    for name in ("aiter", "aiter.ops", "aiter.ops.triton", "aiter.ops.flydsl"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(Path(checkout, *name.split(".")))]
    sys.modules["aiter.ops.triton.quant"] = Mock()
    os.environ["CU_NUM"] = "256"


def _wrapper(module, name):
    return getattr(import_module(f"aiter.ops.triton.{module}"), name)


def _empty(*shape, dtype=torch.uint8):
    return torch.empty(shape, dtype=dtype)


def _block_fp8(shuffled):
    w, w_scale = _empty(N, K, dtype=_FP8), torch.empty(N // 128, K // 128)
    gemm = _wrapper("gemm.basic.gemm_a8w8_blockscale", "gemm_a8w8_blockscale" + "_preshuffle" * shuffled)
    gemm(_empty(M, K, dtype=_FP8), w.view(N // 16, -1) if shuffled else w, torch.empty(M, K // 128), w_scale)


def _fp8_by_mxfp4():
    operands = _empty(M, K, dtype=_FP8), _empty(N, K // 2), _empty(M, N, dtype=_BF16)
    _wrapper("gemm.basic.gemm_a8wfp4", "gemm_a8wfp4")(*operands, torch.empty(M, 1), _empty(N, K // 32))


def _experts(name, target, x_dtype, w, x_scales=None, **options):
    routing, indices = import_module("aiter.ops.triton.moe.moe_routing.routing"), _empty(M, dtype=torch.int32)
    data = routing.RoutingData(_EXPERT_TILE_M, None, indices, 1, 1, routing.ExptData(*[indices] * 4))
    scales = _empty(1, N // 32, K).mT
    swizzle = "CDNA4_SCALE" if target == "gfx950" else None if name == "a8w8" else "GFX1250_SCALE"
    gemm = _wrapper(f"moe.moe_op_gemm_{name}", f"moe_gemm_{name}")
    gemm(_empty(M, K, dtype=x_dtype), w.mT, x_scales, scales, routing_data=data, swizzle_mx_scale=swizzle, **options)


def _int4_experts(checkout):
    config = json.loads(Path(checkout, "aiter/ops/triton/configs/moe/gfx950-MOE-INT4_W4A16.json").read_text())
    tensors = _empty(M, K, dtype=_BF16), _empty(1, N, K // 2), _empty(M, 1, N, dtype=_BF16)
    scales = None, _empty(1, N, K // 128, dtype=_BF16), None
    routing = torch.empty(M, 1), *[_empty(M, dtype=torch.int32)] * 4, False, 1
    flags = {"use_fp8_w8a8": False, "use_int8_w8a16": False, "use_int4_w4a16": True, "block_shape": [0, 128]}
    _wrapper("moe.moe_op", "fused_moe")(*tensors, *scales, *routing, tl.bfloat16, **flags, config=config["large_M"])


def _flydsl_experts(weights, tile_m):
    """On the largest tile that AITER's tuned tables name for these weights."""
    build = import_module("aiter.ops.flydsl.kernels.moe_2stage_a16wmix.gemm1").compile_gemm1_a16w4_port
    sizes = {"D_HIDDEN": K, "D_INTER": N // 2, "NE": 1, "TOPK": 1, "TILE_N": 128, "TILE_K": 128}
    function = build(tile_m, **sizes, w_dtype=weights, use_k16=False)
    raise _Compiled(assembly(function, (*[0] * 6, M, 1, *[1.0] * 5, 0, fx.Stream(None))))


def kernels(target, checkout):
    """Calls by the pair of formats, and then by AITER's name."""
    mxfp4 = _empty(1, N, K // 2)
    tensor_scaled = partial(_experts, "a8w4", target, _FP8, mxfp4, x_static_scale=torch.empty(1))
    mxfp8 = partial(_experts, "a8w8", target, _FP8, _empty(1, N, K, dtype=_FP8), _empty(M, K // 32))
    found = {
        ("bfloat16 x mxfp4", "moe_gemm_a16w4"): partial(_experts, "a16w4", target, _BF16, mxfp4),
        ("fp8_tensor x mxfp4", "gemm_a8wfp4"): _fp8_by_mxfp4,
        ("fp8_tensor x mxfp4", "moe_gemm_a8w4"): tensor_scaled,
        ("mxfp8 x mxfp8", "moe_gemm_a8w8"): mxfp8,
        ("fp8_group128 x fp8_block128", "gemm_a8w8_blockscale"): partial(_block_fp8, False),
        ("fp8_group128 x fp8_block128", "gemm_a8w8_blockscale_preshuffle"): partial(_block_fp8, True),
    }
    if target == "gfx950":
        found["bfloat16 x int4_group128", "fused_moe"] = partial(_int4_experts, checkout)
        found["bfloat16 x mxfp4", "flydsl_a16w4_gemm1"] = partial(_flydsl_experts, "fp4", 32)
        found["bfloat16 x int4:bfloat16:1x32", "flydsl_a16w4_gemm1"] = partial(_flydsl_experts, "int4", 64)
    return found


def first_assembly(target, call):
    run = JITFunction.run

    def compile_only(function, *arguments, **options):
        raise _Compiled(run(function, *arguments, **options | {"warmup": True}).asm["amdgcn"])

    with emulate(target), patch.object(JITFunction, "run", compile_only):
        try:
            call()
        except _Compiled as compiled:
            return compiled.args[0]


def _as_a_loop(text):
    """A kernel that is wholly unrolled is counted from its first matrix instruction to its last."""
    return re.sub(r"(?s)(\tv_mfma.*\tv_mfma[^\n]*\n)", r".Lunrolled:\n\1\ts_branch .Lunrolled\n", text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("aiter", help="a checkout of ROCm/aiter")
    parser.add_argument("target", choices=("gfx950", "gfx1250"))
    flags = parser.parse_args()
    _mount(flags.aiter)
    for (pair, name), call in kernels(flags.target, flags.aiter).items():
        text = first_assembly(flags.target, call)
        counts = count(text if count(text).main_loop else _as_a_loop(text))
        print(f"{pair}, {name}: {counts.other_per_mflop:.1f} other instructions per MFLOP, {counts.spills} spills")


if __name__ == "__main__":
    main()
