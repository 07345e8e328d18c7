"""Operands whose product is known without a reference."""

import torch

import narrowgemm as ng
from harness import guarded
from narrowgemm._tensor.dtypes import STORAGE

_CODE_OF_ONE = {"e4m3fn": 0x38, "e2m1": 0x22, "int8": 1}


def with_unit_scales(data, format):
    format = ng.Format.of(format)
    shape = format.scale_shape((*data.shape[:-1], data.shape[-1] * format.per_byte))
    scale = torch.full(shape, 127 if format.scale == "e8m0" else 1, dtype=STORAGE[format.scale], device=data.device)
    return ng.QTensor.from_parts(data, scale, format)


def ones(kind, rows, k, device):
    """Every element and every scale is 1, so each output of two such operands is K. `kind` is a format or dtype."""
    if isinstance(kind, torch.dtype):
        return torch.ones(rows, k, dtype=kind, device=device)
    format = ng.Format.of(kind)
    codes = torch.full(format.data_shape((rows, k)), _CODE_OF_ONE[format.element], dtype=torch.uint8, device=device)
    return with_unit_scales(codes.view(STORAGE[format.element]), format)


def fp8(values, device):
    return with_unit_scales(values.to(torch.float8_e4m3fn).to(device), "fp8_row")


def amid(byte, value):
    """A copy of a tensor or QTensor whose neighbours in memory all hold `byte`."""
    if isinstance(value, ng.QTensor):
        parts = amid(byte, value.data), amid(byte, value.scale)
        return ng.QTensor.from_parts(*parts, value.format, layout=value.layout, shape=value.shape)
    room = guarded(value.shape, value.dtype, value.device)
    room.buffer.fill_(byte)
    return room.tensor.copy_(value)
