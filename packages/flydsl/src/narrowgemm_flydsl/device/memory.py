"""Global memory behind exactly sized buffer descriptors, and LDS."""

from dataclasses import dataclass, replace
from typing import Any

import flydsl.expr as fx
import torch
from flydsl.expr import rocdl

from ..flydsl_internals import ir, llvm
from ..variants import CHUNK
from .tracing import Value, excess, least

FLOATS = {torch.bfloat16: fx.BFloat16, torch.float16: fx.Float16, torch.float32: fx.Float32}
_NOWHERE = 1 << 31  # no descriptor reaches this offset, so a lane that asks for it loads zero and stores nothing


def masked(wanted: Value, offset: Value) -> Value:
    return wanted.select(offset, fx.Uint32(_NOWHERE))


def _typed(dtype: Any, count: int | None) -> Any:
    return dtype.ir_type if count is None else fx.Vector.make_type(count, dtype)


def _wrapped(value: Value, dtype: Any, count: int | None) -> Value:
    return dtype(value) if count is None else fx.Vector(value)


@dataclass(frozen=True)
class Buffer:
    """A descriptor. `start` is added to every offset; sources differ on whether the range check sees it."""

    descriptor: Value
    start: Value

    def load(self, offset: Value, dtype: Any = fx.Int32, count: int | None = None, policy: int | None = None) -> Value:
        value = rocdl.raw_ptr_buffer_load(_typed(dtype, count), self.descriptor, offset, self.start, policy)
        return _wrapped(value, dtype, count)

    def store(self, offset: Value, value: Value) -> None:
        rocdl.raw_ptr_buffer_store(value.ir_value(), self.descriptor, offset.ir_value(), self.start.ir_value())

    def copy_to_lds(self, offset: Value, address: Value, size: int) -> None:
        """gfx950: lane i's bytes land at `address + size * i`, some time before the next `asyncmark` is waited for."""
        operands = (fx.Int32(size), offset, self.start, fx.Int32(0))
        rocdl.raw_ptr_buffer_load_async_lds(self.descriptor, _lds(address), *(value.ir_value() for value in operands))


@dataclass(frozen=True)
class Matrix:
    """`rows` rows of `width` bytes, `stride` bytes apart. A row of preshuffled data is a whole row of its tiles."""

    address: Value
    rows: Value
    width: Value
    stride: Value

    def below(self, row: Value) -> "Matrix":
        """The rows from this one on. The address has 64 bits, so offsets within a tile need only 32."""
        address = self.address + fx.Uint64(row) * fx.Uint64(self.stride)
        return replace(self, address=address, rows=excess(self.rows, row))

    def beyond(self, byte: Value) -> "Matrix":
        return replace(self, address=self.address + fx.Uint64(byte), width=excess(self.width, byte))

    def size(self) -> Value:
        """The bytes up to the tensor's last, or as many as an offset can reach. There must be a row."""
        span = fx.Uint64(self.rows - 1) * fx.Uint64(self.stride) + fx.Uint64(self.width)
        low, high = fx.Vector.from_elements([span]).bitcast(fx.Uint32)  # the scalar unit orders only 32-bit numbers
        return (high == 0).select(least(low, _NOWHERE), _NOWHERE)

    def buffer(self, start: Value = 0, wanted: Value = None) -> Buffer:
        """Rows past the last are out of range by their offset alone; so is everything, unless `wanted`."""
        size = self.size() if wanted is None else wanted.select(self.size(), 0)
        pointer = fx.inttoptr(fx.PointerType.get(fx.Uint8.ir_type, fx.AddressSpace.Global, 1), self.address)
        return Buffer(rocdl.get_buffer_rsrc(rocdl.make_buffer_ptr(pointer, size)), fx.Uint32(start))

    def offset(self, row: Value, byte: Value) -> Value:
        """Out of range for a byte past the end of its row, which the descriptor would take for the next row's."""
        return masked(byte < self.width, row * self.stride + byte)

    def entry(self, row: Value, dtype: Any) -> Value:
        """From a single column, whose stride may be 0."""
        return self.buffer().load(row * self.stride, dtype)


def _lds(address: Value, offset: int = 0) -> Value:
    """Kept apart from the address, a constant offset ends up in the instruction."""
    pointer = llvm.inttoptr(ir.Type.parse("!llvm.ptr<3>"), fx.Uint32(address).ir_value())
    return llvm.getelementptr(pointer.type, pointer, [], [offset], fx.Int8.ir_type, None)


def lds_load(address: Value, offset: int, dtype: Any = fx.Int32, count: int | None = None) -> Value:
    value = llvm.load(_typed(dtype, count), _lds(address, offset), alignment=CHUNK if count else 4)
    return _wrapped(value, dtype, count)


def lds_store(address: Value, offset: int, value: Value) -> None:
    llvm.store(value.ir_value(), _lds(address, offset), alignment=CHUNK if isinstance(value, fx.Vector) else 4)
