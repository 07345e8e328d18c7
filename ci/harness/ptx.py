"""An interpreter for the straight-line PTX of Hopper's dequantizers, written from the PTX manual.

A register is an int64 tensor that holds 32 bits for each thread. An instruction that is not listed here raises.
"""

import operator
import re

import torch

_WORD = 0xFFFFFFFF


def _field(register, index, bits):
    return register >> bits * index & (1 << bits) - 1


def _joined(fields, bits):
    return sum(field << bits * index for index, field in enumerate(fields))


def unpacked(register, dtype):
    """Its values of `dtype` along a new last axis, from the lowest bits up."""
    return register.to(torch.int32)[..., None].view(dtype).double()


def _packed(values, dtype):
    return values.to(dtype).view(torch.int32)[..., 0].long()


def _prmt(low, high, selectors):
    def byte(selector):
        chosen = _field(torch.where(selector & 4 > 0, high, low), selector & 3, 8)
        return torch.where(selector & 8 > 0, 0xFF * (chosen >> 7), chosen)

    return _joined([byte(_field(selectors, index, 4)) for index in range(4)], 8)


def _lop3(a, b, c, table):
    rows = [row for row in range(8) if table >> row & 1]
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)


def _dot(bits):
    return lambda a, b, c: c + sum(_field(a, index, bits) * _field(b, index, 8) for index in range(32 // bits))


def _on_pairs(function, dtype):
    return lambda a, b: _packed(function(unpacked(a, dtype), unpacked(b, dtype)), dtype)


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": operator.and_,
    "xor.b32": operator.xor,
    "shl.b32": operator.lshift,
    "shr.u32": operator.rshift,
    "mul.lo.u32": operator.mul,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "prmt.b32": _prmt,
    "lop3.b32": _lop3,
    "dp2a.lo.u32.u32": _dot(16),
    "dp4a.u32.u32": _dot(8),
    "cvt.rn.f16x2.e4m3x2": lambda a: _packed(unpacked(a, torch.float8_e4m3fn)[..., :2], torch.float16),
    "cvt.rn.bf16x2.f32": lambda high, low: _packed(
        torch.cat([unpacked(low, torch.float32), unpacked(high, torch.float32)], -1), torch.bfloat16
    ),
    **{
        f"{name}.rn.{type}": _on_pairs(getattr(operator, name), dtype)
        for name in ("add", "sub", "mul")
        for type, dtype in (("f16x2", torch.float16), ("bf16x2", torch.bfloat16))
    },
}


def run_inline(program, outputs, inputs):
    """Inline assembly whose operands `$0`, `$1` and so on are `outputs` results, and then the tensors `inputs`."""
    registers = {f"${outputs + index}": value.long() & _WORD for index, value in enumerate(inputs)}

    def read(operand):
        if operand.startswith("{"):
            return _joined([registers[half] for half in re.findall(r"\w+", operand)], 16)
        return torch.tensor(int(operand, 0)) if operand[0].isdigit() else registers[operand]

    for name, operands in re.findall(r"([\w.]+) ([^;]+);", program):
        if name == ".reg":
            continue
        destination, *sources = re.findall(r"\{.*?\}|[$\w]+", operands)
        result = _INSTRUCTIONS[name](*map(read, sources)) & _WORD
        parts = re.findall(r"[$\w]+", destination)
        registers |= {part: _field(result, index, 32 // len(parts)) for index, part in enumerate(parts)}
    return [registers[f"${index}"] for index in range(outputs)]
