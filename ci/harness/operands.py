"""Test operands, made on the CPU from torch's seeded generator, and guards round them."""

import math
from dataclasses import dataclass

import torch

import narrowgemm as ng
from narrowgemm._tensor.dtypes import STORAGE
from narrowgemm_formats import ELEMENTS, pack_nibbles

POISON = 0xFF  # a NaN in every float and scale type


def random_operand(kind, shape, device="cpu"):
    """Gaussian values whose size differs from row to row and from group to group. `kind` is a format or dtype."""
    sizes = torch.exp2(3 * torch.rand(*shape[:-1], math.ceil(shape[-1] / 16))) * (0.1 + torch.rand(*shape[:-1], 1))
    x = torch.randn(shape) * sizes.repeat_interleave(16, -1)[..., : shape[-1]]
    if isinstance(kind, torch.dtype):
        return x.to(kind).to(device)
    with ng.use(backend="reference"):
        return ng.quantize(x, kind).to(device)


def exact_operand(kind, shape, device="cpu"):
    """Elements -1, 0 or 1 under scales 1 or 2, so that every sum is exact in every accumulator."""
    values = torch.randint(-1, 2, shape).float()
    if isinstance(kind, torch.dtype):
        return values.to(kind).to(device)
    format = ng.Format.of(kind)
    codes = ELEMENTS[format.element].encode(values.numpy())
    data = torch.from_numpy(pack_nibbles(codes) if format.per_byte == 2 else codes).view(STORAGE[format.element])
    exponents = torch.randint(0, 2, format.scale_shape(shape))
    scale = (exponents + 127 if format.scale == "e8m0" else torch.exp2(exponents)).to(STORAGE[format.scale])
    return ng.QTensor.from_parts(data, scale, format).to(device)


@dataclass
class Guarded:
    """A tensor inside a larger buffer of poison."""

    tensor: torch.Tensor
    buffer: torch.Tensor

    def check_and_poison(self):
        """Assert that nothing outside the tensor was written. This destroys the tensor's contents."""
        self.tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[self.tensor.element_size()]).fill_(-1)
        stray = (self.buffer != POISON).nonzero()
        assert len(stray) == 0, f"{len(stray)} bytes outside the tensor were written"


def guarded(shape, dtype, device, arrangement="dense"):
    """`arrangement` is dense, padded (aligned rows), shifted (off by one element), transposed or stepped."""
    order = list(reversed(range(len(shape))))
    if arrangement == "transposed" and len(shape) > 1:
        order[:2] = order[1], order[0]
    strides, span = [0] * len(shape), 2 if arrangement == "stepped" else 1
    for axis in order:
        strides[axis], span = span, span * max(shape[axis], 1)
        span += -span % 16 + 16 if arrangement == "padded" else 0
    margin = 4096 + (arrangement == "shifted")
    buffer = torch.full(((span + 2 * margin) * dtype.itemsize,), POISON, dtype=torch.uint8, device=device)
    return Guarded(buffer.view(dtype).as_strided(shape, strides, margin), buffer)


def guarded_operand(value, arrangement="dense"):
    """A copy of a tensor or QTensor with poison all round it, so that a stray read spoils the result."""
    if isinstance(value, ng.QTensor):
        data, scale = (guarded_operand(part, arrangement) for part in (value.data, value.scale))
        return ng.QTensor.from_parts(data, scale, value.format, layout=value.layout, shape=value.shape)
    return guarded(value.shape, value.dtype, value.device, arrangement).tensor.copy_(value)
