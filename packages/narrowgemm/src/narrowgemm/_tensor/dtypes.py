"""The torch type of each element and scale type, and checks on the tensors that callers pass."""

import torch

from narrowgemm_formats import Format

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

STORAGE = {
    "e2m1": torch.uint8,
    "int4": torch.uint8,
    "e8m0": torch.uint8,
    "int8": torch.int8,
    "e4m3fn": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}

_OTHER_SPELLING = {
    "e2m1": torch.float4_e2m1fn_x2,
    "e8m0": torch.float8_e8m0fnu,
    "e4m3fn": torch.uint8,
    "e5m2": torch.uint8,
}


def either(options: tuple[object, ...]) -> str:
    return " or ".join([str(option) for option in options])


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; use a tensor of {either(dtypes)}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} is {value.dtype}; use {either(dtypes)}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} is a {value.layout} tensor; use a dense one")


def check_device(name: str, value: torch.Tensor, anchor: str, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} is on {value.device} but {anchor} is on {device}; move them to one device")


def as_stored(name: str, value: torch.Tensor, kind: str, format: Format) -> torch.Tensor:
    """`value` viewed in the storage type of `kind`, an element or scale type."""
    dtype = STORAGE[kind]
    spellings = (dtype, _OTHER_SPELLING[kind]) if kind in _OTHER_SPELLING else (dtype,)
    check_tensor(f"{name} for {format.name}", value, spellings)
    value = value.detach() if value.requires_grad else value
    return value if value.dtype == dtype else value.view(dtype)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """One-byte types as uint8, which every torch operation supports; wider ones unchanged."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 and tensor.dtype != torch.uint8 else tensor
