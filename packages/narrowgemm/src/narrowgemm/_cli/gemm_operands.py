"""The operands that Composable Kernel's flags describe."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from narrowgemm_formats import Format

from .._dispatch.registry import find_layout
from .._ops.explain import explain
from .._ops.prepare import prepare
from .._ops.quantize import quantize
from .._tensor.dtypes import as_bytes
from .._tensor.qtensor import QTensor, in_layout
from ..backend import GemmKernel, kernels

MODES = ("aquant", "bquant", "abquant", "rowcol", "tensor")

# The elements of A and of B, the type of the scales, and the modes, of which the first is the default.
PRECISIONS = {
    "fp8": ("e4m3fn", "e4m3fn", "float32", MODES),
    "bf8": ("e5m2", "e5m2", "float32", MODES),
    "i4fp8": ("int4", "e4m3fn", "e4m3fn", ("aquant",)),
    "i4bf8": ("int4", "e5m2", "e5m2", ("aquant",)),
    "i4f32fp8": ("int4", "e4m3fn", "float32", ("aquant",)),
    "i4f32bf8": ("int4", "e5m2", "float32", ("aquant",)),
    "fp8i4": ("e4m3fn", "int4", "e4m3fn", ("bquant",)),
    "bf8i4": ("e5m2", "int4", "e5m2", ("bquant",)),
}


@dataclass(frozen=True)
class Operands:
    a: QTensor
    w: QTensor
    out: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + self.w.nbytes + self.out.nbytes

    def cloned(self) -> "Operands":
        """The inputs in other memory, with the same strides."""

        def clone(part: torch.Tensor) -> torch.Tensor:
            return part.new_empty_strided(part.shape, part.stride()).copy_(part)

        a, w = (replace(q, data=clone(q.data), scale=clone(q.scale)) for q in (self.a, self.w))
        return Operands(a, w, self.out)


def mode_of(flags: argparse.Namespace) -> str:
    modes = PRECISIONS[flags.prec][3]
    mode: str = (flags.quant_mode or modes[0]).replace("rowcolquant", "rowcol")
    if mode not in modes:
        raise ValueError(f"-prec={flags.prec} goes with -quant_mode={modes[0]}, not {mode}")
    return mode


def _format(flags: argparse.Namespace, side: int) -> Format | None:
    """Of A (side 0) or B (side 1); None if it has no scale."""
    mode, (*elements, scale, _) = mode_of(flags), PRECISIONS[flags.prec]
    if mode == ("bquant", "aquant")[side]:
        return None
    grouped = (flags.group_size[side], flags.group_size[2])
    block = {"tensor": (None, None), "rowcol": (1, None)}.get(mode, grouped)
    return Format(element=str(elements[side]), scale=scale, block=block)


def _values(flags: argparse.Namespace, rows: int, generator: torch.Generator) -> torch.Tensor:
    """Random, linear or constant, of a size that keeps the product near 1 for any K."""
    shape = (flags.b, rows, flags.k)
    if flags.init == 0:
        sizes = 0.5 + torch.rand(flags.b, rows, 1, generator=generator)
        return torch.randn(shape, generator=generator).mul_(sizes * flags.k**-0.25)
    ramp = torch.linspace(-1, 1, flags.b * rows * flags.k).view(shape) if flags.init == 1 else torch.ones(shape)
    return ramp.mul_(flags.k**-0.5)


def _laid_out(like: torch.Tensor, flag: str, transposed: bool, stride: int, per_byte: int = 1) -> torch.Tensor:
    """A copy with a leading dimension of `stride` elements, or a dense one for 0. The gaps hold NaNs."""
    lines, per_byte = (like.mT, 1) if transposed else (like, per_byte)
    least = lines.shape[-1] * per_byte
    if stride and (stride < least or stride % per_byte):
        even = " even and" * (per_byte == 2)
        raise ValueError(f"-{flag} is {stride}; use 0 for dense, or a number that is{even} at least {least}")
    shape = (*lines.shape[:-1], (stride or least) // per_byte * like.element_size())
    room = torch.full(shape, 0xFF, dtype=torch.uint8, device=like.device).view(like.dtype)[..., : lines.shape[-1]]
    as_bytes(room).copy_(as_bytes(lines))
    return room.mT if transposed else room


def _operand(flags: argparse.Namespace, side: int, device: str, generator: torch.Generator) -> QTensor:
    """CK's B is [K, N], so its column-major is our row-major."""
    name, format = "ab"[side], _format(flags, side)
    x = _values(flags, (flags.m, flags.n)[side], generator).to(device)
    unscaled = Format(element=str(PRECISIONS[flags.prec][side]), scale="float32", block=(None, None))
    q = quantize(x, unscaled, scale=1.0) if format is None else quantize(x, format)
    transposed, stride = getattr(flags, f"{name}_layout") == "CR"[side], getattr(flags, f"stride_{name}")
    data = _laid_out(q.data, f"stride_{name}", transposed, stride, q.format.per_byte)
    scale = q.scale if q.format.per_tensor else _laid_out(q.scale, "stride_q", False, flags.stride_q)
    return QTensor.from_parts(data, scale, q.format)


def make_operands(flags: argparse.Namespace, device: str) -> Operands:
    generator = torch.Generator().manual_seed(0)
    unwritten = torch.full((flags.b, flags.m, flags.n), torch.nan, dtype=torch.float16, device=device)
    out = _laid_out(unwritten, "stride_c", flags.c_layout == "C", flags.stride_c)
    return Operands(_operand(flags, 0, device, generator), _operand(flags, 1, device, generator), out)


def _shuffled(q: QTensor, names: Sequence[str], data: bool, scale: bool) -> QTensor:
    """In the best of a kernel's layouts that shuffles only what is asked. Some cannot shuffle data alone."""
    layouts = [layout for layout in map(find_layout, names) if not layout.rejects(q.format, q.shape)]
    shuffling = [layout for layout in layouts if layout.name != "plain" and (data or not getattr(layout, "data", True))]
    exact = [layout for layout in shuffling if scale or layout.stored_shapes(q.format, q.shape)[1] is None]
    choices = exact or (shuffling if data else [])
    return in_layout(q, choices[0].name) if choices else q


def preshuffled(operands: Operands, weights: bool, scales: bool) -> Operands:
    """The layouts are those of the target's best kernel, which need not be Composable Kernel's."""
    a, w = operands.a, operands.w
    name = explain(a, prepare(w, activations=a.format), out=operands.out).kernel
    kernel = next(record for record in kernels() if record.name == name)
    assert isinstance(kernel, GemmKernel)
    a = _shuffled(a, kernel.activation_layouts, False, scales)
    return Operands(a, _shuffled(w, kernel.weight_layouts, weights, scales), operands.out)
