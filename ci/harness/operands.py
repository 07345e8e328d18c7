"""Test operands, made on the CPU from torch's seeded generator, and guards round them."""

import math
from dataclasses import dataclass

import torch

import narrowgemm as ng
from narrowgemm._bench import checks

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
    return checks.exact_operand(kind, shape, torch.device("cpu"), int(torch.randint(1 << 30, ()))).to(device)


@dataclass
class Guarded:
    """A tensor inside a larger buffer of poison."""

    tensor: torch.Tensor
    buffer: torch.Tensor

    def check_and_poison(self):
        """Assert that nothing outside the tensor was written. This destroys the tensor's contents."""
        self.tensor.view(
            {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[self.tensor.element_size()]
        ).fill_(-1)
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
        return value.map(lambda part: guarded_operand(part, arrangement))
    return guarded(value.shape, value.dtype, value.device, arrangement).tensor.copy_(value)
