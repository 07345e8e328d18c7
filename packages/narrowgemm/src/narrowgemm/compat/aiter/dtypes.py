"""AITER's names for torch's types. `fp8` is the OCP type, as it is on gfx950 and gfx1250."""

import torch

fp4x2 = torch.float4_e2m1fn_x2
fp8 = torch.float8_e4m3fn
fp8_e8m0 = torch.float8_e8m0fnu
fp16 = torch.float16
bf16 = torch.bfloat16
fp32 = torch.float32
i4x2 = torch.int4  # type: ignore[attr-defined]
i8 = torch.int8
i16 = torch.int16
i32 = torch.int32
i64 = torch.int64
u8 = torch.uint8
u32 = torch.uint32
u64 = torch.uint64
